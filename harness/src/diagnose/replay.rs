//! Replays fault hypotheses on the reference, and gives the change that each makes to a row's logits.

use std::collections::{BTreeSet, HashMap};

use ndarray::{Array2, ArrayView2, s};

use super::fit::Effect;
use super::lanes::{Computed, LaneBuilder, Replay, compute};
use crate::data::{Measured, Step, sampling};
use crate::reference::fault::{Hypothesis, KvCache, Reuse};
use crate::reference::source::Candle;
use crate::support::{Progress, Result};

/// Lanes that go through the layers together hold about this many tokens. More saves no time.
const TOKENS_TOGETHER: usize = 2048;
/// A longer prompt that nothing changes is prefilled by the decoder's own, faster attention.
const LONG_PROMPT: usize = 256;
/// In a replay, attending to this many keys costs as much as the rest of a token.
const KEYS_A_TOKEN: usize = 512;
/// In tokens. A model whose depth times width is below `SMALL_MODEL` gets ten times as many.
const DEFAULT_BUDGET: u64 = 100_000;
const SMALL_MODEL: usize = 2048;

/// A row, whether its padding is computed too, and how many of its steps.
type Need = (usize, bool, usize);

pub struct Replayer<'a> {
    pub reference: &'a Candle<'a>,
    pub rows: &'a [Measured],
    pub progress: &'a dyn Progress,
    /// What the search for causes may still replay, in tokens.
    pub budget: u64,
    lanes: LaneBuilder<'a>,
    /// Rows as they should have run, by row and whether their padding is computed too.
    unchanged: HashMap<(usize, bool), Computed>,
}

impl<'a> Replayer<'a> {
    pub fn new(
        reference: &'a Candle<'a>,
        rows: &'a [Measured],
        budget: Option<u64>,
        progress: &'a dyn Progress,
    ) -> Self {
        let config = &reference.model.config;
        let is_small = config.layers * config.hidden < SMALL_MODEL;
        let budget = budget.unwrap_or(DEFAULT_BUDGET * if is_small { 10 } else { 1 });
        let lanes = LaneBuilder { config, rows };
        Self { reference, rows, progress, budget, lanes, unchanged: HashMap::new() }
    }

    /// Whether there is memory to replay a row up to this step.
    pub fn fits(&self, row: usize, steps: usize) -> bool {
        4 * self.rows[row].position(steps) <= self.reference.exact.cached_tokens()
    }

    /// The cost of a prefill that a hypothesis changes, with the steps after it.
    pub fn cost_afresh(&self, row: usize, steps: usize) -> u64 {
        cost(0, self.rows[row].position(steps))
    }

    /// Takes `cost` from the budget, if that has it.
    pub fn spend(&mut self, cost: u64) -> bool {
        self.budget.checked_sub(cost).map(|left| self.budget = left).is_some()
    }

    /// Pays for as many of `replays` as it can, in order, and says which. A third of the budget
    /// is kept for confirming what these find.
    pub fn afford(&mut self, replays: &[Replay]) -> Vec<bool> {
        let (kept, mut paid) = (self.budget / 3, BTreeSet::new());
        let pay = |replay: &Replay| {
            let mut needs = self.prerequisites(replay);
            needs.retain(|need| !self.has(need) && !paid.contains(&(need.0, need.1)));
            let shared = needs.iter().map(|&(row, padded, steps)| match padded {
                true => self.cost_afresh(row, steps),
                false => self.rows[row].position(steps) as u64,
            });
            let span = self.span(replay);
            let cost = shared.sum::<u64>() + cost(span.start, span.end);
            let source = replay.hypothesis.source();
            let fits = source.is_none_or(|row| self.fits(row, self.rows[row].steps.len()));
            let is_paid = fits && cost + kept <= self.budget && self.spend(cost);
            paid.extend(needs.iter().filter(|_| is_paid).map(|need| (need.0, need.1)));
            is_paid
        };
        replays.iter().map(pay).collect()
    }

