//! Replays fault hypotheses on the reference, and gives the change that each makes to a row's logits.

use std::collections::{BTreeSet, HashMap};

use ndarray::{Array2, ArrayView2, s};

use super::fit::Effect;
use crate::data::{Measured, Padding, Recipe, Row, Step, sampling, timeline};
use crate::reference::decoder::Decoder;
use crate::reference::fault::{
    AttentionFault, Change, Hypothesis, KvCache, Lane, Lanes, Overwrite, Work,
};
use crate::reference::source::Candle;
use crate::support::{Progress, Result};

/// Lanes that go through the layers together hold about this many tokens. More saves no time.
const TOKENS_TOGETHER: usize = 2048;
const UNPADDED: Padding = Padding { left: 0, right: 0, token: 0 };

/// A hypothesis for the first `steps` steps of a row.
#[derive(Clone, Copy, Debug)]
pub struct Replay {
    pub row: usize,
    pub steps: usize,
    pub hypothesis: Hypothesis,
}

/// A lane after its run, with the final hidden state of each step that it computed.
struct Computed<'m> {
    lane: Lane<'m>,
    hidden: Array2<f32>,
}

struct Start<'m> {
    lane: Lane<'m>,
    /// The prompt, if the lane still needs its prefill.
    prompt: Option<&'m [u32]>,
    fed: Vec<u32>,
    /// Of the first token fed.
    position: usize,
}

pub struct Replayer<'a> {
    pub reference: &'a Candle<'a>,
    pub rows: &'a [Measured],
    pub progress: &'a dyn Progress,
    /// Rows as they should have run, by row and whether their padding is computed too.
    unchanged: HashMap<(usize, bool), Computed<'a>>,
}

impl<'a> Replayer<'a> {
    pub fn new(
        reference: &'a Candle<'a>,
        rows: &'a [Measured],
        progress: &'a dyn Progress,
    ) -> Self {
        Self { reference, rows, progress, unchanged: HashMap::new() }
    }

    /// Whether there is memory to replay a row up to this step.
    pub fn fits(&self, row: usize, steps: usize) -> bool {
        4 * self.rows[row].position(steps) <= self.reference.exact.cached_tokens()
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
        while !rest.is_empty() {
            let mut room = TOKENS_TOGETHER.min(self.reference.exact.cached_tokens() / 3);
            let fits = |replay: &&Replay| {
                room = room.saturating_sub(self.rows[replay.row].position(replay.steps));
                room > 0
            };
            let (now, later) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            self.compute_unchanged(
                now.iter().flat_map(|replay| self.prerequisites(replay)).collect(),
            )?;
            let starts = now.iter().map(|replay| self.start(replay)).collect();
            for (replay, computed) in now.iter().zip(compute(&self.reference.exact, starts)?) {
                effects.push(observe(self, replay, computed.hidden.view())?);
            }
            self.progress.advance(now.len() as u64);
            rest = later;
        }
        Ok(effects)
    }

    /// The largest attention score at each of a row's first steps.
    pub fn largest_scores(&mut self, row: usize, steps: usize) -> Result<Vec<f32>> {
        self.compute_unchanged(BTreeSet::from([(row, false, steps)]))?;
        Ok(self.unchanged[&(row, false)].lane.largest_scores[..steps].to_vec())
    }

    /// The unchanged runs that a replay needs, as (row, padded, steps).
    fn prerequisites(&self, replay: &Replay) -> Vec<(usize, bool, usize)> {
        let whole = |row: usize| self.rows[row].steps.len();
        let other = match replay.hypothesis {
            Hypothesis::Leftovers { from }
            | Hypothesis::Moved { from, .. }
            | Hypothesis::Aliased { from, .. } => Some((from, false, whole(from))),
            Hypothesis::Pads { from, .. } => Some((from, true, 1)),
            _ => None,
        };
        other.into_iter().chain([(replay.row, false, replay.steps)]).collect()
    }

    fn compute_unchanged(&mut self, mut needed: BTreeSet<(usize, bool, usize)>) -> Result<()> {
        let kept = |computed: &Computed| computed.lane.cache[0].count(computed.lane.width());
        let room = (4 * TOKENS_TOGETHER).min(self.reference.exact.cached_tokens() / 3);
        if self.unchanged.values().map(kept).sum::<usize>() > room {
            self.unchanged.retain(|key, _| needed.iter().any(|need| (need.0, need.1) == *key));
        }
        needed.retain(|&(row, padded, steps)| {
            self.unchanged
                .get(&(row, padded))
                .is_none_or(|computed| computed.hidden.nrows() < steps)
        });
        let start = |&(row, padded, steps): &(_, _, _)| self.fresh(row, steps, None, padded);
        let computed = compute(&self.reference.exact, needed.iter().map(start).collect())?;
        self.unchanged.extend(needed.iter().map(|&(row, padded, _)| (row, padded)).zip(computed));
        Ok(())
    }

