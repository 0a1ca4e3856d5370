//! Applies the head to a block of positions, and compares every row that reached them.

use half::bf16;
use ndarray::{Array2, ArrayView1, s};
use rayon::prelude::*;

use super::compare::{Observed, compare};
use super::expected::{Expected, Twin};
use super::{Position, Reference};
use crate::data::{Measured, NearTie, Picks, Scores, Step, Trace};
use crate::reference::golden::Golden;
use crate::support::{Error, Result, kernels::dot};

const FLOOR_HEADROOM: f32 = 30.0;

/// One row at one of the block's positions.
struct Visit {
    position: usize,
    trace: usize,
    row: usize,
    step: usize,
}

/// A block's logits. They are reused for the next block, since allocating fresh pages is slow.
pub(super) struct Buffers {
    exact: Vec<f32>,
    twin: Vec<f32>,
    errors: Array2<f32>,
}

impl Buffers {
    pub fn new(positions: usize, vocabulary: usize) -> Self {
        let zeros = || vec![0.0; positions * vocabulary];
        Self { exact: zeros(), twin: zeros(), errors: Array2::zeros((positions, vocabulary)) }
    }
}

fn slice<'a>(row: ArrayView1<'a, f32>) -> &'a [f32] {
    row.to_slice().unwrap_or_default()
}

