//! One head's softmax and sum over values, with the changes that can be made to them.

use super::change::{Change, keep_bits};
use crate::support::{kernels::axpy, kernels::largest, kernels::softmax_in_place};

/// Adds `softmax(scores) · values` to `out`, which starts at zero. `scores` is used up.
pub fn mix<'v>(
    scores: &mut [f32],
    values: impl Iterator<Item = &'v [f32]>,
    out: &mut [f32],
    change: Option<Change>,
) {
    match change {
        Some(Change::CoarseSums { bits }) => return mix_coarsely(scores, values, out, bits),
        Some(Change::Tiles { keys, skipped, unscaled: true }) => {
            let (first, rest) = scores.split_at_mut((keys - skipped % keys).min(scores.len()));
            for tile in rest.chunks_mut(keys).chain([first]) {
                let top = largest(tile);
                tile.iter_mut().for_each(|score| *score -= top);
            }
        }
        Some(Change::Tiles { keys, skipped, .. }) => {
            if let whole @ 1.. = ((skipped + scores.len()) / keys * keys).saturating_sub(skipped) {
                return mix(&mut scores[..whole], values, out, None);
            }
        }
        Some(Change::TilesAveraged(keys)) => {
            let share = 1.0 / scores.len().div_ceil(keys) as f32;
            scores.chunks_mut(keys).for_each(softmax_in_place);
            return scores
                .iter()
                .zip(values)
                .for_each(|(weight, it)| axpy(weight * share, it, out));
        }
        // Infinity minus infinity, as the softmax takes its maximum off.
        Some(Change::ScoreLimit(limit)) if largest(scores) > limit => return out.fill(f32::NAN),
        _ => {}
    }
    softmax_in_place(scores);
    scores.iter().zip(values).for_each(|(&weight, value)| axpy(weight, value, out));
}

fn mix_coarsely<'v>(
    scores: &mut [f32],
    values: impl Iterator<Item = &'v [f32]>,
    out: &mut [f32],
    bits: u32,
) {
    let round = |value| keep_bits(value, bits);
    let top = largest(scores);
    scores.iter_mut().for_each(|score| *score = round(round(*score - top).exp()));
    let total = scores.iter().fold(0.0, |sum, weight| round(sum + weight));
    for (weight, value) in scores.iter().zip(values) {
        let weight = round(weight / total);
        out.iter_mut().zip(value).for_each(|(sum, value)| *sum = round(*sum + weight * value));
    }
}
