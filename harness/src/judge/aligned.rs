//! The test of an error's direction: rounding points anywhere, and a fault points one way.

use std::collections::BTreeMap;

use super::control::WEIGHT_OF_DIRECTION;
use crate::data::{Alignment, Direction, Measured};
use crate::support::median;

/// The standard deviation of the cosine between a healthy step's error and a fault's direction.
pub const STEP_SCATTER: f32 = 0.2;
/// The standard deviation of the part of that cosine which one prompt's steps share through its
/// cache.
const PROMPT_SCATTER: f32 = 0.15;
/// The largest cosine that all steps of a healthy run share, as through rounded weights.
const MAX_SHARED_COSINE: f32 = 0.1;
/// The prior scatter weighs as much as this many of the run's own prompts.
const PRIOR_GROUPS: f64 = 5.0;

impl Alignment {
    fn mean(&self) -> f32 {
        self.cosines.iter().sum::<f32>() / self.cosines.len().max(1) as f32
    }

    /// The error is mostly the replayed fault, at its full size.
    pub fn holds_all_of_it(&self) -> bool {
        self.mean() > 0.6 && (0.65..1.5).contains(&share([self]))
    }

    fn variance(&self) -> f32 {
        PROMPT_SCATTER.powi(2) + STEP_SCATTER.powi(2) / self.cosines.len() as f32
    }
}

/// The mean cosine and its standard deviation. The rows of one group are correlated.
fn together<'a>(groups: impl IntoIterator<Item = Vec<&'a Alignment>>) -> (f32, f32) {
    let summary = |group: Vec<&Alignment>| {
        let rows: Vec<&Alignment> =
            group.into_iter().filter(|row| !row.cosines.is_empty()).collect();
        let average = |of: fn(&Alignment) -> f32| {
            rows.iter().map(|row| f64::from(of(row))).sum::<f64>() / rows.len() as f64
        };
        (!rows.is_empty()).then(|| (average(Alignment::mean), average(Alignment::variance)))
    };
    let groups: Vec<(f64, f64)> = groups.into_iter().filter_map(summary).collect();
    let weight: f64 = groups.iter().map(|(_, variance)| variance.recip()).sum();
    let mean = groups.iter().map(|(own, variance)| own / variance).sum::<f64>() / weight;
    // Models differ in their scatter, so the observed scatter outweighs the prior as groups are
    // added.
    let squares: f64 = groups.iter().map(|(own, variance)| (own - mean).powi(2) / variance).sum();
    let scale = (squares + PRIOR_GROUPS) / (groups.len() as f64 - 1.0 + PRIOR_GROUPS);
    (mean as f32, (scale.min(1.5) / weight).sqrt() as f32)
}

fn share<'a>(rows: impl IntoIterator<Item = &'a Alignment>) -> f32 {
    median(rows.into_iter().flat_map(|row| row.shares.iter().copied())).unwrap_or(0.0)
}

/// How strongly a few rows suggest the fault, if enough to be worth replaying it on all.
pub fn nomination(rows: &[Alignment], least_share: f32) -> Option<f32> {
    let (mean, deviation) = together(rows.iter().map(|row| vec![row]));
    let is_worth_it = mean.abs() > MAX_SHARED_COSINE + deviation && share(rows).abs() > least_share;
    is_worth_it.then_some(mean.abs())
}

/// The mean cosine, if it is more than a healthy device shows.
pub fn shown(rows: &[Measured], direction: &Direction, false_alarm_rate: f64) -> Option<f32> {
    let Direction { sample: alignments, least_share, candidates, .. } = direction;
    let sets: [fn(&Measured) -> bool; 2] = [|_| true, |row| row.row.slot > 0];
    // Each candidate may show with either sign.
    let prior = (WEIGHT_OF_DIRECTION / (2 * sets.len() * candidates.max(&1)) as f32).ln();
    let shown_by = |is_in: fn(&Measured) -> bool| {
        let members = || alignments.iter().filter(|alignment| is_in(&rows[alignment.row]));
        let mut by_prompt: BTreeMap<&[u32], Vec<&Alignment>> = BTreeMap::new();
        for member in members() {
            by_prompt.entry(&rows[member.row].row.prompt_tokens).or_default().push(member);
        }
        let (mean, deviation) = together(by_prompt.into_values());
        // The normal likelihood ratio, averaged over the sizes that the true cosine may have.
        let sigmas = ((mean.abs() - MAX_SHARED_COSINE) / deviation).max(0.0);
        let evidence = sigmas * sigmas / 2.0 - (1.0 + sigmas / 2.0).ln();
        let is_wrong = prior + evidence >= -false_alarm_rate.ln() as f32
            && share(members()).abs() > *least_share;
        is_wrong.then_some(mean)
    };
    sets.into_iter().filter_map(shown_by).max_by(|a, b| a.abs().total_cmp(&b.abs()))
}

/// The rows that carry a fault [`shown`] at `cosine`, and its size as a multiple of the replay's.
pub fn carriers(alignments: &[Alignment], cosine: f32) -> (Vec<usize>, f32) {
    // A set can hold clean rows, so each needs evidence of its own.
    let carries = |row: &&Alignment| {
        let needed = (2.5 * row.variance().sqrt()).clamp(0.6 * cosine.abs(), cosine.abs());
        row.mean() * cosine.signum() >= needed
    };
    let carriers = || alignments.iter().filter(carries);
    (carriers().map(|alignment| alignment.row).collect(), share(carriers()))
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;
    use rand_distr::StandardNormal;

    use super::*;
    use crate::data::Row;

    /// Eight rows that scatter as a real model's do, about `cosine(slot)`.
    fn judged(seed: u64, cosine: impl Fn(usize) -> f32) -> Option<Vec<usize>> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut draw = |deviation: f32| deviation * rng.sample::<f32, _>(StandardNormal);
        let alignment = |row: usize| {
            let centre = cosine(row) + draw(0.15);
            let cosines: Vec<f32> = (0..24).map(|_| centre + draw(0.2)).collect();
            Alignment { row, shares: cosines.clone(), cosines }
        };
        let alignments: Vec<Alignment> = (0..8).map(alignment).collect();
        let row = |slot| Measured {
            row: Row::example(slot, 24),
            steps: Vec::new(),
            text_damage: None,
            overrun: None,
            residuals: Default::default(),
        };
        let rows: Vec<Measured> = (0..8).map(row).collect();
        let direction =
            Direction { sample: alignments.clone(), candidates: 1, ..Direction::default() };
        shown(&rows, &direction, 0.01).map(|cosine| carriers(&alignments, cosine).0)
    }

    #[test]
    fn a_shared_bias_passes_and_a_fault_is_pinned_to_its_rows() {
        assert_eq!((0..300).filter_map(|seed| judged(seed, |_| 0.08)).count(), 0);
        let later_slots = |slot| if slot > 0 { 0.85 } else { 0.0 };
        assert_eq!(judged(1, later_slots), Some((1..8).collect()));
    }
}
