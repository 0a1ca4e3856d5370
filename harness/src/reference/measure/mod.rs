//! Reduces traces to statistics, by scoring the tokens that the device really saw.

mod block;
mod compare;
mod expected;
mod picks;
mod retokenize;
mod states;
pub mod text;
mod traces;

use std::collections::BTreeMap;

use crate::data::{Recipe, Row, Trace};
use crate::model::Model;
use crate::reference::decoder::{Decoder, HeadSpace, memory};
use crate::reference::golden::Store;
use crate::support::Result;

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
