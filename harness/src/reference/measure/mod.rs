//! Reduces traces to statistics, by scoring the tokens that the device really saw.

mod block;
mod compare;
mod cost;
mod expected;
mod logprob;
pub mod paired;
mod picks;
mod retokenize;
mod shown;
mod states;
pub mod text;
mod traces;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use crate::data::{Outline, Recipe, Row, Trace};
use crate::model::Model;
use crate::reference::decoder::Sequence;
use crate::reference::golden::{Golden, Owner, Store, Unusable};
use crate::reference::source::{Candle, Choice, Kind, Source, Workers};
use crate::support::{Result, Silent};

/// How many bytes of states are held at once, without a memory limit.
const STATE_BYTES: u64 = 1 << 30;

/// The reference and the twin of one model.
pub struct Reference<'m> {
    pub model: &'m Model,
    pub recipe: Recipe,
    pub kind: Kind,
    pub goldens: Option<Store>,
    /// Why our decoder cannot run the model, if that is why a worker was chosen.
    reason: Option<String>,
    has_adapter: bool,
    /// Forced rows get goldens, which hold their tokens. Otherwise they are cached as free rows are.
    keeps_tokens: bool,
    chosen: Chosen<'m>,
    outline: OnceLock<Outline>,
    memory: Option<u64>,
}

enum Chosen<'m> {
    Candle(Box<Candle<'m>>),
    Workers(Box<Workers<'m>>),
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
    /// A worker loads no model until it is needed.
    pub fn new(
        model: &'m Model,
        recipe: Recipe,
        choice: &Choice,
        memory: Option<u64>,
    ) -> Result<Self> {
        let (kind, reason) = choice.resolve(model)?;
        let chosen = match kind {
            Kind::Candle => Chosen::Candle(Candle::new(model, recipe, memory)?.into()),
            _ => Chosen::Workers(Workers::new(model, recipe, choice, memory)?.with_head()?.into()),
        };
        let has_adapter = choice.adapter.is_some();
        Ok(Self {
            model,
            recipe,
            kind,
            goldens: None,
            reason,
            has_adapter,
            keeps_tokens: true,
            chosen,
            outline: OnceLock::new(),
            memory,
        })
    }

    /// Refuses a reference that cannot run, before a device's time or a download is spent.
    pub fn precheck(
        model: &Model,
        recipe: Recipe,
        choice: &Choice,
        memory: Option<u64>,
    ) -> Result<()> {
        match choice.resolve(model)?.0 {
            Kind::Candle if model.revision.is_some() && !model.has_weights() => {
                model.architecture().map(drop)
            }
            Kind::Candle => model.network().map(drop),
            _ => Workers::new(model, recipe, choice, memory)?.describe().map(drop),
        }
    }

    /// With no `dir`, in the user's cache. A worker's goldens hold whole logits, so they are too
    /// large to be kept unasked.
    pub fn with_goldens(self, dir: Option<&Path>) -> Result<Self> {
        let is_wanted = dir.is_some() || self.candle().is_some();
        let open = || Store::open(dir, self.golden_owner()?, self.recipe);
        Ok(Self { goldens: is_wanted.then(open).transpose()?, ..self })
    }

    /// For rows that may be private. A folder that the user named still gets their goldens.
    pub fn without_tokens_in_cache(self) -> Self {
        let keeps_tokens = self.goldens.as_ref().is_some_and(|it| it.unusable == Unusable::Keep);
        Self { keeps_tokens, ..self }
    }

    /// What a reader should know of how the reference was chosen.
    pub fn notes(&self) -> Vec<String> {
        let dir = &self.model.dir;
        let unused = (!self.has_adapter && dir.join("adapter_config.json").exists()).then(|| {
            let dir = dir.display();
            format!("The adapter beside the weights is not used; if the device applies it, add --adapter {dir}")
        });
        let chosen =
            self.reason.iter().map(|why| format!("The reference is transformers, since {why}"));
        chosen.chain(unused).collect()
    }

    pub fn golden_owner(&self) -> Result<Owner> {
        let worker = self.candle().is_none().then(|| self.source().describe()).transpose()?;
        Owner::new(self.model, worker.as_ref())
    }

    pub fn source(&self) -> &dyn Source {
        match &self.chosen {
            Chosen::Candle(candle) => candle.as_ref(),
            Chosen::Workers(workers) => workers.as_ref(),
        }
    }

    pub fn candle(&self) -> Option<&Candle<'m>> {
        match &self.chosen {
            Chosen::Candle(candle) => Some(candle),
            Chosen::Workers(_) => None,
        }
    }

    /// A worker that can score under an edit.
    pub fn editor(&self) -> Option<&Workers<'m>> {
        match &self.chosen {
            Chosen::Workers(workers) if self.kind == Kind::Transformers => Some(workers),
            _ => None,
        }
    }

    /// The model's modules and config keys, as this reference runs it.
    pub fn outline(&self) -> Result<&Outline> {
        if let Some(outline) = self.outline.get() {
            return Ok(outline);
        }
        let outline = self.editor().map_or_else(|| self.model.outline(), Workers::outline)?;
        Ok(self.outline.get_or_init(|| outline))
    }

    /// The right logits of each row's steps.
    pub fn logits(&self, rows: &[Sequence]) -> Result<Vec<Vec<Vec<f32>>>> {
        let vocabulary = self.model.config.vocabulary;
        let of_row = |golden: &Golden| {
            let states = golden.exact.hidden.view();
            let mut logits = vec![0.0; states.nrows() * vocabulary];
            self.source().write_logits(states, false, &mut logits)?;
            Ok(logits.chunks(vocabulary).map(<[f32]>::to_vec).collect())
        };
        self.source().states(rows, &Silent)?.iter().map(of_row).collect()
    }

    /// The tokens of a row that the model can score. If the device ended the row without an
    /// end-of-text token, the last token is included, so that the ending can be judged.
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
        let budget = self.memory.map_or(STATE_BYTES, |limit| limit / 8);
        let most_steps = budget as usize / (2 * 4 * self.source().width());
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
