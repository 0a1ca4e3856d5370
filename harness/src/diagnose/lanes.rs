//! Sets up the lane that replays one hypothesis, and runs lanes through the decoder.

use std::sync::Arc;

use ndarray::{Array2, Axis};
use rayon::prelude::*;

use crate::data::{Measured, Padding, Recipe, Row, timeline};
use crate::model::Config;
use crate::reference::decoder::Decoder;
use crate::reference::fault::{
    AttentionFault, Change, Hypothesis, KvCache, Lane, Lanes, Overwrite, Pad, Portion, Reuse, Work,
};
use crate::support::Result;

const UNPADDED: Padding = Padding { left: 0, right: 0, token: 0 };

/// What a lane leaves after its run.
pub struct Computed {
    /// The final hidden state of each step that it computed.
    pub hidden: Array2<f32>,
    pub cache: Arc<[KvCache]>,
    pub pads: Vec<KvCache>,
    pub largest_scores: Vec<f32>,
    /// The residual stream before each layer, if it was asked for.
    pub streams: Vec<Vec<f32>>,
}

pub struct Start<'m> {
    lane: Lane<'m>,
    /// Empty where the lane has had its prefill.
    prompt: Vec<u32>,
    fed: Vec<u32>,
    /// Of the first token fed.
    position: usize,
    /// How many of the first tokens fed are no step of the row.
    strays: usize,
    pub route: Route<'m>,
}

/// How a lane goes through the layers, where not through all of the shared decoder's.
#[derive(Default)]
pub struct Route<'m> {
    /// The first layer that it changes, and the residual stream before that.
    pub entry: Option<(usize, Vec<f32>)>,
    /// A decoder of its own, and for each layer whether that differs from the shared one.
    pub own: Option<(&'m Decoder<'m>, &'m [bool])>,
    pub keeps_streams: bool,
}

/// Gives a row as it should have run, with or without its padding.
type Unchanged<'u> = &'u dyn Fn(usize, bool) -> &'u Computed;

#[derive(Clone, Copy)]
pub struct LaneBuilder<'m> {
    pub config: &'m Config,
    pub rows: &'m [Measured],
    pub recipe: Recipe,
}

