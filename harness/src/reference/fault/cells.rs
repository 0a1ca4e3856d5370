//! One layer's cached keys and values, and what can happen to them.

use std::ops::Range;

use super::change::{Change, keep_bits};

/// A cell for each position.
#[derive(Clone, Default)]
pub struct KvCache {
    pub(super) keys: Vec<f32>,
    pub(super) values: Vec<f32>,
}

/// Another row's cells, written into a cache.
#[derive(Clone)]
pub struct Overwrite {
    /// It lands just before this position is decoded.
    pub before: usize,
    /// The first cell that it covers. With none, it takes the place of the whole cache.
    pub at: Option<usize>,
    /// By layer.
    pub cells: Vec<KvCache>,
}

impl From<[Vec<f32>; 2]> for KvCache {
    fn from([keys, values]: [Vec<f32>; 2]) -> Self {
        Self { keys, values }
    }
}

impl KvCache {
    /// Overwrites cells from `at` on, growing with zeros as needed.
    pub fn write(&mut self, at: usize, width: usize, source: &KvCache) {
        for (target, source) in [(&mut self.keys, &source.keys), (&mut self.values, &source.values)]
        {
            let end = at * width + source.len();
            // Doubling would leave up to half of a large cache unused.
            if end > target.capacity() {
                target.reserve_exact(end - target.len() + 4 * width + end / 16);
            }
            target.resize(target.len().max(end), 0.0);
            target[at * width..end].copy_from_slice(source);
        }
    }

    /// A copy of those of `cells` that exist.
    pub fn slice(&self, cells: Range<usize>, width: usize) -> Self {
        let end = cells.end.saturating_mul(width).min(self.keys.len());
        let range = (cells.start * width).min(end)..end;
        Self { keys: self.keys[range.clone()].to_vec(), values: self.values[range].to_vec() }
    }

    /// Writing these leaves the target's values as they are.
    pub fn keys_only(self) -> Self {
        Self { values: Vec::new(), ..self }
    }

    pub fn count(&self, width: usize) -> usize {
        self.keys.len() / width
    }

    /// What `change` does to cells on their way into the cache.
    pub(super) fn damage(&mut self, width: usize, change: Option<Change>) {
        let Self { keys, values } = self;
        match change {
            Some(Change::CacheIn(format)) => {
                keys.chunks_mut(width)
                    .chain(values.chunks_mut(width))
                    .for_each(|it| format.round_row(it));
            }
            Some(Change::CacheRounded { bits }) => {
                keys.iter_mut().chain(values).for_each(|value| *value = keep_bits(*value, bits));
            }
            Some(Change::CacheScale { keys: of_keys, values: of_values }) => {
                keys.iter_mut().for_each(|key| *key *= of_keys);
                values.iter_mut().for_each(|value| *value *= of_values);
            }
            _ => {}
        }
    }
}

impl Overwrite {
    pub(super) fn land(&self, layer: usize, width: usize, cache: &mut KvCache) {
        match self.at {
            Some(at) => cache.write(at, width, &self.cells[layer]),
            None => cache.clone_from(&self.cells[layer]),
        }
    }
}
