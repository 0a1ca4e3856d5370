//! Runs replays on our own decoder. Each starts at the first position and layer that it changes.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use ndarray::{Array2, s};

use super::edits::Edited;
use super::explanation::{Explanation, Replay, States, cost};
use super::lanes::{Computed, LaneBuilder, Start, compute};
use crate::data::outline::layer_of;
use crate::data::{Edit, Measured, Recipe};
use crate::model::{Model, Network};
use crate::reference::decoder::Decoder;
use crate::reference::fault::{Hypothesis, KvCache, Reuse};
use crate::reference::source::Candle;
use crate::support::{Progress, Result};

/// Lanes that go through the layers together hold about this many tokens. More saves no time.
const TOKENS_TOGETHER: usize = 2048;
/// A longer prompt that nothing changes is prefilled by the decoder's own, faster attention.
const LONG_PROMPT: usize = 256;
/// Reading a layer's weights for one lane alone costs as much as this many tokens.
const OWN_WEIGHTS: u64 = 16;

/// A row, whether its padding is computed too, and how many of its steps.
type Need = (usize, bool, usize);

pub struct InCandle<'a> {
    model: &'a Model,
    candle: &'a Candle<'a>,
    decoder: Decoder<'a>,
    lanes: LaneBuilder<'a>,
    /// Rows as they should have run, by row and whether their padding is computed too.
    unchanged: HashMap<(usize, bool), Computed>,
    /// By row: some positions, and their unchanged residual stream before each layer.
    streams: HashMap<usize, (Range<usize>, Vec<Vec<f32>>)>,
}

impl<'a> InCandle<'a> {
    pub fn new(model: &'a Model, candle: &'a Candle<'a>, rows: &'a [Measured]) -> Self {
        let lanes = LaneBuilder { config: &candle.model.config, rows, recipe: Recipe::EXACT };
        let decoder = candle.exact.clone().in_any_order();
        Self { model, candle, decoder, lanes, unchanged: HashMap::new(), streams: HashMap::new() }
    }

    pub fn fits(&self, row: usize, steps: usize) -> bool {
        4 * self.lanes.rows[row].position(steps) <= self.decoder.cached_tokens()
    }

    /// In tokens, with the unchanged runs that are not yet `paid`. None where memory is too small.
    pub fn price(&self, replay: &Replay, paid: &mut BTreeSet<(usize, bool)>) -> Option<u64> {
        let (rows, layers) = (self.lanes.rows, self.lanes.config.layers);
        let source = replay.explanation.fault().and_then(Hypothesis::source);
        let mut needs = self.prerequisites(replay);
        needs.retain(|need| !self.has(need) && paid.insert((need.0, need.1)));
        let shared = needs.iter().map(|&(row, padded, steps)| {
            let end = rows[row].position(steps);
            if padded { cost(0..end) } else { end as u64 }
        });
        let alone = replay.explanation.edited().map_or(0, |it| {
            self.differs(&it.edit, replay.of_twin).iter().filter(|&&it| it).count()
        });
        let own = cost(self.span(replay)) * (layers - self.first_layer(replay)) as u64
            + OWN_WEIGHTS * alone as u64;
        let fits = source.is_none_or(|row| self.fits(row, rows[row].steps.len()));
        fits.then(|| shared.sum::<u64>() + own.div_ceil(layers as u64).max(1))
    }

    /// The positions that a replay computes itself.
    fn span(&self, Replay { row, steps, explanation, .. }: &Replay) -> Range<usize> {
        let rows = self.lanes.rows;
        let (own, end) = (&rows[*row].row, rows[*row].position(*steps) - 1);
        match explanation.fault() {
            Some(Hypothesis::Leftovers { from, how: Reuse::Continued }) => {
                0..end + rows[from].position(rows[from].steps.len())
            }
            Some(Hypothesis::Padded(_, padding)) => 0..end + padding.left + padding.right,
            Some(Hypothesis::Overwritten(pad)) => {
                own.prompt_tokens.len()..end.max(pad.sees + steps)
            }
            _ if *explanation == Explanation::NoHead => end..end,
            _ => explanation.first_position(own).min(end)..end,
        }
    }