impl<'m> LaneBuilder<'m> {
    fn lane(self, fault: Option<AttentionFault>, prompt_len: usize, padding: Padding) -> Lane<'m> {
        Lane::new(self.config, self.recipe, fault, prompt_len, padding)
    }

    pub fn fresh(
        self,
        row: usize,
        steps: usize,
        fault: Option<AttentionFault>,
        padded: bool,
    ) -> Start<'m> {
        let row = &self.rows[row].row;
        let mut padding = row.padding.filter(|_| padded).unwrap_or(UNPADDED);
        padding.token = padding.token.min(self.config.vocabulary as u32 - 1);
        let (prompt, position) = (row.prompt_tokens.clone(), row.prompt_tokens.len());
        let lane = self.lane(fault, position, padding);
        Start { lane, prompt, fed: fed(row, steps), position, strays: 0, route: Route::default() }
    }

    /// The row's decode steps, after a prefill that left `cache`.
    pub fn after_prefill(self, row: usize, steps: usize, cache: Vec<KvCache>) -> Start<'m> {
        let mut start = Start { prompt: Vec::new(), ..self.fresh(row, steps, None, false) };
        start.lane.cache = cache;
        start
    }

    /// The row's tokens from position `from` on, after the `unchanged` ones before.
    pub fn resumed(self, row: usize, steps: usize, from: usize, unchanged: &Computed) -> Start<'m> {
        let Start { prompt, fed, position, route, .. } = self.fresh(row, steps, None, false);
        let from = from.min(position + fed.len());
        let lane =
            self.lane(None, position.min(from), UNPADDED).resuming(unchanged.cache.clone(), from);
        let (fed, strays) =
            ([prompt, fed].concat().split_off(from), position.saturating_sub(from + 1));
        Start { lane, prompt: Vec::new(), fed, position: from, strays, route }
    }

    /// Leaves the pad's cell last in its cache.
    pub fn pad(self, row: usize, pad: Pad, unchanged: &Computed) -> Start<'m> {
        let kept = pad.sees.min(self.rows[row].position(0));
        let shift = Change::PositionShift(pad.position as f32 - pad.sees as f32).in_decode();
        let lane = self.lane(Some(AttentionFault { from: kept, ..shift }), kept, UNPADDED);
        let (lane, fed) = (lane.resuming(unchanged.cache.clone(), kept), pad.sees - kept + 1);
        Start {
            lane,
            prompt: Vec::new(),
            fed: vec![pad.token; fed],
            position: kept,
            strays: 0,
            route: Route::default(),
        }
    }

    /// `pad` is the run of [`Self::pad`], for a hypothesis that has one.
    pub fn start(
        self,
        (index, steps): (usize, usize),
        (hypothesis, portion): (Hypothesis, Portion),
        unchanged: Unchanged,
        pad: Option<Computed>,
    ) -> Start<'m> {
        let (row, width) = (&self.rows[index].row, self.config.kv_heads * self.config.head_dim);
        let leak = Change::MaskLeak { weight: 1.0, pads: Default::default() };
        let fault = match hypothesis {
            Hypothesis::Attention(fault) => Some(fault),
            Hypothesis::Leftovers { how: Reuse::Tail, .. } => Some(leak.in_decode()),
            Hypothesis::Leftovers { how: Reuse::Beside, .. } => Some(leak.everywhere()),
            _ => None,
        };
        let mut start = self.fresh(index, steps, fault, hypothesis.needs_padding());
        let prompt_len = start.position;
        if !hypothesis.changes_prefill() {
            let first = hypothesis.first_position(row).min(prompt_len + steps - 1);
            start.fed.drain(..first - prompt_len);
            (start.prompt, start.position) = (Vec::new(), first);
            if let Hypothesis::Spliced { lost, stray, .. } = hypothesis {
                start.fed.splice(..0, stray);
                (start.position, start.strays) = (first - lost, stray.iter().len());
            }
            start.lane = start.lane.resuming(unchanged(index, false).cache.clone(), start.position);
        }
        let Start { lane, fed, .. } = &mut start;
        let cut = |layers: &[KvCache], cells: std::ops::Range<usize>| -> Vec<KvCache> {
            layers.iter().map(|layer| layer.slice(cells.clone(), width)).collect()
        };
        let cache = |from: usize, cells| cut(&unchanged(from, false).cache, cells);
        let last =
            |layers: &[KvCache]| cut(layers, layers[0].count(width).saturating_sub(1)..usize::MAX);
        let mut overwrite = |step: usize, at, cells| {
            lane.overwrites.push(Overwrite { before: prompt_len + step - 1, at, cells });
        };
        match hypothesis {
            Hypothesis::Fed { token, .. } => fed[0] = token,
            Hypothesis::Leftovers { from, how } => match how {
                Reuse::Tail => lane.masked = cache(from, prompt_len..usize::MAX),
                Reuse::Beside => lane.masked = cache(from, 0..usize::MAX),
                Reuse::InPrompt => lane.stale = cache(from, 0..prompt_len),
                Reuse::Instead { .. } => lane.stale = cache(from, 0..prompt_len + steps),
                Reuse::Continued => {
                    let mut earlier = self.rows[from].row.context();
                    earlier.retain(|&id| (id as usize) < self.config.vocabulary);
                    start.prompt.splice(..0, earlier);
                    start.position = start.prompt.len();
                    start.lane = self.lane(None, start.position, UNPADDED);
                }
            },
            Hypothesis::Moved { from, step } => overwrite(step, None, cache(from, 0..usize::MAX)),
            Hypothesis::Pads { from, step } => {
                overwrite(step, Some(0), cut(&unchanged(from, true).pads, 0..prompt_len));
            }
            Hypothesis::Aliased { from, offset } => {
                let other = &self.rows[from].row;
                let mut written = offset.max(0) as usize;
                for step in 1..steps {
                    let calls = timeline::call(row, step - 1).checked_sub(other.admitted_at);
                    let end = calls.map_or(0, |calls| other.prompt_tokens.len() + calls);
                    if end > written {
                        let at = written.saturating_add_signed(-offset);
                        overwrite(step, Some(at), cache(from, written..end));
                        written = end;
                    }
                }
            }
            Hypothesis::Overwritten(Pad { keys_only, .. }) => {
                let cells = pad.iter().flat_map(|pad| last(&pad.cache));
                let cells = cells.map(|cell| if keys_only { cell.keys_only() } else { cell });
                overwrite(1, Some(prompt_len - 1), cells.collect());
            }
            Hypothesis::Attention(fault)
                if hypothesis.needs_padding() && !hypothesis.changes_prefill() =>
            {
                let pads = &unchanged(index, true).pads;
                match fault.change {
                    Change::PadWrite => overwrite(1, Some(prompt_len - 1), last(pads)),
                    _ => lane.masked.clone_from(pads),
                }
            }
            Hypothesis::ReadAt { offset, pad } => {
                start.prompt.resize(prompt_len.saturating_add_signed(offset), pad);
                (start.fed, start.position) = (Vec::new(), start.prompt.len());
                start.lane = self.lane(None, start.position, UNPADDED);
            }
            Hypothesis::Padded(fault, padding) => {
                *lane = self.lane(Some(fault), prompt_len, padding)
            }
            Hypothesis::Attention(_) | Hypothesis::Spliced { .. } => {}
        }
        start.lane.portion = portion;
        start
    }
}

