//! One row's KV cache and attention: a padded prefill, then one token at a time.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::cells::{KvCache, Overwrite};
use super::change::{AttentionFault, Change, PadQueries, Site, keep_bits};
use super::heads::Heads;
use super::portion::Portion;
use super::rotary::Rotation;
use super::softmax;
use crate::data::{Extent, Padding, Recipe};
use crate::model::Config;
use crate::support::{kernels::axpy, kernels::largest};

/// From this many cells on, lanes that resume from one cache read it together.
const LONG_CACHE: usize = 128;

#[derive(Clone)]
pub struct Lane<'m> {
    pub(super) config: &'m Config,
    recipe: Recipe,
    fault: Option<AttentionFault>,
    prompt_len: usize,
    padding: Padding,
    pub portion: Portion,
    /// A cache to start from, and how many of its cells.
    origin: Option<(Arc<[KvCache]>, usize)>,
    /// By layer: cells that stay in the cache whatever the row writes there.
    pub stale: Vec<KvCache>,
    /// By layer.
    pub cache: Vec<KvCache>,
    /// By layer: cells that a right mask hides. They are the pads, unless filled beforehand.
    pub masked: Vec<KvCache>,
    /// By layer: cells that [`Change::Spill`] sent elsewhere.
    pub spilled: Vec<KvCache>,
    /// Entries from elsewhere that land in the cache while the row decodes.
    pub overwrites: Vec<Overwrite>,
    /// By step: the largest attention score of any layer.
    pub largest_scores: Vec<f32>,
}

/// The columns of one lane in one call: perhaps its prefill, then these decode positions.
#[derive(Clone)]
pub struct Work {
    pub prefill: bool,
    pub decode: Range<usize>,
}

impl<'m> Lane<'m> {
    pub fn new(
        config: &'m Config,
        recipe: Recipe,
        fault: Option<AttentionFault>,
        prompt_len: usize,
        padding: Padding,
    ) -> Self {
        let empty = vec![KvCache::default(); config.layers];
        let (cache, masked, spilled) = (empty.clone(), empty.clone(), empty);
        Self {
            config,
            recipe,
            fault,
            prompt_len,
            padding,
            portion: Portion::Whole,
            origin: None,
            stale: Vec::new(),
            cache,
            masked,
            spilled,
            overwrites: Vec::new(),
            largest_scores: Vec::new(),
        }
    }

    /// For one call that decodes on from the first `kept` cells of `cache`. Each layer is copied
    /// only while it is read, and the lane is left with just the cells that it added.
    pub fn resuming(self, cache: Arc<[KvCache]>, kept: usize) -> Self {
        Self { origin: Some((cache, kept)), ..self }
    }

    pub fn padding(&self) -> Padding {
        self.padding
    }

    /// Values in one cell.
    pub fn width(&self) -> usize {
        self.config.kv_heads * self.config.head_dim
    }

    fn change(&self, prefill: bool) -> Option<Change> {
        self.fault.filter(|fault| fault.prefill || !prefill).map(|fault| fault.change)
    }

    fn change_in_decode(&self, position: usize) -> Option<Change> {
        let fault = self.fault.filter(|_| self.portion != Portion::PrefillOnly);
        fault.filter(|fault| position >= fault.from).map(|fault| fault.change)
    }

    fn note_score(&mut self, step: usize, score: f32) {
        self.largest_scores.resize(self.largest_scores.len().max(step + 1), 0.0);
        self.largest_scores[step] = self.largest_scores[step].max(score);
    }

    pub(super) fn prefill_columns(&self, work: &Work) -> usize {
        usize::from(work.prefill) * (self.padding.left + self.prompt_len + self.padding.right)
    }

    pub fn padded(&self, prompt: &[u32]) -> Vec<u32> {
        let Padding { left, right, token } = self.padding;
        [&vec![token; left][..], prompt, &vec![token; right][..]].concat()
    }

