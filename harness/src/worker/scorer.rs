//! A worker that serves as a reference: it gives the logits of whole rows.

use super::Launch;
use super::idle::{self, Lease};
use super::wire::{self, Listing, Message, Query, QueryRow, Request};
use crate::data::{
    Admission, Description, Failure, FailureKind, Feed, Outcome, Output, Sampling, Scores, Serving,
    Setup, Shape, argmax,
};
use crate::support::Silent;

/// Each holds the steps of one row after another, and is empty unless it was asked for and the worker has it.
#[derive(Default)]
pub struct RowScores {
    pub logits: Vec<f32>,
    pub router_choices: Vec<f32>,
    pub hidden_states: Vec<f32>,
    pub outline: Option<Listing>,
    tokens: Vec<u32>,
}

pub struct Scorer {
    /// What the worker said of itself when it started.
    pub description: Description,
    setup: Setup,
    process: Lease,
    /// Dropped after `process`, which is idle by then.
    launch: Unloading,
    /// It answers `score`, which takes whole rows in one pass, in any dtype. Others decode step
    /// by step, in the dtype that they were started with.
    pub scores_rows: bool,
    /// What its session is open for.
    shape: Option<Shape>,
}

struct Unloading(Launch);

impl Drop for Unloading {
    fn drop(&mut self) {
        idle::unload(&self.0);
    }
}

impl Scorer {
    /// Loads no model yet.
    pub fn start(launch: Launch, setup: &Setup) -> Outcome<Self> {
        let mut setup = setup.clone();
        setup.model_dir = std::path::absolute(&setup.model_dir).unwrap_or(setup.model_dir);
        let process = Lease::start(&launch, &setup, &setup.recipe.dtype.to_string())?;
        let said = process.described.clone();
        let description =
            Description { versions: said.versions, facts: said.facts, ..Description::default() };
        let scores_rows = said.details.get("scores_rows").is_some_and(|it| it == true);
        Ok(Self {
            description,
            launch: Unloading(launch),
            setup,
            process,
            scores_rows,
            shape: None,
        })
    }

    pub fn is_loaded(&self) -> bool {
        self.shape.is_some()
    }

    pub fn score(&mut self, query: Query) -> Outcome<RowScores> {
        self.open_for(query)?;
        if !self.scores_rows {
            let mut scores = RowScores::default();
            query.rows.iter().try_for_each(|&row| self.decode(row, query.generate, &mut scores))?;
            return Ok(scores);
        }
        let frame = self.process.call(&Request::Score(query), &Silent)?;
        let Message::Scored { arrays, tokens, outline } = frame.message else {
            return Err(self.process.violation("did not answer `score` with `scored`"));
        };
        let mut payload = &frame.payload[..];
        let [logits, router_choices, hidden_states] =
            arrays.map(|array| wire::take(&array, &mut payload).unwrap_or_default());
        Ok(RowScores { logits, router_choices, hidden_states, outline, tokens })
    }

    /// The greedy continuation of `prefix`.
    pub fn generate(&mut self, prefix: &[u32], length: usize) -> Outcome<Vec<u32>> {
        let row = QueryRow { tokens: prefix, prompt_length: prefix.len() };
        Ok(self.score(Query { generate: length, ..Query::new(&[row]) })?.tokens)
    }

    /// A session that is too small for the rows is replaced by one with room to spare.
    fn open_for(&mut self, query: Query) -> Outcome<()> {
        let longest = query.rows.iter().map(|row| row.tokens.len()).max().unwrap_or(0);
        let length = longest + query.generate.max(1);
        let serves = |shape: &Shape| {
            self.scores_rows
                || length <= shape.longest_row && query.hidden_states <= shape.hidden_states
        };
        if self.shape.as_ref().is_some_and(serves) {
            return Ok(());
        }
        if self.shape.take().is_some() {
            self.process.close();
            self.process =
                Lease::start(&self.launch.0, &self.setup, &self.setup.recipe.dtype.to_string())?;
        }
        let longest = (2 * length).max(1024).min(self.setup.context).max(length);
        let shape = Shape {
            batch: 1,
            longest_prompt: longest,
            longest_row: longest,
            hidden_states: query.hidden_states,
            forced: true,
            serving: Serving::PLAIN,
        };
        match self.process.call(&Request::Open(&shape), &Silent)?.message {
            Message::Opened { capabilities } if capabilities.forcing => self.shape = Some(shape),
            Message::Opened { .. } => return Err(unfit("it cannot be fed given tokens")),
            _ => return Err(self.process.violation("did not answer `open` with `opened`")),
        }
        Ok(())
    }

    /// Adds one row to `scores`.
    fn decode(&mut self, row: QueryRow, generate: usize, scores: &mut RowScores) -> Outcome<()> {
        let (prompt, given) = row.tokens.split_at(row.prompt_length);
        let (steps, forced) = (generate.max(given.len() + 1), generate == 0);
        let row = Admission {
            slot: 0,
            prompt: prompt.to_vec(),
            steps,
            sampling: Sampling::GREEDY,
            forced,
            forced_tokens: if forced { [given, &[0]].concat() } else { Vec::new() },
            serving: Serving::PLAIN,
            tensor_steps: 0,
        };
        let (rows, vocabulary, first) = ([row], self.setup.vocabulary, scores.tokens.len());
        for step in 0..steps {
            let token = step
                .checked_sub(1)
                .map(|last| *given.get(last).unwrap_or(&scores.tokens[first + last]));
            let feeds = token.map(|token| [Feed { slot: 0, token }]);
            let request = feeds
                .as_ref()
                .map_or(Request::Admit { rows: &rows }, |feeds| Request::Step { feeds });
            let Output { scores: Scores::Full(logits), hidden_states, .. } =
                self.process.outputs(&request, 1, vocabulary)?.remove(0)
            else {
                return Err(unfit("it does not give all the logits of every step"));
            };
            scores.tokens.push(argmax(&logits[..vocabulary]));
            scores.logits.extend(&logits[..vocabulary]);
            scores.hidden_states.extend(hidden_states.into_iter().flatten());
        }
        self.process.call(&Request::Release { slots: &[0] }, &Silent).map(drop)
    }
}

fn unfit(why: &str) -> Failure {
    let remedy = "use a worker that has the capability `forcing`, and gives whole logits";
    Failure::with_remedy(FailureKind::Protocol, why, remedy)
}
