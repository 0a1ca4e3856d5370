//! One token's products with cached keys and values, for all its heads.
//!
//! Each cell is read once for all heads, since a long cache is slower to fetch than to multiply.

use crate::support::{kernels::sum_pairs, simd};

#[derive(Clone, Copy)]
pub struct Heads<'a> {
    /// Where in a cell each query head's key or value starts.
    pub offsets: &'a [usize],
    pub head_dim: usize,
    /// Values in one cell.
    pub width: usize,
}

impl Heads<'_> {
    /// By head, a score for each cell of `keys`.
    pub fn scores(self, q: &[f32], keys: [&[f32]; 2], scale: f32) -> Vec<Vec<f32>> {
        let Self { offsets, head_dim, width } = self;
        let count = (keys[0].len() + keys[1].len()) / width;
        let mut scores: Vec<_> = offsets.iter().map(|_| Vec::with_capacity(count + 1)).collect();
        simd::widest(
            #[inline(always)]
            || {
                for part in &keys {
                    for cell in part.chunks_exact(width) {
                        for (head, (scores, &at)) in scores.iter_mut().zip(offsets).enumerate() {
                            let (q, key) = (&q[head * head_dim..], &cell[at..at + head_dim]);
                            scores.push(sum_pairs(q, key, |a, b| a * b) * scale);
                        }
                    }
                }
            },
        );
        scores
    }

    /// Adds each cell of `values` to `out`, by each head's weight for it. `round` gets every sum.
    pub fn mix<const PARTS: usize>(
        self,
        weights: &[Vec<f32>],
        values: [&[f32]; PARTS],
        out: &mut [f32],
        round: impl Fn(f32) -> f32,
    ) {
        let Self { offsets, head_dim, width } = self;
        simd::widest(
            #[inline(always)]
            || {
                let mut index = 0;
                for part in &values {
                    for cell in part.chunks_exact(width) {
                        for (head, (weights, &at)) in weights.iter().zip(offsets).enumerate() {
                            let Some(&weight) = weights.get(index) else { continue };
                            let sums = &mut out[head * head_dim..][..head_dim];
                            for (sum, value) in sums.iter_mut().zip(&cell[at..at + head_dim]) {
                                *sum = round(*sum + weight * value);
                            }
                        }
                        index += 1;
                    }
                }
            },
        );
    }
}