    /// Whether each layer's weights or switches are not the shared decoder's.
    fn differs(&self, edit: &Edit, of_twin: bool) -> Vec<bool> {
        let mut differs = vec![of_twin || edit.config.is_some(); self.lanes.config.layers];
        edit.tensors
            .keys()
            .filter_map(|name| layer_of(name))
            .for_each(|layer| differs[layer] = true);
        differs
    }

    fn first_layer(&self, replay: &Replay) -> usize {
        match &replay.explanation {
            Explanation::Edit(edited, _) if edited.edit.config.is_none() && !replay.of_twin => {
                edited
                    .edit
                    .tensors
                    .keys()
                    .map(|name| layer_of(name).unwrap_or(0))
                    .min()
                    .unwrap_or(0)
            }
            // A learned position is wrong from the embedding on, whichever layers the rest reaches.
            Explanation::Fault(hypothesis @ Hypothesis::Attention(_), portion)
                if !hypothesis.needs_padding() && self.lanes.config.any_rope().is_some() =>
            {
                portion.first_layer()
            }
            _ => 0,
        }
    }

    pub fn run<T>(
        &mut self,
        replays: &[Replay],
        observe: impl Fn(&Replay, States) -> Result<T>,
        progress: &dyn Progress,
    ) -> Result<Vec<Option<T>>> {
        let (mut observed, mut rest) = (Vec::with_capacity(replays.len()), replays);
        while let Some(now) = rest.split_off(..self.together(rest)).filter(|now| !now.is_empty()) {
            self.compute_unchanged(now.iter().flat_map(|it| self.prerequisites(it)).collect())?;
            self.compute_streams(now)?;
            for (replay, hidden) in now.iter().zip(self.hidden_states(now)?) {
                let right =
                    self.unchanged[&(replay.row, false)].hidden.slice(s![..replay.steps, ..]);
                observed.push(
                    hidden
                        .map(|it| observe(replay, States { replayed: it.view(), right }))
                        .transpose()?,
                );
            }
            progress.advance(now.len() as u64);
        }
        Ok(observed)
    }

