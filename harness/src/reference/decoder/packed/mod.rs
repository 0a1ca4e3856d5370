//! Causal attention over packed rows, a few queries at a time, so no score matrix is ever whole.

mod kernel;
mod task;

use std::sync::{Mutex, PoisonError};

use ndarray::Array2;

pub use self::task::Path;
use self::task::{Job, Task};
use super::{Decoder, Qkv, ops, parallel};
use crate::data::{Dtype, Extent};
use crate::model::{Frequencies, Rope};
use crate::support::{Result, interrupt};

/// Queries of one row that make a task, so that a single long row still uses every core.
const QUERIES_A_TASK: usize = 512;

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
        let output = Mutex::new(vec![0.0; queries.len()]);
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
            // The longest come first, so that the cores finish together and scratch space never grows.
            (path.first..path.keys.len()).step_by(QUERIES_A_TASK).rev().flat_map(move |start| {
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
                let mixed = Task { job: &job, path, positions, kv_head }.run(scratch);
                let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
                let tokens = output[first * queries.ncols()..].chunks_mut(queries.ncols());
                for (token, mixed) in tokens.zip(mixed.chunks(width)) {
                    token[kv_head * width..][..width].copy_from_slice(mixed);
                }
            },
        );
        interrupt::check()?;
        ops::array(output.into_inner().unwrap_or_else(PoisonError::into_inner), queries.ncols())
    }
}

fn for_each_token(array: &mut Array2<f32>, work: impl Fn(usize, &mut [f32]) + Sync) {
    let width = array.ncols();
    parallel::for_each_row(array.as_slice_mut().unwrap_or_default(), width, work);
}