    /// The position that each column of `work` is computed at.
    pub(super) fn positions(&self, work: &Work) -> Vec<f32> {
        let in_prefill =
            |column: usize| match (column.checked_sub(self.padding.left), self.change(true)) {
                (None, _) if self.pads_are_counted() => column as f32 - self.padding.left as f32,
                (None, _) => 0.0,
                (Some(position), Some(Change::Restart { at, repeats })) if position >= at => {
                    (if repeats { position % at } else { position - at }) as f32
                }
                (Some(position), Some(Change::PositionShift(shift))) => position as f32 + shift,
                (Some(position), _) => position as f32,
            };
        let in_decode = |position: usize| match self.change_in_decode(position) {
            Some(Change::PositionShift(shift)) => position as f32 + shift,
            Some(Change::PositionStuck(stuck)) => stuck as f32,
            _ => position as f32,
        };
        let prefill = (0..self.prefill_columns(work)).map(in_prefill);
        prefill.chain(work.decode.clone().map(in_decode)).collect()
    }

    pub(super) fn attend(&mut self, layer: usize, work: &Work, tensors: [&mut [f32]; 4]) {
        let (fault, origin) = (self.fault, self.origin.clone());
        self.fault = fault.filter(|_| self.portion.has(layer));
        if let Some((cache, kept)) = &origin {
            self.store(layer, 0, cache[layer].slice(0..*kept, self.width()));
        }
        self.attend_in_turn(layer, work, tensors);
        if let Some((_, kept)) = origin {
            self.cache[layer] = self.cache[layer].slice(kept..usize::MAX, self.width());
        }
        self.fault = fault;
    }

    /// The long cache that it resumes from and how many of its cells, if it reads `layer` as any lane would.
    pub(super) fn shared_cache(
        &self,
        layer: usize,
        work: &Work,
    ) -> Option<(Arc<[KvCache]>, usize)> {
        let is_sound = !self.portion.has(layer)
            || self.fault.is_none() && self.overwrites.is_empty() && self.stale.is_empty();
        let sees_all = self.config.window(layer).is_none() && self.config.sink(layer, 0).is_none();
        let (cache, kept) = self.origin.clone().filter(|_| is_sound && sees_all)?;
        let is_long = (LONG_CACHE..=cache[layer].count(self.width())).contains(&kept);
        (is_long && kept == work.decode.start && self.recipe == Recipe::EXACT)
            .then_some((cache, kept))
    }

    /// For a lane with a [`Self::shared_cache`]. It is left with the cells that it added.
    pub(super) fn add_cells(&mut self, layer: usize, work: &Work, [q, k, v]: [&mut [f32]; 3]) {
        let fault = self.fault.take();
        self.cache[layer] = self.rotated(layer, work, [q, k, v]);
        self.fault = fault;
    }

    fn stale(&self, layer: usize) -> KvCache {
        self.stale.get(layer).filter(|_| self.portion.has(layer)).cloned().unwrap_or_default()
    }

    /// Rotates `q` in place, and gives the new cells.
    fn rotated(&self, layer: usize, work: &Work, [q, k, v]: [&mut [f32]; 3]) -> KvCache {
        let (width, wide) = (self.width(), self.config.heads * self.config.head_dim);
        let prefill = self.prefill_columns(work);
        let tokens =
            q.chunks_exact_mut(wide).zip(k.chunks_exact_mut(width)).zip(v.chunks_exact_mut(width));
        for (column, (((q, k), v), position)) in tokens.zip(self.positions(work)).enumerate() {
            let decoded = column.checked_sub(prefill).map(|index| work.decode.start + index);
            self.rotate(layer, position, decoded, [q, k, v]);
        }
        KvCache { keys: k.to_vec(), values: v.to_vec() }
    }

    fn attend_in_turn(&mut self, layer: usize, work: &Work, [q, k, v, out]: [&mut [f32]; 4]) {
        let (width, wide) = (self.width(), self.config.heads * self.config.head_dim);
        let (prefill, fresh) = (self.prefill_columns(work), self.rotated(layer, work, [q, k, v]));
        let (prefill_out, decode_out) = out.split_at_mut(prefill * wide);
        if work.prefill {
            self.prefill(layer, q, fresh.slice(0..prefill, width), prefill_out);
        }
        let stale = self.stale(layer);
        for (index, out) in decode_out.chunks_exact_mut(wide).enumerate() {
            let (column, position) = (prefill + index, work.decode.start + index);
            let overwrites = self
                .overwrites
                .iter()
                .filter(|it| it.before == position && self.portion.has(layer));
            overwrites.for_each(|overwrite| overwrite.land(layer, width, &mut self.cache[layer]));
            self.store(layer, position, fresh.slice(column..column + 1, width));
            self.cache[layer].write(0, width, &stale);
            let q = &q[column * wide..][..wide];
            let change = self.change_in_decode(position);
            let top = self.read(layer, &self.cache[layer], position, q, out, change);
            self.note_score(position + 1 - self.prompt_len, top);
        }
        self.recipe.dtype.round_all(out);
    }

