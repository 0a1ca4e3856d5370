//! A device's error as a multiple of the twin's, in each phase and in each way of taking it.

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

    /// In the gap between two tokens.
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

    /// The row, for replays to explain: as if the twin rounded this coarsely.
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
