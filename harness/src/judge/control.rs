//! What rows are held against: the twin, an accepted run, or the rest of their own run.
//!
//! A control only sets limits and a null. Levels stay multiples of the twin.

use std::collections::{BTreeMap, HashSet};

use rayon::prelude::*;

use super::accepted::Held;
use super::channel::{Channel, ratios};
use super::null::{self, Class, Null};
use crate::data::{ALLOWANCE, Level, Measured, Step};
use crate::support::median;

/// An accepted run can tighten the limit, but never below the twin itself by more than chance.
const TIGHTEST_ALLOWANCE: f32 = 1.1;
/// The best of many groups of rows is lucky, so each counts this many standard deviations higher.
const SELECTION_BIAS_SIGMAS: f32 = 2.5;
/// The decode steps that a fault which begins later leaves alone.
const EARLY_STEPS: usize = 8;
/// The prior weights of the error in the head's space, over all logits and at the worst one.
pub const WEIGHTS: [f32; 3] = [0.3, 0.07, 0.07];
const WEIGHT_OF_CHANGE: f32 = 0.06;
const WEIGHT_OF_TOKENS: f32 = 0.2;
/// With those, these sum to 1.
pub const WEIGHT_OF_DRAWS: f32 = 0.1;
pub const WEIGHT_OF_DIRECTION: f32 = 0.2;

pub struct Control {
    /// By row: the error that is usual for this device.
    pub levels: Vec<Level>,
    /// How many times that is still healthy, in the head's space.
    allowance: f32,
    pub null: Null,
}

impl Control {
    /// `passed_level` is that of an accepted run which needed no excuse.
    pub fn new(rows: &[Measured], levels: Vec<Level>, passed_level: Option<f32>) -> Self {
        let allowance =
            (passed_level.unwrap_or(1.0) * ALLOWANCE).clamp(TIGHTEST_ALLOWANCE, ALLOWANCE);
        let usual = median(levels.iter().map(|level| level.decode[0])).unwrap_or(1.0);
        Self { levels, allowance, null: Null::of_twin(rows, allowance * usual) }
    }

    /// For a second fault on top of an error of `level`, which varies as it does in `wrong`.
    pub fn on_top_of<'s>(
        rows: &[Measured],
        level: Level,
        wrong: impl Iterator<Item = &'s [Step]> + Clone,
    ) -> Self {
        // The level is the device's own, so it needs no allowance for rounding otherwise than the twin.
        let mut control = Self::new(rows, vec![level; rows.len()], Some(0.0));
        let Null { scatter, prompt_scatter, .. } = &mut control.null;
        let ratio = |step: &Step| Some(step.errors?.head.ratio());
        *scatter = scatter.max(null::scatter(wrong.clone(), ratio));
        // Unlike rounding, a fault's size depends much on the prompt. A second fault only raises
        // rows, so the lower half shows how much.
        let mut levels =
            Vec::from_iter(wrong.filter_map(|steps| median(steps.iter().filter_map(ratio))));
        levels.sort_by(f32::total_cmp);
        let quantile = |share: f32| {
            levels.get((share * levels.len() as f32) as usize).map_or(0.0, |it| it.ln())
        };
        *prompt_scatter = (quantile(0.5) - quantile(0.16)).min(*scatter).max(*prompt_scatter);
        control
    }

    /// As a multiple of the twin.
    pub fn limit(&self, row: usize, step: usize, channel: usize) -> f32 {
        // The accepted level was taken in the head's space, and says nothing of the others.
        let allowance = if channel == 0 { self.allowance } else { ALLOWANCE };
        allowance * self.levels[row].at(step)[channel]
    }

    /// Each with the logarithm of its prior weight. The first three are those of `Errors::channels`.
    pub fn channels(&self, rows: &[Measured], held: Option<&Held>) -> Vec<(Channel, f32)> {
        let class = |row: usize, step: usize| Class::of(&rows[row].steps[step]);
        let of_errors = |(channel, weight): (usize, f32)| {
            let heights = |(index, row)| {
                let height = |(step, ratio): (usize, Option<f32>)| {
                    Some(ratio? / self.limit(index, step, channel))
                };
                ratios(row, channel).enumerate().map(height).collect()
            };
            (
                Channel::of_errors(
                    rows.iter().enumerate().map(heights).collect(),
                    class,
                    &self.null,
                ),
                weight,
            )
        };
        let mut channels: Vec<_> = WEIGHTS.into_par_iter().enumerate().map(of_errors).collect();
        let changes = held.map(|it| Channel::of_errors(it.heights(), class, &self.null));
        channels.extend(changes.map(|it| (it, WEIGHT_OF_CHANGE)));
        let limit = |row: usize, step| ALLOWANCE * self.levels[row].of_picks(step);
        channels.push((Channel::of_tokens(rows, limit), WEIGHT_OF_TOKENS));
        // Without logits, the tokens are all that there is.
        let scale =
            if channels[0].0.is_blank() { (1.0 - WEIGHT_OF_DRAWS) / WEIGHT_OF_TOKENS } else { 1.0 };
        channels.into_iter().map(|(channel, weight)| (channel, (scale * weight).ln())).collect()
    }
}

/// The level of the best batch size or slot, since most rows may have a fault of their own.
pub fn best_level(rows: &[Measured], null: &Null) -> Option<Level> {
    let mut groups: BTreeMap<(usize, Option<usize>), Vec<&Measured>> = BTreeMap::new();
    for measured @ Measured { row, .. } in rows {
        let unpadded = (!row.is_padded()).then_some((0, None));
        let slot = row.slot_known.then_some((row.batch, Some(row.slot)));
        let keys = [(row.batch, None)].into_iter().chain(slot).chain(unpadded);
        keys.for_each(|key| groups.entry(key).or_default().push(measured));
    }
    let bound = |(members, steps): (&Vec<&Measured>, usize)| {
        let prompts: HashSet<_> = members.iter().map(|it| &it.row.prompt_tokens).collect();
        let longest = members.iter().map(|it| it.steps.len().min(steps)).max()?;
        let is_lone = members.iter().flat_map(|it| &it.steps).any(Step::is_lone);
        let of_step = null.scatter.powi(2) + if is_lone { 1.0 } else { 0.0 };
        let variance = null.prompt_scatter.powi(2) + of_step / longest as f32;
        let luck = (SELECTION_BIAS_SIGMAS * (variance / prompts.len() as f32).sqrt()).exp();
        let Level { prefill, decode } = Level::of(members, steps)?;
        let decode = decode.map(|it| it * luck);
        // A row has only one prefill, which is too few to hold others to.
        Some(Level { prefill: std::array::from_fn(|at| prefill[at].max(decode[at])), decode })
    };
    let windows = groups.values().flat_map(|it| [(it, EARLY_STEPS + 1), (it, usize::MAX)]);
    windows.filter_map(bound).min_by(|a, b| a.decode[0].total_cmp(&b.decode[0]))
}
