//! Causal attention over packed rows, a few queries at a time, so no score matrix is ever whole.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use ndarray::{Array2, s};
use pulp::{Arch, Simd, WithSimd};

use super::tile::{self, Aligned, ROWS};
use super::{Decoder, Qkv, parallel};
use crate::data::{Dtype, Extent};
use crate::model::{Config, Frequencies, Rope};
use crate::support::{Result, interrupt, kernels::log_sum_exp, kernels::softmax_in_place};

/// Queries of one row that make a task, so that a single long row still uses every core.
const QUERIES_A_TASK: usize = 512;

/// One row among the packed tokens.
pub struct Path {
    /// For each position, the row of the keys and values that holds it.
    pub keys: Vec<usize>,
    /// The first position that this row asks about; earlier ones are shared or cached.
    pub first: usize,
    /// The row of the queries that holds position `first`. Later positions follow it.
    pub first_query: usize,
}

/// Where a token stands, and how long its sequence was when it entered the cache.
#[derive(Clone, Copy)]
pub struct Place {
    pub position: usize,
    pub length: usize,
}

/// Each token's cosines and sines, for each RoPE met so far.
#[derive(Default)]
pub struct Turns(Vec<(Rope, Vec<f32>)>);

impl Turns {
    fn of(&mut self, rope: &Rope, places: &[Place], dtype: Dtype) -> &[f32] {
        let index = self.0.iter().position(|(known, _)| known == rope).unwrap_or_else(|| {
            let frequencies = [rope.frequencies(0), rope.frequencies(usize::MAX)];
            let mut turns = vec![0.0; places.len() * rope.dims];
            for (turn, place) in turns.chunks_mut(rope.dims).zip(places) {
                let frequencies = &frequencies[usize::from(rope.has_switched(place.length))];
                frequencies.turn(place.position as f32, dtype, turn);
            }
            self.0.push((rope.clone(), turns));
            self.0.len() - 1
        });
        &self.0[index].1
    }
}

impl Decoder<'_> {
    /// Applies RoPE, and rounds keys and values as the cache stores them.
    pub(super) fn position(
        &self,
        layer: usize,
        qkv: &mut Qkv,
        places: &[Place],
        turns: &mut Turns,
    ) {
        let (config, formats) = (&self.model.config, self.formats());
        if let Some(rope) = config.rope(layer) {
            let turns = turns.of(rope, places, formats.steps);
            for heads in [&mut qkv.q, &mut qkv.k] {
                for_each_token(heads, |token, heads| {
                    let turn = &turns[token * rope.dims..][..rope.dims];
                    Frequencies::apply(turn, heads, config.head_dim, formats.steps);
                    formats.output.round(heads);
                });
            }
        }
        if let Some(quant) = self.recipe.cache {
            for cached in [&mut qkv.k, &mut qkv.v] {
                // A device's scale would be calibrated. The row's range so far stands in for it.
                let mut extent = Extent::default();
                let tokens = cached.outer_iter().zip(places).filter(|_| quant.spans_tokens());
                let extents: Vec<Extent> = tokens
                    .map(|(values, place)| {
                        let before = if place.position == 0 { Extent::default() } else { extent };
                        extent = before.with(values.as_slice().unwrap_or_default());
                        extent
                    })
                    .collect();
                for_each_token(cached, |token, values| {
                    match extents.get(token) {
                        Some(&extent) => quant.round_within(extent, values),
                        None => quant.round_row(values),
                    }
                    formats.output.round(values);
                });
            }
        }
    }

    pub(super) fn attend(
        &self,
        layer: usize,
        queries: &Array2<f32>,
        [keys, values]: [&[f32]; 2],
        paths: &[Path],
    ) -> Result<Array2<f32>> {
        let config = &self.model.config;
        let output = Mutex::new(Array2::zeros(queries.dim()));
        let job = Job {
            config,
            layer,
            queries: queries.as_slice().unwrap_or_default(),
            keys,
            values,
            window: config.window(layer).unwrap_or(usize::MAX),
            scale: config.scale(layer),
            steps: self.formats().steps,
        };
        let tasks = paths.iter().flat_map(|path| {
            (path.first..path.keys.len()).step_by(QUERIES_A_TASK).flat_map(move |start| {
                let positions = start..path.keys.len().min(start + QUERIES_A_TASK);
                (0..config.kv_heads).map(move |kv_head| (path, positions.clone(), kv_head))
            })
        });
        let pairs: usize = paths.iter().map(|p| p.keys.len() * (p.keys.len() - p.first)).sum();
        let width = queries.ncols() / config.kv_heads;
        parallel::for_each(
            2 * pairs * queries.ncols(),
            tasks,
            |scratch, (path, positions, kv_head)| {
                if interrupt::requested() {
                    return;
                }
                let first = path.first_query + positions.start - path.first;
                let mixed =
                    Arch::new().dispatch(Task { job: &job, path, positions, kv_head, scratch });
                let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
                for (token, mixed) in (first..).zip(mixed.chunks(width)) {
                    let mut heads =
                        output.slice_mut(s![token, kv_head * width..(kv_head + 1) * width]);
                    heads.assign(&ndarray::aview1(mixed));
                }
            },
        );
        interrupt::check()?;
        Ok(output.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

fn for_each_token(array: &mut Array2<f32>, work: impl Fn(usize, &mut [f32]) + Sync) {
    let width = array.ncols();
    parallel::for_each_row(array.as_slice_mut().unwrap_or_default(), width, work);
}

struct Job<'a> {
    config: &'a Config,
    layer: usize,
    queries: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
    window: usize,
    scale: f32,
    steps: Dtype,
}

impl Job<'_> {
    fn oldest_seen_from(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window)
    }

    fn scores_to_weights(&self, scores: &mut [f32], head: usize) {
        self.steps.vectorised(
            #[inline(always)]
            |steps| {
                for score in scores.iter_mut() {
                    *score = steps.round(steps.round(*score) * self.scale);
                }
            },
        );
        let sink = self.config.sink(self.layer, head);
        let kept = sink.map(|sink| 1.0 / (1.0 + (sink - log_sum_exp(scores)).exp()));
        softmax_in_place(scores);
        if let Some(kept) = kept {
            scores.iter_mut().for_each(|weight| *weight *= kept);
        }
        self.steps.round_all(scores);
    }
}