    /// None where an edit cannot be built, or leaves the model as it is.
    fn hidden_states(&self, replays: &[Replay]) -> Result<Vec<Option<Array2<f32>>>> {
        fn key(replay: &Replay) -> Option<(&Edited, bool)> {
            Some((replay.explanation.edited()?, replay.of_twin))
        }
        let mut edits = Vec::from_iter(replays.iter().filter_map(key));
        edits.dedup();
        let base = &self.candle.model.config;
        let build = |&(Edited { edit, .. }, _): &(&Edited, bool)| {
            self.model
                .edited(edit, self.candle.recipe.long_rope)
                .ok()
                .filter(|it| !edit.tensors.is_empty() || it.config != *base)
        };
        let networks = Vec::from_iter(edits.iter().map(build));
        let own = |((edited, of_twin), network): (&(&Edited, bool), &'_ Option<Network>)| {
            // A lane does its own attending, so other RoPE or windows need no pass of their own.
            let is_shared = !of_twin
                && edited.edit.tensors.is_empty()
                && network.as_ref().is_some_and(|it| it.config.is_alike_outside_attention(base));
            (
                if is_shared {
                    vec![false; base.layers]
                } else {
                    self.differs(&edited.edit, *of_twin)
                },
                *of_twin,
            )
        };
        let differences = Vec::from_iter(edits.iter().zip(&networks).map(own));
        let decoders =
            Vec::from_iter(networks.iter().zip(&differences).map(|(network, (_, of_twin))| {
                let twin = self.candle.twin.as_ref().filter(|_| *of_twin).map(Decoder::apart);
                Some(twin.as_ref().unwrap_or(&self.decoder).with_model(network.as_ref()?))
            }));

        let unchanged = |row, padded| &self.unchanged[&(row, padded)];
        let pad = |replay: &Replay| match replay.explanation.fault()? {
            Hypothesis::Overwritten(pad) => {
                Some(self.lanes.pad(replay.row, pad, unchanged(replay.row, false)))
            }
            _ => None,
        };
        let mut pads =
            compute(&self.decoder, replays.iter().filter_map(pad).collect())?.into_iter();
        let (mut starts, mut scales, mut index) = (Vec::new(), Vec::new(), 0);
        for replay @ &Replay { row, steps, of_twin, .. } in replays {
            let start = match replay.explanation {
                Explanation::Fault(hypothesis, portion) => {
                    let pad = matches!(hypothesis, Hypothesis::Overwritten(_))
                        .then(|| pads.next())
                        .flatten();
                    Some(self.lanes.start((row, steps), (hypothesis, portion), &unchanged, pad))
                }
                Explanation::Edit(_, from) => {
                    index += usize::from(key(replay) != Some(edits[index]));
                    decoders[index].as_ref().map(|decoder| {
                        let recipe = if of_twin { self.candle.recipe } else { Recipe::EXACT };
                        let lanes =
                            LaneBuilder { config: &decoder.model.config, recipe, ..self.lanes };
                        let mut start = self.plain_start(lanes, row, steps, from);
                        start.route.own = Some((decoder, &differences[index].0));
                        start
                    })
                }
                Explanation::NoHead => None,
            };
            // The head is not applied here, so a change of its scale goes into the states.
            let own = start.as_ref().map(|it| it.route.own.map_or(base, |own| &own.0.model.config));
            scales.push(own.map(|config| config.logit_scale / base.logit_scale));
            starts.extend(start.map(|start| self.entering(start, replay)));
        }
        let mut computed = compute(&self.decoder, starts)?.into_iter();
        let hidden = |(replay, scale): (&Replay, Option<f32>)| match replay.explanation {
            Explanation::NoHead => Some(Array2::zeros((replay.steps, base.hidden))),
            _ => scale.and_then(|scale| Some(computed.next()?.hidden * scale)),
        };
        Ok(replays.iter().zip(scales).map(hidden).collect())
    }

