//! Lanes side by side, as the decoder's attention.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ndarray::Array2;
use rayon::prelude::*;

use super::lane::{Lane, Work};
use super::shared_cache::{self, Query};
use crate::reference::decoder::{Attention, Qkv};
use crate::support::Result;

pub struct Lanes<'a, 'm>(pub Vec<(&'a mut Lane<'m>, Work)>);

impl Lanes<'_, '_> {
    /// For learned position embeddings, which have no fractions.
    pub fn whole_positions(&self) -> Vec<usize> {
        let positions = self.0.iter().flat_map(|(lane, work)| lane.positions(work));
        positions.map(|position| position.ceil().max(0.0) as usize).collect()
    }
}

impl Attention for Lanes<'_, '_> {
    fn prefills(&self) -> Vec<Range<usize>> {
        let mut end = 0;
        let prefill = |(lane, work): &(&mut Lane, Work)| {
            let (start, columns) = (end, lane.prefill_columns(work));
            end += columns + work.decode.len();
            start..start + columns
        };
        self.0.iter().map(prefill).collect()
    }

    fn attend(&mut self, layer: usize, Qkv { mut q, mut k, mut v }: Qkv) -> Result<Array2<f32>> {
        let mut out = Array2::zeros(q.raw_dim());
        let mut rest = [&mut q, &mut k, &mut v, &mut out].map(|matrix| {
            let width = matrix.ncols();
            (matrix.as_slice_mut().expect("the decoder gives standard layouts"), width)
        });
        let mut shares = Vec::new();
        for (lane, work) in &mut self.0 {
            let columns = lane.prefill_columns(work) + work.decode.len();
            let share = rest.each_mut().map(|(values, width)| {
                values.split_off_mut(..columns * *width).expect("the lanes cover the tokens")
            });
            shares.push((lane.shared_cache(layer, work), lane, &*work, share));
        }
        shares.par_iter_mut().for_each(|(shared, lane, work, [q, k, v, out])| match shared {
            Some(_) => lane.add_cells(layer, work, [q, k, v]),
            None => lane.attend(layer, work, [q, k, v, out]),
        });
        let mut readers = BTreeMap::new();
        for (shared, lane, _, [q, _, _, out]) in &mut shares {
            let Some((cache, kept)) = shared else { continue };
            let (config, own) = (lane.config, &lane.cache[layer]);
            let key = (Arc::as_ptr(cache).addr(), *kept, config.scale(layer).to_bits());
            let (.., queries) = readers.entry(key).or_insert((config, &cache[layer], Vec::new()));
            let wide = config.heads * config.head_dim;
            let tokens = q.chunks(wide).zip(out.chunks_mut(wide)).zip(1..);
            queries.extend(tokens.map(|((q, out), seen)| Query { q, own, seen, out }));
        }
        for ((_, kept, _), (config, cache, mut queries)) in readers {
            shared_cache::attend(config, layer, cache, kept, &mut queries);
        }
        Ok(out)
    }
}