#[derive(Default)]
struct Scratch {
    keys: Aligned,
    values: Aligned,
    scores: Aligned,
    mixed: Aligned,
}

/// Some positions of one row, for the query heads that share one key head.
struct Task<'a> {
    job: &'a Job<'a>,
    path: &'a Path,
    positions: Range<usize>,
    kv_head: usize,
    scratch: &'a mut Scratch,
}

impl WithSimd for Task<'_> {
    /// [positions, heads of the group, head_dim].
    type Output = Vec<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Vec<f32> {
        let Self { job, path, positions, kv_head, scratch } = self;
        let Config { heads, kv_heads, head_dim, .. } = *job.config;
        let (width, group) = (tile::width::<S>(), heads / kv_heads);
        // Keys are counted from the oldest that this task sees.
        let base = job.oldest_seen_from(positions.start);
        let span = (positions.end - base).next_multiple_of(width);
        let padded_dim = head_dim.next_multiple_of(width);
        let keys = scratch.keys.take(span * head_dim);
        let values = scratch.values.take(span * padded_dim);
        for (key, &row) in path.keys[base..positions.end].iter().enumerate() {
            let head =
                (row * kv_heads + kv_head) * head_dim..(row * kv_heads + kv_head + 1) * head_dim;
            let panel = &mut keys[key / width * width * head_dim..];
            tile::set_column(panel, width, key % width, &job.keys[head.clone()]);
            for (panel, part) in job.values[head].chunks(width).enumerate() {
                values[(panel * span + key) * width..][..part.len()].copy_from_slice(part);
            }
        }

        let scores = scratch.scores.take(ROWS * span);
        let mixed = scratch.mixed.take(ROWS * padded_dim);
        let mut queries = vec![0.0; ROWS * head_dim];
        let count = positions.len() * group;
        let mut output = Vec::with_capacity(count * head_dim);
        let position_of = |query: usize| positions.start + query / group;
        let seen_by =
            |query| job.oldest_seen_from(position_of(query)) - base..position_of(query) + 1 - base;
        for first in (0..count).step_by(ROWS) {
            let block = first..count.min(first + ROWS);
            let seen = seen_by(block.start).start..seen_by(block.end - 1).end;
            for (query, line) in block.clone().zip(queries.chunks_mut(head_dim)) {
                let token = path.first_query + position_of(query) - path.first;
                let head = token * heads + kv_head * group + query % group;
                line.copy_from_slice(&job.queries[head * head_dim..][..head_dim]);
            }
            for start in (seen.start / width * width..seen.end).step_by(width) {
                let panel = &keys[start * head_dim..][..width * head_dim];
                let tile = tile::product::<S, ROWS>(simd, &queries, head_dim, panel, drop);
                tile::store(simd, tile, &mut scores[start..], span, false);
            }
            for (query, line) in block.clone().zip(scores.chunks_mut(span)) {
                let own = seen_by(query);
                line[seen.start..own.start].fill(0.0);
                line[own.end..seen.end].fill(0.0);
                job.scores_to_weights(&mut line[own], kv_head * group + query % group);
            }
            for start in (0..padded_dim).step_by(width) {
                let panel = &values[start * span + seen.start * width..][..seen.len() * width];
                let tile = tile::product::<S, ROWS>(simd, &scores[seen.start..], span, panel, drop);
                tile::store(simd, tile, &mut mixed[start..], padded_dim, false);
            }
            for line in mixed.chunks(padded_dim).take(block.len()) {
                output.extend_from_slice(&line[..head_dim]);
            }
        }
        output
    }
}
