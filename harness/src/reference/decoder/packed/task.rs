//! Attention for some positions of one row and one key head.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

#[cfg(target_arch = "x86_64")]
use super::kernel::Paired;
use super::kernel::{Kernel, Plain};
use crate::data::Dtype;
use crate::model::Config;
use crate::reference::decoder::gemm::fill_panel;
use crate::reference::decoder::tile::{Aligned, MANY_ROWS, ROWS};
use crate::support::kernels::{log_sum_exp, softmax_between};

/// Added to each line of scores, whose lines would otherwise often fall in one set of the cache.
const LINE_PADDING: usize = 16;

/// One row among the packed tokens.
pub struct Path {
    /// For each position, the row of the keys and values that holds it.
    pub keys: Vec<usize>,
    /// The first position that this row asks about; earlier ones are shared or cached.
    pub first: usize,
    /// The row of the queries that holds position `first`. Later positions follow it.
    pub first_query: usize,
}

/// One layer's attention.
pub struct Job<'a> {
    pub config: &'a Config,
    pub layer: usize,
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub window: usize,
    pub scale: f32,
    pub steps: Dtype,
}

impl Job<'_> {
    fn oldest_seen_from(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window)
    }

    fn scores_to_weights(&self, scores: &mut [f32], head: usize) {
        let (scale, sink) = (self.scale, self.config.sink(self.layer, head));
        self.steps.vectorised(
            #[inline(always)]
            |steps| {
                let Some(sink) = sink else {
                    return softmax_between(
                        scores,
                        #[inline(always)]
                        move |score| steps.round(steps.round(score) * scale),
                        #[inline(always)]
                        move |weight| steps.round(weight),
                    );
                };
                for score in scores.iter_mut() {
                    *score = steps.round(steps.round(*score) * scale);
                }
                let kept = 1.0 / (1.0 + (sink - log_sum_exp(scores)).exp());
                softmax_between(scores, |score| score, move |weight| steps.round(weight * kept));
            },
        );
    }
}

#[derive(Default)]
pub struct Scratch {
    gathered: Aligned,
    keys: Aligned,
    values: Aligned,
    scores: Aligned,
    mixed: Aligned,
}

/// Some positions of one row, for the query heads that share one key head.
pub struct Task<'a> {
    pub job: &'a Job<'a>,
    pub path: &'a Path,
    pub positions: Range<usize>,
    pub kv_head: usize,
}

