//! Acts plots out on the reference, and gives the change that each makes to a row's logits.

use std::collections::{BTreeSet, HashMap};

use ndarray::{Array2, ArrayView2, s};

use super::plot::Plot;
use super::timeline;
use crate::decoder::Decoder;
use crate::error::Result;
use crate::fault::{Cells, Change, Graft, Lane, Lanes, Twist, Work};
use crate::measure::Reference;
use crate::precision::Recipe;
use crate::progress::Progress;
use crate::sampling;
use crate::stats::Measured;
use crate::trace::{Padding, Row};

/// Lanes that go through the layers together hold about this many tokens. More saves no time.
const TOKENS_TOGETHER: usize = 2048;
const UNPADDED: Padding = Padding { left: 0, right: 0, token: 0 };

/// A plot for the first `steps` steps of a row.
#[derive(Clone, Copy, Debug)]
pub struct Script {
    pub row: usize,
    pub steps: usize,
    pub plot: Plot,
}

/// A vector for each step: head coordinates, or the logits of the ids that the device listed.
pub type Effect = Vec<Vec<f32>>;

/// A lane after its run, with the final hidden state of each step that it computed.
struct Played<'m> {
    lane: Lane<'m>,
    hidden: Array2<f32>,
}

struct Cue<'m> {
    lane: Lane<'m>,
    /// The prompt, if the lane still needs its prefill.
    prompt: Option<&'m [u32]>,
    fed: Vec<u32>,
    /// Of the first token fed.
    position: usize,
}

pub struct Stage<'a> {
    pub reference: &'a Reference<'a>,
    pub rows: &'a [Measured],
    progress: &'a dyn Progress,
    /// Rows as they should have run, by row and whether their padding is computed too.
    faithful: HashMap<(usize, bool), Played<'a>>,
}

impl<'a> Stage<'a> {
    pub fn new(
        reference: &'a Reference<'a>,
        rows: &'a [Measured],
        progress: &'a dyn Progress,
    ) -> Self {
        Self { reference, rows, progress, faithful: HashMap::new() }
    }

    /// Whether there is memory to replay a row up to this step.
    pub fn fits(&self, row: usize, steps: usize) -> bool {
        4 * self.rows[row].position(steps) <= self.reference.exact.cached_tokens()
    }

    pub fn effects(&mut self, scripts: &[Script]) -> Result<Vec<Effect>> {
        self.perform(scripts, Self::effect)
    }

    /// For each script and step, how far the device's token is below the replay's best.
    pub fn regrets(&mut self, scripts: &[Script]) -> Result<Vec<Vec<f32>>> {
        self.perform(scripts, |stage, script, hidden| {
            let (Measured { row, steps, .. }, first) =
                (&stage.rows[script.row], script.steps - hidden.nrows());
            let mut regrets: Vec<f32> = steps[..first].iter().map(|step| step.regret).collect();
            for (logits, &token) in
                stage.reference.exact.logits(hidden)?.outer_iter().zip(&row.tokens[first..])
            {
                regrets.push(sampling::regret(logits.as_slice().unwrap_or_default(), token));
            }
            Ok(regrets)
        })
    }

    /// `observe` gets the hidden states of each script's last steps; those before are unchanged.
    fn perform<T>(
        &mut self,
        scripts: &[Script],
        observe: impl Fn(&Self, &Script, ArrayView2<f32>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut effects = Vec::with_capacity(scripts.len());
        let mut rest = scripts;
        while !rest.is_empty() {
            let mut room = TOKENS_TOGETHER.min(self.reference.exact.cached_tokens() / 3);
            let fits = |script: &&Script| {
                room = room.saturating_sub(self.rows[script.row].position(script.steps));
                room > 0
            };
            let (now, later) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            self.rehearse(now.iter().flat_map(|script| self.cast(script)).collect())?;
            let cues = now.iter().map(|script| self.cue(script)).collect();
            for (script, played) in now.iter().zip(play(&self.reference.exact, cues)?) {
                effects.push(observe(self, script, played.hidden.view())?);
            }
            self.progress.advance(now.len() as u64);
            rest = later;
        }
        Ok(effects)
    }

    /// What running a row's steps under another recipe changes.
    pub fn effect_of(&mut self, decoder: &Decoder<'a>, row: usize, steps: usize) -> Result<Effect> {
        self.rehearse(BTreeSet::from([(row, false, steps)]))?;
        let played = play(decoder, vec![self.fresh(row, steps, None, false)])?;
        let change =
            &played[0].hidden - &self.faithful[&(row, false)].hidden.slice(s![..steps, ..]);
        self.observed_as(row, change.view())
    }

    /// The largest attention score at each of a row's first steps.
    pub fn largest_scores(&mut self, row: usize, steps: usize) -> Result<Vec<f32>> {
        self.rehearse(BTreeSet::from([(row, false, steps)]))?;
        Ok(self.faithful[&(row, false)].lane.largest_scores[..steps].to_vec())
    }

    /// The faithful runs that a script needs, as (row, padded, steps).
    fn cast(&self, script: &Script) -> Vec<(usize, bool, usize)> {
        let whole = |row: usize| self.rows[row].steps.len();
        let other = match script.plot {
            Plot::Leftovers { from } | Plot::Moved { from, .. } | Plot::Aliased { from, .. } => {
                Some((from, false, whole(from)))
            }
            Plot::Pads { from, .. } => Some((from, true, 1)),
            _ => None,
        };
        other.into_iter().chain([(script.row, false, script.steps)]).collect()
    }

    fn rehearse(&mut self, mut needed: BTreeSet<(usize, bool, usize)>) -> Result<()> {
        let kept = |played: &Played| played.lane.cache[0].count(played.lane.width());
        let room = (4 * TOKENS_TOGETHER).min(self.reference.exact.cached_tokens() / 3);
        if self.faithful.values().map(kept).sum::<usize>() > room {
            self.faithful.retain(|key, _| needed.iter().any(|need| (need.0, need.1) == *key));
        }
        needed.retain(|&(row, padded, steps)| {
            self.faithful.get(&(row, padded)).is_none_or(|played| played.hidden.nrows() < steps)
        });
        let cue = |&(row, padded, steps): &(_, _, _)| self.fresh(row, steps, None, padded);
        let played = play(&self.reference.exact, needed.iter().map(cue).collect())?;
        self.faithful.extend(needed.iter().map(|&(row, padded, _)| (row, padded)).zip(played));
        Ok(())
    }

    fn fresh(&self, row: usize, steps: usize, twist: Option<Twist>, padded: bool) -> Cue<'a> {
        let (row, config) = (&self.rows[row].row, &self.reference.model.config);
        let mut padding = row.padding.filter(|_| padded).unwrap_or(UNPADDED);
        padding.token = padding.token.min(config.vocabulary as u32 - 1);
        let prompt_len = row.prompt_tokens.len();
        let lane = Lane::new(config, Recipe::EXACT, twist, prompt_len, padding);
        Cue { lane, prompt: Some(&row.prompt_tokens), fed: fed(row, steps), position: prompt_len }
    }

