//! Scores whole rows in one pass, packed so that a shared prefix is computed once.

use std::ops::Range;

use ndarray::{Array2, Array4, ArrayViewMut2, Axis, s};

use super::packed::{Path, Place, Turns};
use super::{Attention, Block, Decoder, Qkv};
use crate::data::NearTie;
use crate::support::{Error, Progress, Result, Silent};

/// Tokens beyond its first row that a pack takes. More would use memory and save no time.
const PACK_TOKENS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    pub prompt_len: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Scored {
    /// Final hidden states from the prompt's last position on, so that row `s` is step `s`.
    pub hidden: Array2<f32>,
    /// For each step. Empty for a dense model.
    pub near_ties: Vec<NearTie>,
}

/// Rows that go through the layers together.
#[derive(Default)]
struct Pack {
    tokens: Vec<u32>,
    places: Vec<Place>,
    paths: Vec<Path>,
    /// The caller's index of each path.
    rows: Vec<usize>,
    /// The tokens of each prompt that shares none.
    prefills: Vec<Range<usize>>,
}

impl Pack {
    /// Adds a row whose first `shared` tokens are those of the row before it.
    fn push(&mut self, index: usize, row: Sequence, shared: usize) {
        let first_query = self.tokens.len();
        let mut keys = self.paths.last().map_or(Vec::new(), |last| last.keys[..shared].to_vec());
        keys.extend(first_query..first_query + row.tokens.len() - shared);
        self.tokens.extend(&row.tokens[shared..]);
        let place = |position| Place { position, length: row.prompt_len.max(position + 1) };
        self.places.extend((shared..row.tokens.len()).map(place));
        self.paths.push(Path { keys, first: shared, first_query });
        self.rows.push(index);
        self.prefills.extend((shared == 0).then(|| first_query..first_query + row.prompt_len));
    }

    /// The paths from their first token on that some row reads, given each row's first position read.
    fn read_paths(&self, first_read: impl Fn(usize) -> usize) -> Vec<Path> {
        let mut is_read = vec![false; self.tokens.len()];
        for (path, &row) in self.paths.iter().zip(&self.rows) {
            path.keys[first_read(row)..].iter().for_each(|&token| is_read[token] = true);
        }
        let shortened = |path: &Path| {
            let skipped = path.keys[path.first..].iter().position(|&token| is_read[token])?;
            let (first, first_query) = (path.first + skipped, path.first_query + skipped);
            Some(Path { keys: path.keys.clone(), first, first_query })
        };
        self.paths.iter().filter_map(shortened).collect()
    }

    fn positions(&self) -> Vec<usize> {
        self.places.iter().map(|place| place.position).collect()
    }
}

struct Packed<'a, F> {
    decoder: &'a Decoder<'a>,
    pack: &'a Pack,
    /// What the last layer needs, if not all.
    read: Option<Vec<Path>>,
    turns: Turns,
    after_block: F,
}

impl<F: FnMut(usize, Block, ArrayViewMut2<f32>)> Attention for Packed<'_, F> {
    fn prefills(&self) -> Vec<Range<usize>> {
        self.pack.prefills.clone()
    }

    fn attend(&mut self, layer: usize, mut qkv: Qkv) -> Result<Array2<f32>> {
        self.decoder.position(layer, &mut qkv, &self.pack.places, &mut self.turns);
        let cached = [&qkv.k, &qkv.v].map(|array| array.as_slice().unwrap_or_default());
        let read = self.read.as_ref().filter(|_| layer + 1 == self.decoder.model.config.layers);
        self.decoder.attend(layer, &qkv.q, cached, read.unwrap_or(&self.pack.paths))
    }

    fn read(&self) -> Option<Vec<usize>> {
        let paths = self.read.as_ref()?;
        Some(paths.iter().flat_map(|path| &path.keys[path.first..]).copied().collect())
    }

    fn residual(&mut self, layer: usize, block: Block, stream: ArrayViewMut2<f32>) {
        (self.after_block)(layer, block, stream);
    }
}

