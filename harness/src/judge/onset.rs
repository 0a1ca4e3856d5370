//! Where a fault began: in each row, and then in the rows together.

use std::collections::BTreeSet;
use std::ops::Range;

use super::band::Band;
use crate::data::Measured;
use crate::support::median;

/// A row gives up its own best onset for a shared one that fits this much worse, in
/// log-likelihood. Abrupt faults never do; faint ones cannot tell the two apart.
const INDIFFERENCE: f32 = 4.0;
/// Steps after the flagged stretch that still help to place its start.
const LOOKAHEAD: usize = 16;

/// How well each step fits as one row's onset.
pub struct Profile {
    pub row: usize,
    /// Log-likelihoods, relative to the best.
    fit: Vec<f32>,
    pub onset: usize,
}

impl Profile {
    /// `clean` is the level of healthy steps on this device.
    pub fn new(band: &Band, row: usize, stretch: Range<usize>, clean: f32) -> Self {
        let signal = &band.signals[row];
        let high = median(signal[stretch.clone()].iter().flatten().copied()).unwrap_or(0.0);
        // A step counts as faulty from halfway up, or from well outside the healthy scatter.
        let half_gap = ((high - clean) / 2.0).clamp(0.05, (3.5 * band.deviation(1)).max(0.7));
        let gain = |value: &Option<f32>| {
            let above = value.map_or(0.0, |value| (value - clean - half_gap).min(3.0 * half_gap));
            above * 2.0 * half_gap / band.deviation(1).powi(2)
        };
        let gains: Vec<f32> = signal.iter().map(gain).collect();
        // The fault may end again, so each start is scored with its best end.
        let mut fit = vec![0.0; stretch.end];
        let after = gains[stretch.end..].iter().take(LOOKAHEAD);
        let mut sum = after.rfold(0f32, |best, gain| (best + gain).max(0.0));
        for step in (0..stretch.end).rev() {
            sum += gains[step];
            fit[step] = sum;
        }
        let best = fit.iter().copied().fold(f32::MIN, f32::max);
        fit.iter_mut().for_each(|fit| *fit -= best);
        let onset = fit.iter().rposition(|&fit| fit == 0.0).unwrap_or(stretch.start);
        Self { row, fit, onset }
    }

    /// Clamped, so that outlier rows cannot dominate.
    fn fit(&self, step: usize) -> f32 {
        self.fit.get(step).map_or(-INDIFFERENCE, |fit| fit.max(-INDIFFERENCE))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shared {
    Step(usize),
    Position(usize),
}

impl Shared {
    fn step(self, row: &Measured) -> usize {
        match self {
            Self::Step(step) => step,
            // A prompt that is already past the position shows the fault on its first decode step.
            Self::Position(position) => position.saturating_sub(row.position(0)).max(1),
        }
    }
}

/// Moves onsets to the one step or position that suits the rows best, where they allow it.
pub fn share(profiles: &mut [Profile], rows: &[Measured]) {
    let mut candidates = BTreeSet::from([Shared::Step(0), Shared::Step(1)]);
    for Profile { row, onset, .. } in profiles.iter() {
        candidates.extend([Shared::Step(*onset), Shared::Position(rows[*row].position(*onset))]);
    }
    let total = |shared: Shared| -> i64 {
        let fits = profiles.iter().map(|profile| profile.fit(shared.step(&rows[profile.row])));
        // Whole numbers sum alike in any order of rows.
        fits.map(|fit| (fit * 1000.0) as i64).sum()
    };
    let Some(best) = candidates.into_iter().rev().max_by_key(|&shared| total(shared)) else {
        return;
    };
    for profile in profiles {
        let step = best.step(&rows[profile.row]);
        if profile.fit(step) > -INDIFFERENCE {
            profile.onset = step;
        }
    }
}