    /// The positions that a replay computes itself.
    fn span(&self, &Replay { row, steps, hypothesis, .. }: &Replay) -> std::ops::Range<usize> {
        let (own, end) = (&self.rows[row].row, self.rows[row].position(steps));
        match hypothesis {
            Hypothesis::Leftovers { from, how: Reuse::Continued } => {
                0..end + self.rows[from].position(self.rows[from].steps.len())
            }
            Hypothesis::Padded(_, padding) => 0..end + padding.left + padding.right,
            Hypothesis::Overwritten(pad) => own.prompt_tokens.len()..end.max(pad.sees + steps),
            _ if hypothesis.changes_prefill() => 0..end,
            _ => hypothesis.first_position(own).min(end)..end,
        }
    }

    pub fn effects(&mut self, replays: &[Replay]) -> Result<Vec<Effect>> {
        self.run(replays, Self::effect)
    }

    /// For each replay and step, how far the device's token is below the replay's best.
    pub fn regrets(&mut self, replays: &[Replay]) -> Result<Vec<Vec<f32>>> {
        self.run(replays, |replayer, replay, hidden| {
            let (Measured { row, steps, .. }, first) =
                (&replayer.rows[replay.row], replay.steps - hidden.nrows());
            let mut regrets: Vec<f32> = steps[..first].iter().map(|step| step.regret).collect();
            for (logits, &token) in
                replayer.reference.exact.logits(hidden)?.outer_iter().zip(&row.tokens[first..])
            {
                regrets.push(sampling::regret(logits.as_slice().unwrap_or_default(), token));
            }
            Ok(regrets)
        })
    }

