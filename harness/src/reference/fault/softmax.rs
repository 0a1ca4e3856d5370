//! One head's softmax, with the changes that can be made to it.

use super::change::{Change, keep_bits};
use crate::support::{kernels::largest, kernels::softmax_in_place};

/// Turns scores into weights. Those of cells that `change` drops are cut off.
pub fn weigh(scores: &mut Vec<f32>, change: Option<Change>) {
    match change {
        Some(Change::CoarseSums { bits }) => return weigh_coarsely(scores, bits),
        Some(Change::Tiles { keys, skipped, unscaled: true }) => {
            let edge = (keys - skipped % keys).min(scores.len());
            let (first, rest) = scores.split_at_mut(edge);
            for tile in rest.chunks_mut(keys).chain([first]) {
                let top = largest(tile);
                tile.iter_mut().for_each(|score| *score -= top);
            }
        }
        Some(Change::Tiles { keys, skipped, .. }) => {
            if let whole @ 1.. = ((skipped + scores.len()) / keys * keys).saturating_sub(skipped) {
                scores.truncate(whole);
            }
        }
        Some(Change::TilesAveraged(keys)) => {
            let share = 1.0 / scores.len().div_ceil(keys) as f32;
            scores.chunks_mut(keys).for_each(softmax_in_place);
            return scores.iter_mut().for_each(|weight| *weight *= share);
        }
        // Infinity minus infinity, as the softmax takes its maximum off.
        Some(Change::ScoreLimit(limit)) if largest(scores) > limit => return scores.fill(f32::NAN),
        _ => {}
    }
    softmax_in_place(scores);
}

fn weigh_coarsely(scores: &mut [f32], bits: u32) {
    let round = |value| keep_bits(value, bits);
    let top = largest(scores);
    scores.iter_mut().for_each(|score| *score = round(round(*score - top).exp()));
    let total = scores.iter().fold(0.0, |sum, weight| round(sum + weight));
    scores.iter_mut().for_each(|weight| *weight = round(*weight / total));
}