impl Decoder<'_> {
    /// Advances `progress` by the rows' total number of tokens.
    pub fn score(&self, rows: &[Sequence], progress: &dyn Progress) -> Result<Vec<Scored>> {
        self.score_from(rows, |index| rows[index].prompt_len - 1, progress)
    }

    /// The residual stream after each block: [steps, layers, 2, hidden].
    /// With `given`, each block reads that stream from the block before
    /// it, so that its output differs from `given`'s only by what that one block does differently.
    pub fn layer_states(&self, row: Sequence, given: Option<&Array4<f32>>) -> Result<Array4<f32>> {
        self.admit(row)?;
        let config = &self.model.config;
        let first = row.prompt_len - 1;
        let mut states = Array4::zeros((row.tokens.len() - first, config.layers, 2, config.hidden));
        let mut pack = Pack::default();
        pack.push(0, row, 0);
        self.run_pack(&pack, None, &Silent, |layer, block, mut stream| {
            let mut slot = states.slice_mut(s![.., layer, block as usize, ..]);
            slot.assign(&stream.slice(s![first.., ..]));
            if let Some(given) = given {
                let theirs = given.slice(s![.., layer, block as usize, ..]);
                stream.slice_mut(s![first.., ..]).assign(&theirs);
            }
        })?;
        Ok(states)
    }

    /// Keeps the positions of the row at each index from `first_kept(index)` on.
    pub fn score_from(
        &self,
        rows: &[Sequence],
        first_kept: impl Fn(usize) -> usize,
        progress: &dyn Progress,
    ) -> Result<Vec<Scored>> {
        rows.iter().try_for_each(|row| self.admit(*row))?;
        let experts = self.model.config.experts.as_ref();
        let mut scored = vec![Scored::default(); rows.len()];
        for pack in self.packs(rows) {
            // Where tokens share a scale, each of them counts.
            let read = (!self.recipe.spans_tokens()).then(|| pack.read_paths(&first_kept));
            let pass = self.run_pack(&pack, read, progress, |_, _, _| {})?;
            for (path, &index) in pack.paths.iter().zip(&pack.rows) {
                let kept = &path.keys[first_kept(index)..];
                let near_tie = |&token: &usize| {
                    Some(NearTie::new(pass.router_margins[token], experts?.chosen))
                };
                scored[index] = Scored {
                    hidden: pass.hidden.select(Axis(0), kept),
                    near_ties: kept.iter().map_while(near_tie).collect(),
                };
            }
        }
        Ok(scored)
    }

    fn admit(&self, row: Sequence) -> Result<()> {
        let (length, context) = (row.tokens.len(), self.model.config.context);
        if !(1..=length).contains(&row.prompt_len) {
            return Err(Error::input("a prompt has no tokens", "remove it, or give it some text"));
        }
        if length > context {
            return Err(Error::input(
                format!("a row of {length} tokens is longer than the model's context of {context}"),
                "shorten the prompt, or take fewer steps",
            ));
        }
        Ok(())
    }

    /// Sorting puts each row next to the one with which it shares most.
    fn packs(&self, rows: &[Sequence]) -> Vec<Pack> {
        let config = &self.model.config;
        // Under long RoPE, equal tokens have different keys if only one prompt is past the switch.
        let switched =
            |row: Sequence| config.rope(0).is_some_and(|r| r.has_switched(row.prompt_len));
        // Where tokens share a scale, a row must neither share a prefix nor straddle a band with another.
        let is_apart = self.recipe.spans_tokens();
        let mut order: Vec<usize> = (0..rows.len()).collect();
        order.sort_by_key(|&index| (switched(rows[index]), rows[index].tokens));
        let (mut packs, mut pack) = (Vec::new(), Pack::default());
        for index in order {
            let row = rows[index];
            let last = pack.rows.last().map(|&last| rows[last]);
            let mut shared = last
                .filter(|&last| !is_apart && switched(last) == switched(row))
                .map_or(0, |last| {
                    last.tokens.iter().zip(row.tokens).take_while(|(a, b)| a == b).count()
                });
            if let Some(first) = pack.paths.first() {
                // A new pack would compute the shared tokens again.
                let wanted = first.keys.len() + PACK_TOKENS + 8 * shared;
                let room = self.budget.tokens(config).min(wanted);
                let room = if is_apart { room.min(super::memory::BAND) } else { room };
                let added = row.tokens.len() - shared;
                if added > 0 && pack.tokens.len() + added > room {
                    packs.push(std::mem::take(&mut pack));
                    shared = 0;
                }
            }
            pack.push(index, row, shared);
        }
        packs.extend((!pack.rows.is_empty()).then_some(pack));
        packs
    }

    fn run_pack(
        &self,
        pack: &Pack,
        read: Option<Vec<Path>>,
        progress: &dyn Progress,
        mut watch: impl FnMut(usize, Block, ArrayViewMut2<f32>),
    ) -> Result<super::layers::Pass> {
        let total: usize = pack.paths.iter().map(|path| path.keys.len()).sum();
        let done_before = |layer: usize| (total * layer / self.model.config.layers) as u64;
        let after_block = |layer: usize, block: Block, stream: ArrayViewMut2<f32>| {
            watch(layer, block, stream);
            if block == Block::Mlp {
                progress.advance(done_before(layer + 1) - done_before(layer));
            }
        };
        let mut attention =
            Packed { decoder: self, pack, read, turns: Turns::default(), after_block };
        self.run(&pack.tokens, &pack.positions(), &mut attention)
    }
}