    /// `observe` gets the hidden states of each replay's last steps; those before are unchanged.
    fn run<T>(
        &mut self,
        replays: &[Replay],
        observe: impl Fn(&Self, &Replay, ArrayView2<f32>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut effects = Vec::with_capacity(replays.len());
        let mut rest = replays;
        while let Some(now) = rest.split_off(..self.together(rest)).filter(|now| !now.is_empty()) {
            self.compute_unchanged(now.iter().flat_map(|it| self.prerequisites(it)).collect())?;
            let unchanged = |row, padded| &self.unchanged[&(row, padded)];
            let pad = |replay: &Replay| match replay.hypothesis {
                Hypothesis::Overwritten(pad) => {
                    Some(self.lanes.pad(replay.row, pad, unchanged(replay.row, false)))
                }
                _ => None,
            };
            let decoder = self.reference.exact.clone().with_mlp_fault(now[0].hypothesis.mlp());
            let mut pads = compute(&decoder, now.iter().filter_map(pad).collect())?.into_iter();
            let start = |replay: &Replay| {
                let has_pad = matches!(replay.hypothesis, Hypothesis::Overwritten(_));
                self.lanes.start(replay, &unchanged, has_pad.then(|| pads.next()).flatten())
            };
            for (replay, computed) in
                now.iter().zip(compute(&decoder, now.iter().map(start).collect())?)
            {
                effects.push(observe(self, replay, computed.hidden.view())?);
            }
            self.progress.advance(now.len() as u64);
        }
        Ok(effects)
    }

    /// How many of the first replays go through the layers together.
    fn together(&self, replays: &[Replay]) -> usize {
        let mut room = TOKENS_TOGETHER.min(self.reference.exact.cached_tokens() / 3);
        let whole = |row: usize| self.rows[row].position(self.rows[row].steps.len());
        let fits = |pair: &&[Replay]| {
            let (last, next) = (pair[0], pair[1]);
            let others = next
                .hypothesis
                .source()
                .into_iter()
                .chain((next.row != last.row).then_some(next.row));
            room = room.saturating_sub(self.span(&next).len() + others.map(whole).sum::<usize>());
            room > 0 && next.hypothesis.mlp() == last.hypothesis.mlp()
        };
        (1 + replays.windows(2).take_while(fits).count()).min(replays.len())
    }

    /// The largest attention score at each of a row's first steps.
    pub fn largest_scores(&self, row: usize, steps: usize) -> Result<Vec<f32>> {
        let start = self.lanes.fresh(row, steps, None, false);
        Ok(compute(&self.reference.exact, vec![start])?.remove(0).largest_scores)
    }

    /// The unchanged runs that a replay needs.
    fn prerequisites(&self, &Replay { row, steps, hypothesis, .. }: &Replay) -> Vec<Need> {
        let other = match hypothesis {
            Hypothesis::Pads { from, .. } => Some((from, true, 1)),
            _ if hypothesis.needs_padding() && !hypothesis.changes_prefill() => {
                Some((row, true, 1))
            }
            _ => hypothesis.source().map(|from| (from, false, self.rows[from].steps.len())),
        };
        other.into_iter().chain([(row, false, steps)]).collect()
    }

    fn has(&self, &(row, padded, steps): &Need) -> bool {
        self.unchanged.get(&(row, padded)).is_some_and(|computed| computed.hidden.nrows() >= steps)
    }

    fn compute_unchanged(&mut self, mut needed: BTreeSet<Need>) -> Result<()> {
        let kept =
            |(key, it): (&(usize, bool), &Computed)| self.rows[key.0].position(it.hidden.nrows());
        let room = (4 * TOKENS_TOGETHER).min(self.reference.exact.cached_tokens() / 3);
        if self.unchanged.iter().map(kept).sum::<usize>() > room {
            self.unchanged.retain(|key, _| needed.iter().any(|need| (need.0, need.1) == *key));
        }
        let longest = needed.clone();
        needed.retain(|need| {
            let is_longest =
                longest.range(need..).nth(1).is_none_or(|it| (it.0, it.1) != (need.0, need.1));
            is_longest && !self.has(need)
        });
        let is_short = |need: &Need| need.1 || self.rows[need.0].position(0) <= LONG_PROMPT;
        let (short, long): (Vec<Need>, Vec<Need>) = needed.into_iter().partition(is_short);
        let exact = &self.reference.exact;
        let start = |&(row, padded, steps): &Need| self.lanes.fresh(row, steps, None, padded);
        let computed = compute(exact, short.iter().map(start).collect())?;
        self.unchanged.extend(short.iter().map(|&(row, padded, _)| (row, padded)).zip(computed));
        for (row, _, steps) in long {
            let (mut hidden, cache) = match self.unchanged.remove(&(row, false)) {
                Some(shorter) => (shorter.hidden.slice_move(s![..1, ..]), shorter.cache.to_vec()),
                None => {
                    let prefill = exact.prefill(&self.rows[row].row.prompt_tokens)?;
                    (prefill.hidden, prefill.layers.into_iter().map(KvCache::from).collect())
                }
            };
            let decoded =
                compute(exact, vec![self.lanes.after_prefill(row, steps, cache)])?.remove(0);
            hidden
                .append(ndarray::Axis(0), decoded.hidden.view())
                .map_err(candle_core::Error::wrap)?;
            self.unchanged.insert((row, false), Computed { hidden, ..decoded });
        }
        Ok(())
    }

    fn effect(&self, replay: &Replay, hidden: ArrayView2<f32>) -> Result<Effect> {
        let right = self.unchanged[&(replay.row, false)].hidden.slice(s![..replay.steps, ..]);
        let mut change = Array2::zeros(right.raw_dim());
        let first = replay.steps - hidden.nrows();
        change.slice_mut(s![first.., ..]).assign(&(&hidden - &right.slice(s![first.., ..])));
        if replay.hypothesis == Hypothesis::NoHead {
            change = -&right;
        }
        self.observed_as(replay.row, change.view())
    }

    /// A change of hidden states, in the terms in which the row's errors were kept.
    fn observed_as(&self, row: usize, change: ArrayView2<f32>) -> Result<Effect> {
        let head = &self.reference.head;
        let coordinates = head.of_hidden(change)?;
        let vector = |(index, step): (usize, &Step)| {
            if step.sparse_errors.is_empty() {
                return coordinates.row(index).to_vec();
            }
            super::fit::sparse_effect(step, |ids| head.logits_at(&change.row(index).to_vec(), ids))
        };
        Ok(self.rows[row].steps.iter().take(change.nrows()).enumerate().map(vector).collect())
    }
}

/// Of computing the positions from `start` to `end`, in tokens.
fn cost(start: usize, end: usize) -> u64 {
    ((end - start) * (KEYS_A_TOKEN + (start + end) / 2) / KEYS_A_TOKEN) as u64
}
