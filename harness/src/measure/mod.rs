//! Reduces traces to statistics, by scoring the tokens that the device really saw.

mod block;
mod compare;
mod expected;
mod picks;
mod retokenize;
mod states;
pub mod store;
mod text;
mod vectors;

use std::collections::{BTreeMap, HashMap};

use ndarray::Array2;

use crate::decoder::{Decoder, HeadSpace, memory};
use crate::error::Result;
use crate::golden::Store;
use crate::model::Model;
use crate::precision::Recipe;
use crate::progress::Progress;
use crate::stats::{Measured, Step};
use crate::trace::{Row, Trace};

/// Final hidden states that are held at once when no memory limit says otherwise.
const HIDDEN_BYTES: u64 = 1 << 30;

/// The reference and the twin of one model.
pub struct Reference<'m> {
    pub model: &'m Model,
    pub exact: Decoder<'m>,
    /// None for a dense model in plain f32.
    pub twin: Option<Decoder<'m>>,
    pub recipe: Recipe,
    pub head: HeadSpace,
    pub goldens: Option<Store>,
    memory: Option<u64>,
}

/// Tokens that one or more rows saw, and those rows as (trace, row) indices.
struct Context {
    tokens: Vec<u32>,
    prompt_len: usize,
    forced: bool,
    rows: Vec<(usize, usize)>,
}

/// One prefix, which is scored once however many rows reach it.
struct Position {
    context: usize,
    step: usize,
    rows: Vec<(usize, usize)>,
}

impl<'m> Reference<'m> {
    pub fn new(model: &'m Model, recipe: Recipe, memory: Option<u64>) -> Result<Self> {
        memory::Load::default().check(&model.config, memory)?;
        let decoder = |recipe| Decoder::new(model, recipe).with_memory(memory);
        let twin =
            (recipe != Recipe::EXACT || model.config.experts.is_some()).then(|| decoder(recipe));
        let mut reference = Self {
            model,
            exact: decoder(Recipe::EXACT),
            twin,
            recipe,
            head: HeadSpace::new(model)?,
            goldens: None,
            memory,
        };
        reference.ignore_rounding_of_head()?;
        Ok(reference)
    }

    pub fn with_goldens(self, store: Store) -> Self {
        Self { goldens: Some(store), ..self }
    }

    /// The units that [`Self::measure`] advances by.
    pub fn work(&self, traces: &[Trace]) -> u64 {
        let contexts = self.contexts(traces);
        let steps: usize = contexts.iter().map(|c| c.tokens.len() + 1 - c.prompt_len).sum();
        contexts.iter().map(|context| self.scoring_work(context)).sum::<u64>() + steps as u64
    }

    /// Measures traces together, so that they share the prefixes that they have in common.
    pub fn measure(&self, traces: &[Trace], progress: &dyn Progress) -> Result<Vec<Vec<Measured>>> {
        let blank = |row: &Row| Measured {
            row: row.clone(),
            steps: vec![Step::default(); self.scorable(row).len() + 1 - row.prompt_tokens.len()],
            text_damage: self.model.tokenizer.as_ref().and_then(|t| text::damage(row, t)),
            residuals: Array2::default((0, 0)),
        };
        let mut measured: Vec<Vec<Measured>> =
            traces.iter().map(|trace| trace.rows.iter().map(blank).collect()).collect();
        let contexts = self.contexts(traces);
        let load = memory::Load {
            longest_row: contexts.iter().map(|context| context.tokens.len()).max().unwrap_or(0),
            steps: measured.iter().flatten().map(|row| row.steps.len()).sum(),
            simulated: 0,
        };
        load.check(&self.model.config, self.memory)?;
        for group in self.groups(&contexts) {
            let states = self.states(group, progress)?;
            let positions = positions(group);
            let steps: usize = group.iter().map(|c| c.tokens.len() + 1 - c.prompt_len).sum();
            progress.advance((steps - positions.len()) as u64);
            let mut buffers = block::Buffers::new(self.block_size(), self.model.config.vocabulary);
            for block in positions.chunks(self.block_size()) {
                crate::interrupt::check()?;
                self.measure_block(block, &states, traces, &mut measured, &mut buffers)?;
                progress.advance(block.len() as u64);
            }
        }
        Ok(measured)
    }

    /// The row's tokens as far as the model can follow them. Where the device ended the row
    /// without an end-of-text token, that includes the last one, to judge the ending by.
    fn scorable(&self, row: &Row) -> Vec<u32> {
        let config = &self.model.config;
        let ended_unmarked = row.ended_early
            && row.forced.is_none()
            && !config.eos.is_empty()
            && !row.tokens.last().is_some_and(|last| config.eos.contains(last));
        let fed = if ended_unmarked { &row.tokens } else { row.fed() };
        let known = fed.iter().take_while(|&&id| (id as usize) < config.vocabulary);
        let room = config.context.saturating_sub(row.prompt_tokens.len());
        row.prompt_tokens.iter().chain(known.take(room)).copied().collect()
    }

    /// Sorted, so that contexts with a common prefix fall in one group.
    fn contexts(&self, traces: &[Trace]) -> Vec<Context> {
        let mut rows_by_context: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (t, trace) in traces.iter().enumerate() {
            for (r, row) in trace.rows.iter().enumerate() {
                let key = (self.scorable(row), row.prompt_tokens.len());
                rows_by_context.entry(key).or_default().push((t, r));
            }
        }
        let context = |((tokens, prompt_len), rows): (_, Vec<(usize, usize)>)| {
            let forced = rows.iter().any(|&(t, r)| traces[t].rows[r].forced.is_some());
            Context { tokens, prompt_len, forced, rows }
        };
        rows_by_context.into_iter().map(context).collect()
    }

    fn groups<'c>(&self, contexts: &'c [Context]) -> impl Iterator<Item = &'c [Context]> {
        let budget = self.memory.map_or(HIDDEN_BYTES, |limit| limit / 8);
        let most_steps = budget as usize / (2 * 4 * self.model.config.hidden);
        let mut rest = contexts;
        std::iter::from_fn(move || {
            let mut steps = 0;
            let fits = |context: &&Context| {
                steps += context.tokens.len() + 1 - context.prompt_len;
                steps <= most_steps
            };
            rest.split_off(..rest.iter().take_while(fits).count().max(1))
        })
    }

    /// Positions whose logits are held at once.
    fn block_size(&self) -> usize {
        let bytes_each = 5 * 4 * self.model.config.vocabulary as u64;
        self.memory.map_or(128, |limit| (limit / 8 / bytes_each).clamp(1, 128) as usize)
    }
}

fn positions(contexts: &[Context]) -> Vec<Position> {
    let mut positions: Vec<Position> = Vec::new();
    let mut by_prompt: HashMap<&[u32], usize> = HashMap::new();
    let mut by_parent: HashMap<(usize, u32), usize> = HashMap::new();
    for (context, Context { tokens, prompt_len, rows, .. }) in contexts.iter().enumerate() {
        let mut parent = 0;
        for step in 0..=tokens.len() - prompt_len {
            let index = match step {
                0 => *by_prompt.entry(&tokens[..*prompt_len]).or_insert(positions.len()),
                _ => *by_parent
                    .entry((parent, tokens[prompt_len + step - 1]))
                    .or_insert(positions.len()),
            };
            if index == positions.len() {
                positions.push(Position { context, step, rows: Vec::new() });
            }
            positions[index].rows.extend(rows);
            parent = index;
        }
    }
    positions
}
