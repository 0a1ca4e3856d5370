//! From each step's ratios to the block to blame. Numbers in, numbers out.

use crate::data::{ALLOWANCE, layers::LARGEST, layers::Over};
use crate::judge::is_above_limit;

/// The logits are known to be wrong, so the question is only which block comes first.
const WRONG_BLOCK_RATE: f32 = 0.2;

/// A block's error, as multiples of the twin's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratios {
    /// With the reference and the twin reading the device's own input to the block.
    pub own: f32,
    /// With all that earlier blocks passed on.
    pub total: f32,
}

/// One step of one row.
pub struct Sample {
    pub row: usize,
    pub sets: Vec<Over>,
    pub blocks: Vec<Ratios>,
}

/// Each block's median over a set of steps, which a router's near-tie in one does not move.
#[derive(Default)]
pub struct Profile {
    pub over: Over,
    pub steps: usize,
    pub blocks: Vec<Ratios>,
    pub first_bad: Option<usize>,
    /// The least steady error that would have been called bad.
    pub limit: f32,
}

impl Profile {
    /// The set of steps in which the earliest block is bad. A block that is wrong only in the
    /// prefill, or only once, spoils the later steps through the caches of the layers after it.
    pub fn earliest(samples: &[Sample]) -> Self {
        let profiles = [Over::Wrong, Over::Prefill, Over::Onset].map(|set| Self::new(set, samples));
        let profiles = profiles.into_iter();
        profiles.min_by_key(|profile| profile.first_bad.unwrap_or(usize::MAX)).unwrap_or_default()
    }

    fn new(over: Over, samples: &[Sample]) -> Self {
        let samples: Vec<&Sample> = samples.iter().filter(|it| it.sets.contains(&over)).collect();
        let median = |block: usize, pick: fn(&Ratios) -> f32| {
            let mut values: Vec<f32> = samples.iter().map(|it| pick(&it.blocks[block])).collect();
            let middle = values.len() / 2;
            values.select_nth_unstable_by(middle, f32::total_cmp).1.min(LARGEST)
        };
        let of_block =
            |block| Ratios { own: median(block, |it| it.own), total: median(block, |it| it.total) };
        let count = samples.first().map_or(0, |sample| sample.blocks.len());
        let is_bad = |ratio: &dyn Fn(&Sample) -> f32| {
            let rows = samples.chunk_by(|a, b| a.row == b.row);
            let ratios = Vec::from_iter(
                rows.map(|row| row.iter().map(|it| ratio(it).min(LARGEST)).collect()),
            );
            is_above_limit(&ratios, WRONG_BLOCK_RATE / count as f32)
        };
        let blocks: Vec<Ratios> = (0..count).map(of_block).collect();
        let levels = std::iter::successors(Some(ALLOWANCE), |level| Some(level * 1.05)).take(120);
        let limit = levels.into_iter().find(|&level| is_bad(&|_| level)).unwrap_or(ALLOWANCE);
        let first_bad = (0..count)
            .find(|&block| blocks[block].own > ALLOWANCE && is_bad(&|it| it.blocks[block].own));
        Self { over, steps: samples.len(), blocks, first_bad, limit }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(count: usize, set: Over, own: [f32; 3]) -> Vec<Sample> {
        let blocks = own.map(|own| Ratios { own, total: 1.0 }).to_vec();
        let sample = |step: usize| Sample {
            row: step / 4,
            sets: vec![Over::Wrong, set],
            blocks: blocks.clone(),
        };
        (0..count).map(sample).collect()
    }

    fn first_bad(parts: impl IntoIterator<Item = Vec<Sample>>) -> Option<usize> {
        Profile::earliest(&parts.into_iter().flatten().collect::<Vec<_>>()).first_bad
    }

    #[test]
    fn one_odd_step_blames_no_block() {
        let odd = steps(1, Over::Wrong, [90.0, 1.0, 4.0]);
        assert_eq!(first_bad([steps(8, Over::Wrong, [1.0, 1.1, 4.0]), odd]), Some(2));
    }

    #[test]
    fn few_steps_need_a_larger_error() {
        let with = |count| first_bad([steps(count, Over::Wrong, [1.0, 2.5, 1.0])]);
        assert_eq!([with(1), with(16)], [None, Some(1)]);
    }

    #[test]
    fn a_block_that_is_wrong_once_comes_before_those_that_it_spoils() {
        for set in [Over::Prefill, Over::Onset] {
            let later = steps(40, Over::Wrong, [1.0, 1.0, 30.0]);
            assert_eq!(first_bad([steps(4, set, [1.0, 30.0, 30.0]), later]), Some(1));
        }
    }
}