    fn plain_start<'l>(
        &self,
        lanes: LaneBuilder<'l>,
        row: usize,
        steps: usize,
        from: usize,
    ) -> Start<'l> {
        match from {
            0 => lanes.fresh(row, steps, None, false),
            _ => lanes.resumed(row, steps, from, &self.unchanged[&(row, false)]),
        }
    }

    fn entering<'l>(&self, mut start: Start<'l>, replay: &Replay) -> Start<'l> {
        let (layer, span, width) =
            (self.first_layer(replay), self.span(replay), self.decoder.width());
        if layer > 0 && !span.is_empty() {
            let (known, streams) = &self.streams[&replay.row];
            start.route.entry = Some((
                layer,
                streams[layer][(span.start - known.start) * width..][..span.len() * width].into(),
            ));
        }
        start
    }

    fn compute_streams(&mut self, replays: &[Replay]) -> Result<()> {
        let mut wanted: HashMap<usize, Range<usize>> = HashMap::new();
        for (replay, span) in replays
            .iter()
            .filter(|it| self.first_layer(it) > 0)
            .map(|it| (it, self.span(it)))
            .filter(|it| !it.1.is_empty())
        {
            let known = wanted.entry(replay.row).or_insert(span.clone());
            *known = known.start.min(span.start)..known.end.max(span.end);
        }
        if self.streams.values().map(|it| it.0.len()).sum::<usize>() > TOKENS_TOGETHER / 4 {
            self.streams.retain(|row, _| wanted.contains_key(row));
        }
        wanted.retain(|row, span| {
            self.streams
                .get(row)
                .is_none_or(|(known, _)| span.start < known.start || span.end > known.end)
        });
        let start = |(&row, span): (&usize, &Range<usize>)| {
            let mut start = self.plain_start(
                self.lanes,
                row,
                span.end + 1 - self.lanes.rows[row].position(0),
                span.start,
            );
            start.route.keeps_streams = true;
            start
        };
        let computed = compute(&self.decoder, wanted.iter().map(start).collect())?;
        self.streams.extend(
            wanted.iter().zip(computed).map(|((&row, span), it)| (row, (span.clone(), it.streams))),
        );
        Ok(())
    }

    /// How many of the first replays go through the layers together.
    fn together(&self, replays: &[Replay]) -> usize {
        let (mut room, mut rows) =
            (TOKENS_TOGETHER.min(self.decoder.cached_tokens() / 3), BTreeSet::new());
        let whole = |row: usize| self.lanes.rows[row].position(self.lanes.rows[row].steps.len());
        rows.extend(replays.first().map(|it| it.row));
        let fits = |next: &&Replay| {
            let others =
                next.explanation.fault().and_then(Hypothesis::source).into_iter().chain([next.row]);
            room = room.saturating_sub(
                self.span(next).len()
                    + others.filter(|&row| rows.insert(row)).map(whole).sum::<usize>(),
            );
            room > 0
        };
        (1 + replays.iter().skip(1).take_while(fits).count()).min(replays.len())
    }

    /// The largest attention score at each of a row's first steps.
    pub fn largest_scores(&self, row: usize, steps: usize) -> Result<Vec<f32>> {
        let start = self.lanes.fresh(row, steps, None, false);
        Ok(compute(&self.decoder, vec![start])?.remove(0).largest_scores)
    }

    /// The unchanged runs that a replay needs.
    fn prerequisites(&self, Replay { row, steps, explanation, .. }: &Replay) -> Vec<Need> {
        let other = explanation.fault().and_then(|hypothesis| match hypothesis {
            Hypothesis::Pads { from, .. } => Some((from, true, 1)),
            _ if hypothesis.needs_padding() && !hypothesis.changes_prefill() => {
                Some((*row, true, 1))
            }
            _ => hypothesis.source().map(|from| (from, false, self.lanes.rows[from].steps.len())),
        });
        other.into_iter().chain([(*row, false, *steps)]).collect()
    }

    fn has(&self, &(row, padded, steps): &Need) -> bool {
        self.unchanged.get(&(row, padded)).is_some_and(|computed| computed.hidden.nrows() >= steps)
    }

    fn compute_unchanged(&mut self, mut needed: BTreeSet<Need>) -> Result<()> {
        let kept = |(key, it): (&(usize, bool), &Computed)| {
            self.lanes.rows[key.0].position(it.hidden.nrows())
        };
        let room = (4 * TOKENS_TOGETHER).min(self.decoder.cached_tokens() / 3);
        if self.unchanged.iter().map(kept).sum::<usize>() > room {
            self.unchanged.retain(|key, _| needed.iter().any(|need| (need.0, need.1) == *key));
        }
        let longest = needed.clone();
        needed.retain(|need| {
            let is_longest =
                longest.range(need..).nth(1).is_none_or(|it| (it.0, it.1) != (need.0, need.1));
            is_longest && !self.has(need)
        });
        let is_short = |need: &Need| need.1 || self.lanes.rows[need.0].position(0) <= LONG_PROMPT;
        let (short, long): (Vec<Need>, Vec<Need>) = needed.into_iter().partition(is_short);
        let exact = &self.decoder;
        let start = |&(row, padded, steps): &Need| self.lanes.fresh(row, steps, None, padded);
        let computed = compute(exact, short.iter().map(start).collect())?;
        self.unchanged.extend(short.iter().map(|&(row, padded, _)| (row, padded)).zip(computed));
        for (row, _, steps) in long {
            let (mut hidden, cache) = match self.unchanged.remove(&(row, false)) {
                Some(shorter) => (shorter.hidden.slice_move(s![..1, ..]), shorter.cache.to_vec()),
                None => {
                    let prefill = exact.prefill(&self.lanes.rows[row].row.prompt_tokens)?;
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
}
