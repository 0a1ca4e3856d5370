//! From each step's ratios to the block to blame. Numbers in, numbers out.

use crate::judge::ALLOWANCE;

/// How far a healthy block's ratio strays in one step, as a logarithm.
const SCATTER_OF_ONE_STEP: f32 = 0.8;
/// Stands for infinity, which JSON lacks.
pub const LARGEST: f32 = 1e9;

/// A block's error, as multiples of the twin's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratios {
    /// With the reference and the twin reading the device's own input to the block.
    pub own: f32,
    /// With all that earlier blocks passed on.
    pub total: f32,
}

/// The highest typical ratio over `steps` steps that is still healthy.
pub fn limit(steps: usize) -> f32 {
    ALLOWANCE * (SCATTER_OF_ONE_STEP / (steps.max(1) as f32).sqrt()).exp()
}

/// Each block's median over the steps, which a router's near-tie in one of them does not move.
pub fn typical(by_step: &[Vec<Ratios>]) -> Vec<Ratios> {
    let median = |block: usize, pick: fn(&Ratios) -> f32| {
        let mut values: Vec<f32> = by_step.iter().map(|step| pick(&step[block])).collect();
        let middle = values.len() / 2;
        values.select_nth_unstable_by(middle, f32::total_cmp).1.min(LARGEST)
    };
    let of_block =
        |block| Ratios { own: median(block, |it| it.own), total: median(block, |it| it.total) };
    (0..by_step.first().map_or(0, Vec::len)).map(of_block).collect()
}

pub fn first_bad(blocks: &[Ratios], limit: f32) -> Option<usize> {
    blocks.iter().position(|block| block.own > limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(own: [f32; 3]) -> Vec<Ratios> {
        own.map(|own| Ratios { own, total: 1.0 }).to_vec()
    }

    #[test]
    fn one_odd_step_blames_no_block() {
        let mut steps = vec![step([1.0, 1.1, 4.0]); 8];
        steps.push(step([90.0, 1.0, 4.0]));
        assert_eq!(first_bad(&typical(&steps), limit(steps.len())), Some(2));
    }

    #[test]
    fn few_steps_need_a_larger_error() {
        let blocks = step([1.0, 2.0, 1.0]);
        assert_eq!([1, 16].map(|steps| first_bad(&blocks, limit(steps))), [None, Some(1)]);
    }
}