    fn cue(&self, &Script { row: index, steps, plot }: &Script) -> Cue<'a> {
        let row = &self.rows[index].row;
        let twist = match plot {
            Plot::Twisted(twist) => {
                let padded = matches!(twist.change, Change::Strays { .. } | Change::PadWrite);
                if twist.prefill || padded {
                    return self.fresh(index, steps, Some(twist), padded);
                }
                Some(twist)
            }
            Plot::Leftovers { .. } => {
                Some(Change::Strays { weight: 1.0, pads: Default::default() }.in_decode())
            }
            _ => None,
        };
        let position = plot.first_position(row).min(self.rows[index].position(steps) - 1);
        let mut lane = self.faithful[&(index, false)].lane.fork(twist, position);
        let (prompt_len, width, mut fed) = (row.prompt_tokens.len(), lane.width(), fed(row, steps));
        let cut = |layers: &[Cells], cells: std::ops::Range<usize>| -> Vec<Cells> {
            layers.iter().map(|layer| layer.slice(cells.clone(), width)).collect()
        };
        let cache = |from: usize| &self.faithful[&(from, false)].lane.cache;
        let graft = |step: usize, at, cells| Graft { before: prompt_len + step - 1, at, cells };
        match plot {
            Plot::Fed { step, token } => fed[step - 1] = token,
            Plot::Leftovers { from } => lane.strays = cut(cache(from), prompt_len..usize::MAX),
            Plot::Moved { from, step } => lane.grafts.push(graft(step, None, cache(from).clone())),
            Plot::Pads { from, step } => {
                let pads = cut(&self.faithful[&(from, true)].lane.strays, 0..prompt_len);
                lane.grafts.push(graft(step, Some(0), pads));
            }
            Plot::Aliased { from, offset } => {
                let other = &self.rows[from].row;
                let mut written = offset.max(0) as usize;
                for step in 1..steps {
                    let calls = timeline::call(row, step - 1).checked_sub(other.admitted_at);
                    let end = calls.map_or(0, |calls| other.prompt_tokens.len() + calls);
                    if end > written {
                        let at = written.saturating_add_signed(-offset);
                        lane.grafts.push(graft(step, Some(at), cut(cache(from), written..end)));
                        written = end;
                    }
                }
            }
            Plot::NoHead => fed.clear(),
            Plot::Twisted(_) => {}
        }
        Cue {
            lane,
            prompt: None,
            fed: fed.into_iter().skip(position - prompt_len).collect(),
            position,
        }
    }

    fn effect(&self, script: &Script, hidden: ArrayView2<f32>) -> Result<Effect> {
        let right = self.faithful[&(script.row, false)].hidden.slice(s![..script.steps, ..]);
        let mut change = Array2::zeros(right.raw_dim());
        let first = script.steps - hidden.nrows();
        change.slice_mut(s![first.., ..]).assign(&(&hidden - &right.slice(s![first.., ..])));
        if script.plot == Plot::NoHead {
            change = -&right;
        }
        self.observed_as(script.row, change.view())
    }

    /// A change of hidden states, in the terms in which the row's errors were kept.
    fn observed_as(&self, row: usize, change: ArrayView2<f32>) -> Result<Effect> {
        let head = &self.reference.head;
        let coordinates = head.of_hidden(change)?;
        let vector = |(index, step): (usize, &crate::stats::Step)| {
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

fn play<'m>(decoder: &Decoder, mut cues: Vec<Cue<'m>>) -> Result<Vec<Played<'m>>> {
    let (mut tokens, mut kept) = (Vec::new(), Vec::new());
    for Cue { lane, prompt, fed, .. } in &cues {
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
    for Cue { lane, prompt, fed, position } in &mut cues {
        let decode = *position..*position + fed.len();
        lanes.0.push((lane, Work { prefill: prompt.is_some(), decode }));
    }
    let hidden = match tokens.is_empty() {
        true => Array2::zeros((0, decoder.width())),
        false => decoder.forward(&tokens, &lanes.whole_positions(), &mut lanes)?,
    };
    let played = |(cue, columns): (Cue<'m>, Vec<usize>)| Played {
        lane: cue.lane,
        hidden: hidden.select(ndarray::Axis(0), &columns),
    };
    Ok(cues.into_iter().zip(kept).map(played).collect())
}