    fn rotate(&self, layer: usize, position: f32, decoded: Option<usize>, qkv: [&mut [f32]; 3]) {
        let change = decoded.map_or(self.change(true), |at| self.change_in_decode(at)).filter(
            |change| !matches!(change, Change::RopeSwitch { at, .. } if self.prompt_len > *at),
        );
        let length = decoded.map_or(self.prompt_len, |position| position + 1);
        let rotation = self.config.rope(layer).map(|r| Rotation::new(r, position, length, change));
        for (site, heads) in [Site::Queries, Site::Keys, Site::Values].into_iter().zip(qkv) {
            if let Some(rotation) = rotation.as_ref().filter(|_| site != Site::Values) {
                rotation.apply(heads, self.config.head_dim);
            }
            if let Some(Change::Edited(edit, size)) = change
                && edit.sites.contains(&site)
            {
                (edit.apply)(size, heads);
            }
            self.recipe.dtype.round_all(heads);
        }
    }

    fn prefill(&mut self, layer: usize, q: &[f32], columns: KvCache, out: &mut [f32]) {
        let (width, wide) = (self.width(), self.config.heads * self.config.head_dim);
        let (left, end) = (self.padding.left, self.padding.left + self.prompt_len);
        let mut prompt = columns.slice(left..end, width);
        let mut pads = columns.slice(0..left, width);
        pads.write(left, width, &columns.slice(end..usize::MAX, width));
        let last_pad = pads.slice(pads.count(width).saturating_sub(1)..usize::MAX, width);
        if self.masked[layer].keys.is_empty() {
            self.masked[layer] = pads;
        }
        self.store(layer, 0, prompt.clone());

        // Prefill reads the fresh keys and values, so damage to the cache waits for step 1.
        let change = self.change(true);
        prompt.damage(width, change);
        prompt.write(0, width, &self.stale(layer));
        let column = |(column, out): (usize, &mut [f32])| {
            let q = &q[column * wide..][..wide];
            match column.checked_sub(left) {
                Some(at) if at < self.prompt_len => {
                    return self.read(layer, &prompt, at, q, out, change);
                }
                _ if change == Some(Change::MaskedNan) => out.fill(f32::NAN),
                Some(_) => _ = self.read(layer, &prompt, self.prompt_len - 1, q, out, None),
                None if self.pads_are_counted() => {
                    self.read(layer, &columns, column, q, out, None);
                }
                None => self.read_as_left_pad(&columns, column, out),
            }
            0.0
        };
        let top = out.par_chunks_exact_mut(wide).enumerate().map(column).reduce(|| 0.0, f32::max);
        self.note_score(0, top);
        if self.change(false) == Some(Change::PadWrite) {
            self.cache[layer].write(self.prompt_len - 1, width, &last_pad);
        }
    }

    fn store(&mut self, layer: usize, position: usize, mut cells: KvCache) {
        let width = self.width();
        match self.recipe.cache {
            Some(format) if format.spans_tokens() => {
                let earlier = &self.cache[layer];
                for (new, old) in
                    [(&mut cells.keys, &earlier.keys), (&mut cells.values, &earlier.values)]
                {
                    format.round_within(Extent::default().with(old).with(new), new);
                }
            }
            format => cells.damage(width, format.map(Change::CacheIn)),
        }
        cells.damage(width, self.change_in_decode(position));
        if let Some(Change::Spill { from }) = self.change(false) {
            let kept = from.saturating_sub(position).min(cells.count(width));
            let lost = cells.slice(kept..usize::MAX, width);
            if !lost.keys.is_empty() {
                self.spilled[layer].write(position + kept - from, width, &lost);
                cells.keys[kept * width..].fill(0.0);
                cells.values[kept * width..].fill(0.0);
            }
        }
        if let Some(Change::ChunkUnwritten { size }) = self.change(false).filter(|_| position == 0)
        {
            let (from, end) =
                (self.prompt_len / size * size, self.prompt_len.min(cells.count(width)));
            for lost in [&mut cells.keys, &mut cells.values].into_iter().filter(|_| from > 0) {
                lost[from.min(end) * width..end * width].fill(0.0);
            }
        }
        self.cache[layer].write(position, width, &cells);
    }