impl Task<'_> {
    /// Gives [positions, heads of the group, head_dim].
    pub fn run(self, scratch: &mut Scratch) -> Vec<f32> {
        // The choice must not depend on the row, so that a token's result is the same in any batch.
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = Paired::new(self.job.steps, self.job.config.head_dim) {
            return crate::support::simd::widest(
                #[inline(always)]
                || self.attend(kernel, scratch),
            );
        }
        Arch::new().dispatch(InF32(self, scratch))
    }

    #[inline(always)]
    fn attend<K: Kernel>(&self, kernel: K, scratch: &mut Scratch) -> Vec<f32> {
        let Self { job, path, ref positions, kv_head } = *self;
        let Config { heads, kv_heads, head_dim, .. } = *job.config;
        let (width, group, query_words) = (K::WIDTH, heads / kv_heads, head_dim / K::TERMS);
        // Keys are counted from the word that holds the oldest that this task sees.
        let base = job.oldest_seen_from(positions.start) / K::TERMS * K::TERMS;
        let span = (positions.end - base).next_multiple_of(width);
        let (line, padded_dim) = (span + LINE_PADDING, head_dim.next_multiple_of(width));
        let keys = scratch.keys.take(span * query_words);
        let values = scratch.values.take(span / K::TERMS * padded_dim);
        self.pack::<K>(&path.keys[base..positions.end], &mut scratch.gathered, keys, values);

        let scores = scratch.scores.take(K::ROWS * line);
        let mixed = scratch.mixed.take(K::ROWS * padded_dim);
        let mut queries = vec![0.0; K::ROWS * head_dim];
        let count = positions.len() * group;
        let mut output = Vec::with_capacity(count * head_dim);
        let position_of = |query: usize| positions.start + query / group;
        let seen_by =
            |query| job.oldest_seen_from(position_of(query)) - base..position_of(query) + 1 - base;
        for first in (0..count).step_by(K::ROWS) {
            let block = first..count.min(first + K::ROWS);
            let words =
                seen_by(first).start / K::TERMS..seen_by(block.end - 1).end.div_ceil(K::TERMS);
            let seen = words.start * K::TERMS..words.end * K::TERMS;
            for query in block.clone() {
                let token = path.first_query + position_of(query) - path.first;
                let head = token * heads + kv_head * group + query % group;
                let own = &mut queries[(query - first) * head_dim..][..head_dim];
                own.copy_from_slice(&job.queries[head * head_dim..][..head_dim]);
                K::into_words(own, 0);
            }
            for start in (seen.start / width * width..seen.end).step_by(width) {
                let panel = &keys[start * query_words..][..width * query_words];
                kernel.multiply(&queries, head_dim, panel, &mut scores[start..], line);
            }
            for query in block.clone() {
                let (own, scores) =
                    (seen_by(query), &mut scores[(query - first) * line..][..seen.end]);
                scores[seen.start..own.start].fill(0.0);
                scores[own.end..].fill(0.0);
                job.scores_to_weights(&mut scores[own], kv_head * group + query % group);
                K::into_words(scores, seen.start);
            }
            for start in (0..padded_dim).step_by(width) {
                let panel =
                    &values[start * span / K::TERMS..][words.start * width..words.end * width];
                kernel.multiply(
                    &scores[words.start..],
                    line,
                    panel,
                    &mut mixed[start..],
                    padded_dim,
                );
            }
            for line in mixed.chunks(padded_dim).take(block.len()) {
                output.extend_from_slice(&line[..head_dim]);
            }
        }
        output
    }

    /// Makes a panel of each `WIDTH` keys, and one of each `WIDTH` dimensions of the values.
    #[inline(always)]
    fn pack<K: Kernel>(
        &self,
        rows: &[usize],
        gathered: &mut Aligned,
        keys: &mut [f32],
        values: &mut [f32],
    ) {
        let Config { kv_heads, head_dim, .. } = *self.job.config;
        let start = |row: usize| (row * kv_heads + self.kv_head) * head_dim;
        let (width, words) = (K::WIDTH, head_dim / K::TERMS);
        let gathered = gathered.take(width * head_dim);
        for (panel, rows) in rows.chunks(width).enumerate() {
            for (key, &row) in rows.iter().enumerate() {
                let own = &mut gathered[key * words..][..head_dim];
                own.copy_from_slice(&self.job.keys[start(row)..][..head_dim]);
                K::into_words(own, 0);
            }
            let panel = &mut keys[panel * width * words..][..width * words];
            fill_panel(&gathered[..rows.len() * words], words, width, panel);
        }
        let depth = values.len() / head_dim.next_multiple_of(width);
        for (word, rows) in rows.chunks(K::TERMS).enumerate() {
            for first in (0..head_dim).step_by(width) {
                let length = width.min(head_dim - first);
                let part = |row: usize| &self.job.values[start(row) + first..][..length];
                let line = &mut values[first * depth + word * width..][..length];
                K::join(part(rows[0]), rows.get(1).map(|&row| part(row)), line);
            }
        }
    }
}

struct InF32<'a>(Task<'a>, &'a mut Scratch);

impl WithSimd for InF32<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Vec<f32> {
        let Self(task, scratch) = self;
        let queries = task.positions.len() * task.job.config.heads / task.job.config.kv_heads;
        match S::REGISTER_COUNT >= 32 && queries > ROWS {
            true => task.attend(Plain::<S, MANY_ROWS>(simd), scratch),
            false => task.attend(Plain::<S, ROWS>(simd), scratch),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Model, tiny};
    use crate::support::Silent;

    #[test]
    fn every_kernel_gives_the_same_weighted_values() {
        let dir = tempfile::tempdir().unwrap();
        tiny::write(dir.path(), "llama", 1).unwrap();
        let model = Model::load(dir.path().to_str().unwrap(), None, &Silent).unwrap();
        let (config, steps) = (&model.architecture().unwrap(), Dtype::Bf16);
        let noise = |seed: usize, heads: usize| -> Vec<f32> {
            (0..90 * heads * config.head_dim)
                .map(|at| steps.round(((seed + at * at) as f32).sin()))
                .collect()
        };
        let (queries, keys, values) =
            (&noise(1, config.heads), &noise(2, config.kv_heads), &noise(3, config.kv_heads));
        let path = &Path { keys: (0..90).rev().collect(), first: 0, first_query: 0 };
        for (window, positions) in [(usize::MAX, 0..90), (23, 41..77), (24, 88..89)] {
            let job = &Job { config, layer: 0, queries, keys, values, window, scale: 0.3, steps };
            let task = || Task { job, path, positions: positions.clone(), kv_head: 1 };
            let scalar = Arch::Scalar.dispatch(InF32(task(), &mut Scratch::default()));
            let fastest = task().run(&mut Scratch::default());
            assert_eq!(fastest.len(), positions.len() * 2 * config.head_dim);
            assert!(fastest.iter().zip(scalar).all(|(a, b)| (a - b).abs() < 1e-5), "{window}");
        }
    }
}