    fn fresh(
        &self,
        row: usize,
        steps: usize,
        fault: Option<AttentionFault>,
        padded: bool,
    ) -> Start<'a> {
        let (row, config) = (&self.rows[row].row, &self.reference.model.config);
        let mut padding = row.padding.filter(|_| padded).unwrap_or(UNPADDED);
        padding.token = padding.token.min(config.vocabulary as u32 - 1);
        let prompt_len = row.prompt_tokens.len();
        let lane = Lane::new(config, Recipe::EXACT, fault, prompt_len, padding);
        Start { lane, prompt: Some(&row.prompt_tokens), fed: fed(row, steps), position: prompt_len }
    }

    fn start(&self, &Replay { row: index, steps, hypothesis }: &Replay) -> Start<'a> {
        let row = &self.rows[index].row;
        let fault = match hypothesis {
            Hypothesis::Attention(fault) => {
                let padded = hypothesis.needs_padding();
                if fault.prefill || padded {
                    return self.fresh(index, steps, Some(fault), padded);
                }
                Some(fault)
            }
            Hypothesis::Leftovers { .. } => {
                Some(Change::MaskLeak { weight: 1.0, pads: Default::default() }.in_decode())
            }
            _ => None,
        };
        let position = hypothesis.first_position(row).min(self.rows[index].position(steps) - 1);
        let mut lane = self.unchanged[&(index, false)].lane.fork(fault, position);
        let (prompt_len, width, mut fed) = (row.prompt_tokens.len(), lane.width(), fed(row, steps));
        let cut = |layers: &[KvCache], cells: std::ops::Range<usize>| -> Vec<KvCache> {
            layers.iter().map(|layer| layer.slice(cells.clone(), width)).collect()
        };
        let cache = |from: usize| &self.unchanged[&(from, false)].lane.cache;
        let overwrite =
            |step: usize, at, cells| Overwrite { before: prompt_len + step - 1, at, cells };
        match hypothesis {
            Hypothesis::Fed { step, token } => fed[step - 1] = token,
            Hypothesis::Leftovers { from } => {
                lane.masked = cut(cache(from), prompt_len..usize::MAX)
            }
            Hypothesis::Moved { from, step } => {
                lane.overwrites.push(overwrite(step, None, cache(from).clone()))
            }
            Hypothesis::Pads { from, step } => {
                let pads = cut(&self.unchanged[&(from, true)].lane.masked, 0..prompt_len);
                lane.overwrites.push(overwrite(step, Some(0), pads));
            }
            Hypothesis::Aliased { from, offset } => {
                let other = &self.rows[from].row;
                let mut written = offset.max(0) as usize;
                for step in 1..steps {
                    let calls = timeline::call(row, step - 1).checked_sub(other.admitted_at);
                    let end = calls.map_or(0, |calls| other.prompt_tokens.len() + calls);
                    if end > written {
                        let at = written.saturating_add_signed(-offset);
                        lane.overwrites.push(overwrite(
                            step,
                            Some(at),
                            cut(cache(from), written..end),
                        ));
                        written = end;
                    }
                }
            }
            Hypothesis::NoHead => fed.clear(),
            Hypothesis::Attention(_) => {}
        }
        Start {
            lane,
            prompt: None,
            fed: fed.into_iter().skip(position - prompt_len).collect(),
            position,
        }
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
            let ids: Vec<u32> = step.sparse_errors.iter().map(|&(id, _)| id).collect();
            super::fit::centred(head.logits_at(&change.row(index).to_vec(), &ids))
        };
        Ok(self.rows[row].steps.iter().take(change.nrows()).enumerate().map(vector).collect())
    }
}

fn fed(row: &Row, steps: usize) -> Vec<u32> {
    row.forced.as_ref().unwrap_or(&row.tokens)[..steps - 1].to_vec()
}

fn compute<'m>(decoder: &Decoder, mut starts: Vec<Start<'m>>) -> Result<Vec<Computed<'m>>> {
    let (mut tokens, mut kept) = (Vec::new(), Vec::new());
    for Start { lane, prompt, fed, .. } in &starts {
        let mut columns = Vec::new();
        if let Some(prompt) = prompt {
            columns.push(tokens.len() + lane.padding().left + prompt.len() - 1);
            tokens.extend(lane.padded(prompt));
        }
        columns.extend(tokens.len()..tokens.len() + fed.len());
        tokens.extend(fed);
        kept.push(columns);
    }
    let mut lanes = Lanes(Vec::new());
    for Start { lane, prompt, fed, position } in &mut starts {
        let decode = *position..*position + fed.len();
        lanes.0.push((lane, Work { prefill: prompt.is_some(), decode }));
    }
    let hidden = match tokens.is_empty() {
        true => Array2::zeros((0, decoder.width())),
        false => decoder.forward(&tokens, &lanes.whole_positions(), &mut lanes)?,
    };
    let computed = |(start, columns): (Start<'m>, Vec<usize>)| Computed {
        lane: start.lane,
        hidden: hidden.select(ndarray::Axis(0), &columns),
    };
    Ok(starts.into_iter().zip(kept).map(computed).collect())
}
