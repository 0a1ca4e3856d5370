//! A device's error as a multiple of the twin's, for prefill and decode and for each error channel.

use serde::{Deserialize, Serialize};

use crate::data::Measured;
use crate::support::median;

/// By [`Errors::channels`]. Never below 1, so that it never tightens a limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Level {
    pub prefill: [f32; 3],
    pub decode: [f32; 3],
}

impl Level {
    pub const TWIN: Self = Self { prefill: [1.0; 3], decode: [1.0; 3] };

    pub fn at(&self, step: usize) -> [f32; 3] {
        if step == 0 { self.prefill } else { self.decode }
    }

    /// The level that applies to the gap between two tokens' logits.
    pub fn of_picks(&self, step: usize) -> f32 {
        self.at(step)[0].max(self.at(step)[1])
    }

    /// The medians of `rows`, over their first `steps` steps. None without logits.
    pub fn of(rows: &[&Measured], steps: usize) -> Option<Self> {
        let over = |steps: std::ops::Range<usize>| {
            let errors =
                || rows.iter().flat_map(|row| row.steps.iter().take(steps.end).skip(steps.start));
            let typical = |channel: usize| {
                median(errors().filter_map(|step| Some(step.errors?.channels()[channel].ratio())))
            };
            Some([typical(0)?, typical(1)?, typical(2)?].map(|level| level.max(1.0)))
        };
        let (prefill, decode) = (over(0..1), over(1..steps));
        Some(Self { prefill: prefill.or(decode)?, decode: decode.or(prefill)? })
    }

    /// The row with its noise scaled to this level, so that replays explain only the error above
    /// it.
    pub fn as_noise(&self, row: &Measured) -> Measured {
        let mut row = row.clone();
        for (index, step) in row.steps.iter_mut().enumerate() {
            let [head, plain, peak] = self.at(index);
            if let Some(errors) = &mut step.errors {
                errors.head.noise *= head;
                errors.plain.noise *= plain;
                errors.peak.noise *= peak;
            }
            step.pick.iter_mut().for_each(|pick| pick.noise *= self.of_picks(index));
        }
        row
    }
}
