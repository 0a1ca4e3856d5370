//! Attention of many tokens over one long cache, as matrix products.
//!
//! Replays of a long row all resume from the same cells, and most leave most layers' attention alone.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, s};
use rayon::prelude::*;

use super::cells::KvCache;
use crate::model::Config;
use crate::support::kernels::{axpy, dot, softmax_in_place};

/// Enough to pay for packing the cache, and few enough for their scores to stay near the core.
const TOKENS_TOGETHER: usize = 48;

pub struct Query<'a> {
    pub q: &'a [f32],
    /// The cells that follow the shared ones, of which it sees the first `seen`.
    pub own: &'a KvCache,
    pub seen: usize,
    pub out: &'a mut [f32],
}

/// Every query sees the first `kept` cells of `shared`.
pub fn attend(config: &Config, layer: usize, shared: &KvCache, kept: usize, all: &mut [Query]) {
    let Config { heads, kv_heads, head_dim, .. } = *config;
    let (width, group, scale) = (kv_heads * head_dim, heads / kv_heads, config.scale(layer));
    let [keys, values] = [&shared.keys, &shared.values].map(|cells| {
        ArrayView2::from_shape((kept, width), cells).expect("the cache has the kept cells")
    });
    let together = all.len().div_ceil(rayon::current_num_threads()).clamp(1, TOKENS_TOGETHER);
    all.par_chunks_mut(together).for_each(|queries| {
        let most = queries.iter().map(|it| it.seen).max().unwrap_or(0);
        let mut scores = Array2::zeros((queries.len() * group, kept + most));
        for kv_head in 0..kv_heads {
            let columns = kv_head * head_dim..(kv_head + 1) * head_dim;
            let in_cell = |cell: usize| cell * width + columns.start..cell * width + columns.end;
            // A row of the products is one head of one query.
            let start = |row: usize| (kv_head * group + row % group) * head_dim;
            let q = Array2::from_shape_fn((scores.nrows(), head_dim), |(row, at)| {
                queries[row / group].q[start(row) + at]
            });
            let (keys, mut old) =
                (keys.slice(s![.., columns.clone()]), scores.slice_mut(s![.., ..kept]));
            general_mat_mul(scale, &q, &keys.t(), 0.0, &mut old);
            for (row, mut scores) in scores.outer_iter_mut().enumerate() {
                let Query { q, own, seen, out } = &mut queries[row / group];
                let scores = &mut scores.as_slice_mut().expect("rows are whole")[..kept + *seen];
                for (cell, score) in scores[kept..].iter_mut().enumerate() {
                    *score = scale * dot(&q[start(row)..][..head_dim], &own.keys[in_cell(cell)]);
                }
                softmax_in_place(scores);
                for (cell, &weight) in scores[kept..].iter().enumerate() {
                    axpy(weight, &own.values[in_cell(cell)], &mut out[start(row)..][..head_dim]);
                }
            }
            let mixed = scores.slice(s![.., ..kept]).dot(&values.slice(s![.., columns.clone()]));
            for (row, mixed) in mixed.outer_iter().enumerate() {
                let out = &mut queries[row / group].out[start(row)..];
                out.iter_mut().zip(mixed).for_each(|(out, mixed)| *out += mixed);
            }
        }
    });
}