impl Reference<'_> {
    pub(super) fn measure_block(
        &self,
        block: &[Position],
        states: &[Golden],
        traces: &[Trace],
        measured: &mut [Vec<Measured>],
        Buffers { exact, twin, errors }: &mut Buffers,
    ) -> Result<()> {
        let (config, source) = (&self.model.config, self.source());
        let gather = |of_twin: bool| {
            let mut hidden = Array2::zeros((block.len(), source.width()));
            for (mut row, &Position { context, step, .. }) in hidden.outer_iter_mut().zip(block) {
                let Golden { exact, twin } = &states[context];
                row.assign(&twin.as_ref().filter(|_| of_twin).unwrap_or(exact).hidden.row(step));
            }
            hidden
        };
        let hidden = gather(false);
        let [logits, twin] = [exact, twin].map(|all| &mut all[..block.len() * config.vocabulary]);
        source.write_logits(hidden.view(), false, logits)?;
        let mut drift = None;
        if block.iter().any(|position| states[position.context].twin.is_some()) {
            let rounded = gather(true);
            source.write_logits(rounded.view(), true, twin)?;
            drift = Some(match self.candle() {
                Some(candle) => candle.head.of_hidden((rounded - &hidden).view())?,
                None => Array2::default((block.len(), 0)),
            });
        }
        // Without a head, its column space is taken to be everything.
        let rank = source.head().map_or(config.vocabulary, |_| config.hidden);
        let sides =
            logits.par_chunks(config.vocabulary).zip(twin.par_chunks_mut(config.vocabulary));
        let mut expected: Vec<Expected> = (sides.zip(block).enumerate())
            .map(|(index, ((logits, twin), position))| {
                let twin =
                    drift.as_ref().map(|all| Twin { logits: twin, drift: slice(all.row(index)) });
                let (trace, row) = position.rows[0];
                let at = measured[trace][row].position(position.step);
                Expected::new(logits, twin, rank, at)
            })
            .collect();
        if !expected.iter().all(|expected| expected.spread.is_finite()) {
            return Err(Error::input(
                format!("the reference's own logits for {} are not finite", self.model.name),
                "the weights hold NaN or infinity: download or convert them again",
            ));
        }
        self.project_twin(&mut expected, errors)?;

        let mut visits = Vec::new();
        for (position, Position { step, rows, .. }) in block.iter().enumerate() {
            visits.extend(rows.iter().map(|&(trace, row)| Visit {
                position,
                trace,
                row,
                step: *step,
            }));
        }
        for visits in visits.chunks(errors.nrows()) {
            let buffers =
                errors.as_slice_mut().unwrap_or_default().par_chunks_mut(config.vocabulary);
            let steps: Vec<Step> = (visits.par_iter().zip(buffers))
                .map(|(visit, error)| self.visit(visit, &expected[visit.position], traces, error))
                .collect::<Result<_>>()?;
            let is_full = |step: &Step| step.errors.is_some() && step.sparse_errors.is_empty();
            let head = source.head().filter(|_| steps.iter().any(is_full));
            let projected =
                head.map(|it| it.of_logits(errors.slice(s![..visits.len(), ..]))).transpose()?;
            for (index, (visit, mut step)) in visits.iter().zip(steps).enumerate() {
                let row = &mut measured[visit.trace][visit.row];
                if let Some(projected) = projected.as_ref().filter(|_| is_full(&step)) {
                    self.keep_projection(slice(projected.row(index)), &mut step, row, visit.step);
                }
                let Golden { exact, twin } = &states[block[visit.position].context];
                // Without a twin, the noise is a floor that f32 engines stay far below.
                let headroom = if twin.is_some() { 1.0 } else { FLOOR_HEADROOM };
                step.near_tie = exact
                    .near_ties
                    .get(visit.step)
                    .map(|&it| NearTie { margin: headroom * it.margin, ..it });
                row.steps[visit.step] = step;
            }
        }
        Ok(())
    }

    /// Projects the twin's error exactly. Similar tokens round alike, so more of the head's own
    /// rounding falls in the head's column space than white noise would put there.
    fn project_twin(&self, expected: &mut [Expected], buffer: &mut Array2<f32>) -> Result<()> {
        let Some(head) = self.source().head() else { return Ok(()) };
        let unsure: Vec<&mut Expected> =
            expected.iter_mut().filter(|e| e.needs_projection).collect();
        let mut errors = buffer.slice_mut(s![..unsure.len(), ..]);
        for (mut row, expected) in errors.outer_iter_mut().zip(&unsure) {
            row.assign(&ArrayView1::from(expected.twin_errors));
        }
        for (row, expected) in head.of_logits(errors.view())?.outer_iter().zip(unsure) {
            expected.set_projection(slice(row));
        }
        Ok(())
    }

    fn visit(
        &self,
        visit: &Visit,
        expected: &Expected,
        traces: &[Trace],
        error: &mut [f32],
    ) -> Result<Step> {
        let (trace, config) = (&traces[visit.trace], &self.model.config);
        let row = &trace.rows[visit.row];
        let (token, scores) = match row.tokens.get(visit.step) {
            Some(&token) => (token, trace.scores.read(visit.row, visit.step)?),
            None => {
                let logit =
                    |id: &u32| expected.logits.get(*id as usize).copied().unwrap_or(f32::MIN);
                let likeliest_end = config.eos.iter().max_by(|a, b| logit(a).total_cmp(&logit(b)));
                (likeliest_end.copied().unwrap_or(0), Scores::Absent)
            }
        };
        if let Scores::Full(logits) = &scores
            && logits.len() < config.vocabulary
        {
            return Err(Error::input(
                format!(
                    "the device gave {} logits a step, but {} has {} tokens",
                    logits.len(),
                    self.model.name,
                    config.vocabulary
                ),
                "give --model the model that the device ran",
            ));
        }
        let forced = row.forced.as_ref().and_then(|tokens| tokens.get(visit.step)).copied();
        // A row that was cut off before its first token has made no pick.
        let picks =
            if row.call.was_cut && row.tokens.is_empty() { Picks::Unknown } else { row.call.picks };
        let (sampling, dtype) = (row.sampling, self.recipe.dtype);
        let observed = Observed { scores, token, forced, sampling, picks, dtype };
        Ok(Step { ends_text: config.eos.contains(&token), ..compare(expected, observed, error) })
    }

    fn keep_projection(
        &self,
        coordinates: &[f32],
        step: &mut Step,
        row: &mut Measured,
        index: usize,
    ) {
        if let Some(errors) = &mut step.errors {
            let power = dot(coordinates, coordinates) / self.model.config.vocabulary as f32;
            errors.head.error = power.sqrt().min(errors.plain.error);
        }
        if row.residuals.is_empty() {
            row.residuals = Array2::default((row.steps.len(), coordinates.len()));
        }
        for (kept, &value) in row.residuals.row_mut(index).iter_mut().zip(coordinates) {
            *kept = bf16::from_f32(value);
        }
    }
}
