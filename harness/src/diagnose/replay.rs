//! Replays explanations on the reference, within a budget, and gives the change that each makes
//! to a row's logits.

use std::collections::{BTreeSet, HashMap};

use ndarray::{Array2, s};

use super::explanation::{Explanation, Replay, States, cost};
use super::fit::{Effect, Probe, sparse_effect};
use super::in_candle::InCandle;
use crate::data::{Edit, Measured, Step, sampling};
use crate::reference::decoder::Sequence;
use crate::reference::measure::Reference;
use crate::reference::source::Workers;
use crate::support::{Progress, Result};

/// What a pass of a worker costs whatever its length, in tokens.
const WORKER_PASS: u64 = 48;
/// In tokens. A model whose depth times width is below `SMALL_MODEL` gets ten times as many.
const DEFAULT_BUDGET: u64 = 100_000;
const SMALL_MODEL: usize = 2048;

pub struct Replayer<'a> {
    pub reference: &'a Reference<'a>,
    pub rows: &'a [Measured],
    pub progress: &'a dyn Progress,
    /// What the search for causes may still replay, in tokens.
    pub budget: u64,
    /// The one cause to try, if not all of them and a location too.
    pub only: Option<&'a str>,
    /// The cause of a fault in every row, once one is known.
    pub beneath: Option<&'static str>,
    runner: Runner<'a>,
}

enum Runner<'a> {
    Candle(Box<InCandle<'a>>),
    /// It can replay only edits. With the unedited logits, by row and the position at which an edit
    /// starts, since going on from the library's cache may change them too.
    Worker(&'a Workers<'a>, HashMap<(usize, usize), Array2<f32>>),
}

impl<'a> Replayer<'a> {
    /// None for a reference that can replay nothing, or whose head's space is not known.
    pub fn new(
        reference: &'a Reference<'a>,
        rows: &'a [Measured],
        budget: Option<u64>,
        progress: &'a dyn Progress,
    ) -> Option<Self> {
        let runner = match reference.candle() {
            Some(candle) => Runner::Candle(InCandle::new(reference.model, candle, rows).into()),
            None => Runner::Worker(reference.editor()?, HashMap::new()),
        };
        let config = &reference.model.config;
        let is_small = config.layers * config.hidden < SMALL_MODEL;
        let budget = budget.unwrap_or(DEFAULT_BUDGET * if is_small { 10 } else { 1 });
        Some(Self { reference, rows, progress, budget, only: None, beneath: None, runner })
    }

    /// The largest attention score at each of a row's first steps. Only our own decoder shows them.
    pub fn largest_scores(&self, row: usize, steps: usize) -> Result<Vec<f32>> {
        self.in_candle().map_or(Ok(Vec::new()), |it| it.largest_scores(row, steps))
    }