    /// Attends from `position` and gives the largest score.
    fn read(
        &self,
        layer: usize,
        cells: &KvCache,
        position: usize,
        q: &[f32],
        out: &mut [f32],
        change: Option<Change>,
    ) -> f32 {
        let Config { heads, kv_heads, head_dim, .. } = *self.config;
        let (width, scale) = (self.width(), self.config.scale(layer));
        let window = match (change, self.config.window(layer)) {
            (Some(Change::WindowOf(keys)), _) => Some(keys),
            (Some(Change::WindowWider(more)), Some(keys)) => {
                Some(keys.saturating_add_signed(more as isize).max(1))
            }
            (_, window) => window,
        };
        let first = (position + 1).saturating_sub(window.unwrap_or(usize::MAX));
        let first = match change {
            Some(Change::ChunkAlone { size }) if position < self.prompt_len => {
                first.max(position / size * size)
            }
            Some(Change::WindowInBlocks { block, is_wider: true }) => first / block * block,
            Some(Change::WindowInBlocks { block, .. }) => {
                first.next_multiple_of(block).min(position)
            }
            _ => first,
        };
        let seen = match change {
            Some(Change::ChunkMaskUnshifted { size }) if position < self.prompt_len => {
                first.min(position % size)..=position % size
            }
            _ => first..=position,
        };
        let masked = &self.masked[layer];
        let (leaked, leak_weight) = match change {
            Some(Change::MaskLeak { weight, .. }) => (masked.count(width), weight),
            _ => (0, 1.0),
        };
        let shared = |head| match change {
            Some(Change::HeadModulo) => head % kv_heads,
            _ => head / (heads / kv_heads),
        };
        let (leaked_values, seen_values) =
            (0..leaked * width, seen.start() * width..(seen.end() + 1) * width);
        let keys = [&masked.keys[leaked_values.clone()], &cells.keys[seen_values.clone()]];
        let values = [&masked.values[leaked_values], &cells.values[seen_values]];
        let offsets: Vec<usize> = (0..heads).map(|head| shared(head) * head_dim).collect();
        let layout = Heads { offsets: &offsets, head_dim, width };
        let (mut scores, mut top) = (layout.scores(q, keys, scale), 0f32);
        for (head, scores) in scores.iter_mut().enumerate() {
            scores[..leaked].iter_mut().for_each(|score| *score += leak_weight.ln());
            top = top.max(largest(scores));
            // A sink has no value, so it only takes its share of the softmax.
            scores.extend(self.config.sink(layer, head));
            softmax::weigh(scores, change);
        }
        match change {
            Some(Change::CoarseSums { bits }) => {
                layout.mix(&scores, values, out, |sum| keep_bits(sum, bits));
            }
            _ => layout.mix(&scores, values, out, |sum| sum),
        }
        if change == Some(Change::MaskedNan) {
            layout
                .mix(&vec![vec![0.0; masked.count(width)]; heads], [&masked.values], out, |it| it);
        }
        top
    }

    fn pads_are_counted(&self) -> bool {
        matches!(self.change(false), Some(Change::MaskLeak { pads: PadQueries::Counted, .. }))
    }

    fn read_as_left_pad(&self, columns: &KvCache, column: usize, out: &mut [f32]) {
        let Config { heads, kv_heads, head_dim, .. } = *self.config;
        let seen = match self.change(false) {
            Some(Change::MaskLeak { pads: PadQueries::Everything, .. }) => {
                0..columns.count(self.width())
            }
            Some(Change::MaskLeak { pads: PadQueries::Nothing, .. }) => 0..0,
            _ => column..column + 1,
        };
        for (head, out) in out.chunks_exact_mut(head_dim).enumerate() {
            for cell in seen.clone() {
                let start = cell * self.width() + head / (heads / kv_heads) * head_dim;
                axpy(1.0 / seen.len() as f32, &columns.values[start..][..head_dim], out);
            }
        }
    }

    /// Leaves NaN in every hidden cell.
    pub fn poison_masked(&mut self) {
        self.masked.iter_mut().for_each(|cells| cells.values.fill(f32::NAN));
    }
}