fn fed(row: &Row, steps: usize) -> Vec<u32> {
    row.forced.as_ref().unwrap_or(&row.tokens)[..steps - 1].to_vec()
}

/// A lane on its way through the layers.
struct Running<'m> {
    lane: Lane<'m>,
    work: Work,
    route: Route<'m>,
    first_layer: usize,
    stream: Vec<f32>,
    streams: Vec<Vec<f32>>,
    /// The tokens that are steps of the row.
    columns: Vec<usize>,
}

impl<'m> Running<'m> {
    fn new(
        shared: &Decoder,
        Start { mut lane, prompt, fed, position, strays, mut route }: Start<'m>,
    ) -> Result<Self> {
        let work = Work { prefill: !prompt.is_empty(), decode: position..position + fed.len() };
        let (mut tokens, mut columns) = (Vec::new(), Vec::new());
        if work.prefill {
            columns.push(lane.padding().left + prompt.len() - 1);
            tokens = lane.padded(&prompt);
        }
        columns.extend(tokens.len() + strays..tokens.len() + fed.len());
        tokens.extend(fed);
        let (first_layer, stream) = match route.entry.take() {
            Some(entry) => entry,
            None => {
                let positions = Lanes(vec![(&mut lane, work.clone())]).whole_positions();
                (0, route.own.map_or(shared, |own| own.0).embed(&tokens, &positions)?)
            }
        };
        Ok(Self { lane, work, route, first_layer, stream, streams: Vec::new(), columns })
    }

    fn own_decoder(&self, layer: usize) -> Option<&'m Decoder<'m>> {
        self.route.own.filter(|(_, differs)| differs[layer]).map(|own| own.0)
    }
}

/// In each layer, the lanes that have the same weights there are computed together.
pub fn compute(shared: &Decoder, starts: Vec<Start>) -> Result<Vec<Computed>> {
    let mut lanes =
        starts.into_iter().map(|start| Running::new(shared, start)).collect::<Result<Vec<_>>>()?;
    for layer in 0..shared.model.config.layers {
        let owner =
            |it: &&mut Running| it.own_decoder(layer).map(std::ptr::from_ref).map(<*const _>::addr);
        let mut begun = Vec::from_iter(
            lanes.iter_mut().filter(|it| it.first_layer <= layer && !it.stream.is_empty()),
        );
        begun.sort_by_key(owner);
        let groups = Vec::from_iter(begun.chunk_by_mut(|a, b| owner(a) == owner(b)));
        groups.into_par_iter().try_for_each(|group| -> Result<()> {
            let decoder = group[0].own_decoder(layer).unwrap_or(shared);
            let mut stream = Vec::from_iter(group.iter().map(|it| &it.stream[..])).concat();
            decoder.layer(
                layer,
                &mut stream,
                &mut Lanes(group.iter_mut().map(|it| (&mut it.lane, it.work.clone())).collect()),
            )?;
            let mut rest = &stream[..];
            for lane in group {
                lane.streams.extend(lane.route.keeps_streams.then(|| lane.stream.clone()));
                let own = rest.split_off(..lane.stream.len()).unwrap_or_default();
                lane.stream.copy_from_slice(own);
            }
            Ok(())
        })?;
    }
    let computed = |Running { lane, route, stream, streams, columns, .. }: Running| {
        let states = route.own.map_or(shared, |own| own.0).final_states(&stream)?;
        let hidden = states.select(Axis(0), &columns);
        Ok(Computed {
            hidden,
            cache: lane.cache.into(),
            pads: lane.masked,
            largest_scores: lane.largest_scores,
            streams,
        })
    };
    lanes.into_iter().map(computed).collect()
}