    fn in_candle(&self) -> Option<&InCandle<'a>> {
        if let Runner::Candle(runner) = &self.runner { Some(runner) } else { None }
    }

    /// Whether there is memory to replay a row up to this step.
    pub fn fits(&self, row: usize, steps: usize) -> bool {
        self.in_candle().is_none_or(|it| it.fits(row, steps))
    }

    /// The cost of a prefill that a hypothesis changes, with the steps after it.
    pub fn cost_afresh(&self, row: usize, steps: usize) -> u64 {
        cost(0..self.rows[row].position(steps))
    }

    pub fn wants(&self, cause: &str) -> bool {
        self.only.is_none_or(|only| only == cause)
    }

    /// Takes `cost` from the budget, if that has it.
    pub fn spend(&mut self, cost: u64) -> bool {
        self.budget.checked_sub(cost).map(|left| self.budget = left).is_some()
    }

    /// None where there is no memory for it. `paid` has the unchanged runs that others pay for.
    fn price(&self, replay: &Replay, paid: &mut BTreeSet<(usize, bool)>) -> Option<u64> {
        match &self.runner {
            Runner::Candle(runner) => runner.price(replay, paid),
            Runner::Worker(..) if replay.explanation == Explanation::NoHead => Some(1),
            Runner::Worker(..) => Some(WORKER_PASS + self.cost_afresh(replay.row, replay.steps)),
        }
    }

    /// Pays for as many of `replays` as it can, in order, and says which. A third of the budget
    /// is kept for confirming what these find.
    pub fn afford(&mut self, replays: &[Replay]) -> Vec<bool> {
        let (kept, mut paid) = (self.budget / 3, BTreeSet::new());
        let pay = |replay: &Replay| {
            let mut with = paid.clone();
            let is_paid = self
                .price(replay, &mut with)
                .is_some_and(|cost| cost + kept <= self.budget && self.spend(cost));
            if is_paid {
                paid = with;
            }
            is_paid
        };
        replays.iter().map(pay).collect()
    }

    /// Of all of `replays` or, if the budget does not allow that, of none.
    pub fn paid_effects(&mut self, replays: &[Replay]) -> Result<Vec<Option<Effect>>> {
        let mut paid = BTreeSet::new();
        let cost: Option<u64> = replays.iter().map(|replay| self.price(replay, &mut paid)).sum();
        if cost.is_some_and(|cost| self.spend(cost)) {
            self.effects(replays)
        } else {
            Ok(Vec::new())
        }
    }

    /// For each explanation, its effect on each probe. None if the budget does not allow them all.
    pub fn effects_on(
        &mut self,
        probes: &[Probe],
        explanations: &[impl Fn(&Probe) -> Explanation],
    ) -> Result<Option<Vec<Vec<Effect>>>> {
        let each = explanations
            .iter()
            .flat_map(|explain| probes.iter().map(move |probe| (probe, explain(probe))));
        let replays = Vec::from_iter(
            each.map(|(probe, explanation)| Replay::new(probe.row, probe.steps, explanation)),
        );
        let effects = self.paid_effects(&replays)?;
        let is_paid = effects.len() == replays.len();
        let mut effects = effects
            .into_iter()
            .zip(&replays)
            .map(|(effect, replay)| effect.unwrap_or_else(|| vec![Vec::new(); replay.steps]));
        Ok(is_paid.then(|| {
            explanations.iter().map(|_| effects.by_ref().take(probes.len()).collect()).collect()
        }))
    }

    /// None for an edit under which the model cannot be built or run.
    pub fn effects(&mut self, replays: &[Replay]) -> Result<Vec<Option<Effect>>> {
        let (reference, rows) = (self.reference, self.rows);
        self.run(replays, |replay, States { replayed, right }| {
            let mut change = Array2::zeros(right.raw_dim());
            let last = s![replay.steps - replayed.nrows().., ..];
            change.slice_mut(last).assign(&(&replayed - &right.slice(last)));
            observed(reference, &rows[replay.row].steps, change)
        })
    }

    /// For each replay and step, how far the device's token is below the replay's best.
    pub fn regrets(&mut self, replays: &[Replay]) -> Result<Vec<Option<Vec<f32>>>> {
        let (reference, rows) = (self.reference, self.rows);
        self.run(replays, |replay, States { replayed, .. }| {
            let (Measured { row, steps, .. }, first) =
                (&rows[replay.row], replay.steps - replayed.nrows());
            let vocabulary = reference.model.config.vocabulary;
            let mut logits = vec![0.0; replayed.nrows() * vocabulary];
            reference.source().write_logits(replayed, false, &mut logits)?;
            let own = logits
                .chunks(vocabulary)
                .zip(&row.tokens[first..])
                .map(|(logits, &token)| sampling::regret(logits, token));
            Ok(steps[..first].iter().map(|step| step.regret).chain(own).collect())
        })
    }

    fn run<T>(
        &mut self,
        replays: &[Replay],
        observe: impl Fn(&Replay, States) -> Result<T>,
    ) -> Result<Vec<Option<T>>> {
        let (workers, unedited) = match &mut self.runner {
            Runner::Candle(runner) => return runner.run(replays, observe, self.progress),
            Runner::Worker(workers, unedited) => (workers, unedited),
        };
        let of_replay = |replay @ &Replay { row, steps, of_twin, .. }: &Replay| {
            let (context, prompt_len) = (self.rows[row].row.context(), self.rows[row].position(0));
            let sequence = Sequence { tokens: &context[..prompt_len + steps - 1], prompt_len };
            let from = replay.explanation.first_position(&self.rows[row].row);
            if unedited.get(&(row, from)).is_none_or(|it| it.nrows() < steps) {
                let Some(logits) = workers.edited(sequence, &Edit::default(), from, false)? else {
                    return Ok(None);
                };
                unedited.insert((row, from), logits);
            }
            let right = unedited[&(row, from)].slice(s![..steps, ..]);
            let replayed = match &replay.explanation {
                Explanation::Edit(edited, _) => {
                    workers.edited(sequence, &edited.edit, from, of_twin)?
                }
                Explanation::NoHead => Some(Array2::zeros(right.raw_dim())),
                Explanation::Fault(..) => None,
            };
            self.progress.advance(1);
            replayed.map(|it| observe(replay, States { replayed: it.view(), right })).transpose()
        };
        replays.iter().map(of_replay).collect()
    }
}

/// A change of a row's states, in the terms in which its errors were kept.
fn observed(reference: &Reference, steps: &[Step], mut change: Array2<f32>) -> Result<Effect> {
    let candle = reference.candle();
    let is_whole = steps[..change.nrows()].iter().any(Step::has_all_logits);
    let coordinates = match reference.source().head().filter(|_| is_whole) {
        Some(head) if candle.is_some() => head.of_hidden(change.view())?,
        Some(head) => {
            change.outer_iter_mut().for_each(|mut step| step -= step.mean().unwrap_or(0.0));
            head.of_logits(change.view())?
        }
        None => Array2::zeros((change.nrows(), 0)),
    };
    let vector = |(index, step): (usize, &Step)| {
        let of_ids = |ids: &[u32]| match candle {
            Some(candle) => candle.head.logits_at(&change.row(index).to_vec(), ids),
            None => ids.iter().map(|&id| change[[index, id as usize]]).collect(),
        };
        if step.sparse_errors.is_empty() {
            coordinates.row(index).to_vec()
        } else {
            sparse_effect(step, of_ids)
        }
    };
    Ok(steps.iter().take(change.nrows()).enumerate().map(vector).collect())
}
