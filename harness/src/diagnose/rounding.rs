//! Replays coarser numerics, to recognise a uniform error as rounding that was not declared.
//!
//! Weights round the same way on any device, so their effect has the error's direction. Other
//! rounding is chaotic, and among so many candidates one matches any bug in size, which shows nothing.

use std::collections::HashSet;

use ndarray::{Array2, Axis};

use super::confirm::Rule;
use super::fit::{Effect, Probe, centred};
use super::probes::Depth;
use super::replay::Replayer;
use crate::data::{
    Declared, Diagnosis, Dtype, Measured, Modules, PRESETS, Quant, ROUNDING, Recipe,
};
use crate::reference::decoder::{Decoder, Sequence};
use crate::reference::source::Candle;
use crate::support::{Result, Silent, escape, kernels::dot, median, words};

/// About what it all takes from the budget, in tokens.
const COST: u64 = 2000;
const ROWS: usize = 4;
const STEPS: usize = 16;
/// Each candidate is a pass over all the weights, so a large model gets fewer.
const WEIGHT_BYTES_TO_READ: u64 = 2 << 40;
/// The cosine at which numerics are the error, and at which their weights are part of it.
const CONFIRMED: f32 = 0.6;
const PART: f32 = 0.2;
/// How far the cosine may fall with more rounding, before that counts as a match in size alone.
const COSINE_SLACK: f32 = 0.03;
/// The levels that a device may have under numerics that are named.
const FITTING: std::ops::Range<f32> = 0.76..1.22;

/// The commonest first.
const WEIGHTS: &str = "int8 int8:tensor fp8 fp8:tensor int4:32 int4:128 uint4:128 uint4:32 bfp8 int8:32 fp8:128x128 \
    mxfp4 nvfp4 q4_0 uint8:tensor fp8-240 fp8-240:tensor mxfp8 fp8-e5m2 bfp4 int4 tf32 bf16";
const ACTIVATIONS: &str =
    "int8 fp8 uint8:tensor int8:32 uint8 int8:tensor fp8:128 mxfp8 bfp8 mxfp4 nvfp4 tf32 bf16";
const CACHES: &str = "int8:32 fp8:none int8 bfp8 fp8-e5m2:none q4_0";

#[derive(Clone, Copy)]
struct Trial {
    recipe: Recipe,
    /// The error as a multiple of this twin's, in decode and in the prefill.
    level: f32,
    prefill_level: f32,
    cosine: f32,
}

impl Trial {
    /// The error holds this twin's whole effect, and perhaps more.
    fn is_part(&self) -> bool {
        self.cosine > PART && (0.6..1.5).contains(&(self.cosine * self.level))
    }

    fn misfit(&self) -> f32 {
        (self.level / 0.95).ln().abs() + 0.2 * self.prefill_level.max(0.5).ln().abs()
            - 2.0 * self.cosine.max(0.0)
    }
}

struct Bench<'a> {
    reference: &'a Candle<'a>,
    rows: &'a [Measured],
    probes: Vec<Probe>,
    contexts: Vec<Vec<u32>>,
    exact: Vec<Array2<f32>>,
    trials: Vec<Trial>,
}

/// None unless the error has the direction of some numerics. Only confirmed ones come with flags.
pub fn recognise(replayer: &mut Replayer, rule: &mut Rule) -> Result<Option<Diagnosis>> {
    let Some(reference) = replayer.reference.candle().filter(|_| replayer.spend(COST)) else {
        return Ok(None);
    };
    replayer.progress.begin("Replaying coarser numerics on the reference", 0);
    let probes = rule.probes;
    let claimed = reference.recipe;
    let mut bench =
        Bench::new(reference, replayer.rows, probes.choosing(usize::MAX, Depth::Share))?;
    let formats = |names: &'static str| names.split_whitespace().map(Quant::named);
    let with_weights = |format| Recipe { weights: Some(format), ..claimed };
    // One candidate tells how far this model magnifies rounding, which rules many others out.
    let Some(first) = bench.replay(&reference.exact.apart(), with_weights(Quant::INT8))? else {
        return Ok(None);
    };
    let observed = first.level * first.recipe.coarseness();
    let is_possible = |recipe: &Recipe| recipe.coarseness() < 3.0 * observed;

    let presets = PRESETS.iter().filter_map(|(name, _)| Declared::load(name).ok());
    let presets = presets.map(|preset| Recipe {
        dtype: claimed.dtype,
        tp: claimed.tp,
        ..preset.over(claimed)
    });
    let dtypes = [Dtype::Bf16, Dtype::F16].map(|dtype| Recipe { dtype, ..claimed });
    let coarser = formats(WEIGHTS)
        .map(with_weights)
        .chain(presets)
        .filter(|it| it.coarseness() > observed / 40.0);
    for recipe in dtypes.into_iter().chain(coarser).filter(is_possible) {
        bench.replay(&reference.exact.apart(), recipe)?;
        replayer.progress.advance(1);
    }
    let parts = bench.trials.iter().filter(|trial| trial.is_part());
    let part = parts.max_by(|a, b| a.cosine.total_cmp(&b.cosine)).copied();
    let Some(part) = part else { return Ok(None) };
    let testing = Bench::new(reference, replayer.rows, probes.testing(Depth::Share))?;
    let effects = testing.effects(&reference.exact.apart(), part.recipe)?;
    // Gross damage of any origin is somewhat like coarse weights.
    let holds = testing.trial(part.recipe, &effects).is_some_and(|it| it.is_part());
    if !holds || !rule.has_own_share(replayer, &testing.probes, &effects)? {
        return Ok(None);
    }
    if part.level > 1.1 {
        let (base, decoder) = (part.recipe, reference.exact.apart());
        let activations = formats(ACTIVATIONS).map(|it| Recipe { activations: Some(it), ..base });
        let caches = formats(CACHES).map(|it| Recipe { cache: Some(it), ..base });
        let sums = [16, 64].map(|shards| Recipe { tp: Some(shards), ..base });
        let others =
            [Recipe { stochastic_rounding: true, ..base }, Recipe { dtype: Dtype::Bf16, ..base }];
        // Those change the error by at most about half.
        let others = sums.into_iter().chain(others).filter(|_| observed < 8.0 * base.coarseness());
        for recipe in caches.chain(activations).chain(others).filter(is_possible) {
            bench.replay(&decoder, recipe)?;
            replayer.progress.advance(1);
        }
    }

    // Rounding that the device lacks adds an error of its own, which lowers the cosine.
    let is_confirmed = |it: &&Trial| {
        FITTING.contains(&it.level) && it.cosine >= CONFIRMED.max(part.cosine - COSINE_SLACK)
    };
    let confirmed = bench.trials.iter().filter(is_confirmed).filter(|it| it.recipe != claimed);
    let chosen = confirmed.min_by(|a, b| a.misfit().total_cmp(&b.misfit())).map(|it| it.recipe);
    let test = |recipe| {
        Result::<_>::Ok(testing.trial(recipe, &testing.effects(&reference.exact.apart(), recipe)?))
    };
    let tested = chosen.map(test).transpose()?.flatten();
    let Some(Trial { recipe, level, cosine, .. }) =
        tested.filter(|it| FITTING.contains(&it.level) && it.cosine >= CONFIRMED - COSINE_SLACK)
    else {
        let reason = format!(
            "Part of the error is that of {} (cosine {:.2}). Nothing that was tried explains the rest.",
            part.recipe, part.cosine
        );
        let is_news = part.recipe.weights != claimed.weights;
        return Ok(is_news.then(|| Diagnosis { reason: Some(reason), ..Diagnosis::default() }));
    };
    let (flags, level) = (recipe.flags(&claimed), words::level(level));
    let copy = escape::shell_command(&flags);
    // A cache has a cause of its own, and a rule of its own for confirming it.
    let is_cache = Recipe { cache: claimed.cache, ..recipe } == claimed;
    Ok((!is_cache).then(|| Diagnosis {
        cause: Some(ROUNDING),
        reason: Some(format!(
            "The reference in {recipe} errs in the same direction (cosine {cosine:.2}), and the device's error is {level} as large."
        )),
        advice: Some(format!("If the device is meant to round so, declare it: {copy}")),
        declare: flags,
        ..Diagnosis::default()
    }))
}

/// The part of the twin's error that is left without its quantised weights.
pub fn varying_share(reference: &Candle, rows: &[Measured]) -> Result<f32> {
    let recipe = reference.recipe;
    if recipe.weights.is_none() && recipe.modules.is_empty() {
        return Ok(1.0);
    }
    let mut bench =
        Bench::new(reference, rows, short_rows(rows, reference.model.config.vocabulary))?;
    let without = Recipe { weights: None, modules: Modules::default(), ..recipe };
    let (whole, rest) = (
        bench.replay(&reference.exact.apart(), recipe)?,
        bench.replay(&reference.exact.apart(), without)?,
    );
    Ok(whole.zip(rest).map_or(1.0, |(whole, rest)| (whole.level / rest.level).min(1.0)))
}

/// With different prompts.
fn short_rows(rows: &[Measured], vocabulary: usize) -> Vec<Probe> {
    let mut order = Vec::from_iter(0..rows.len());
    order.sort_by_key(|&row| (rows[row].position(0) < 3, rows[row].position(0) / 48));
    let mut prompts = HashSet::new();
    let distinct = order.into_iter().filter(|&row| prompts.insert(&rows[row].row.prompt_tokens));
    let probe = |row: usize| Probe::new(rows, row, 0, STEPS.min(rows[row].row.steps()), vocabulary);
    distinct.map(probe).filter(Probe::shows_fault).take(ROWS).collect()
}

impl<'a> Bench<'a> {
    fn new(reference: &'a Candle<'a>, rows: &'a [Measured], probes: Vec<Probe>) -> Result<Self> {
        let context =
            |it: &Probe| rows[it.row].row.context()[..rows[it.row].position(it.steps) - 1].to_vec();
        let contexts = probes.iter().map(context).collect();
        let mut bench =
            Self { reference, rows, probes, contexts, exact: Vec::new(), trials: Vec::new() };
        bench.exact = bench.logits(&reference.exact)?;
        Ok(bench)
    }

    fn logits(&self, decoder: &Decoder) -> Result<Vec<Array2<f32>>> {
        let rows = self.probes.iter().zip(&self.contexts);
        let rows = rows.map(|(probe, tokens)| Sequence {
            tokens,
            prompt_len: self.rows[probe.row].position(0),
        });
        let scored = decoder.score(&rows.collect::<Vec<_>>(), &Silent)?;
        let mut hidden = Array2::zeros((0, decoder.width()));
        scored.iter().for_each(|row| _ = hidden.append(Axis(0), row.hidden.view()));
        let (logits, mut end) = (decoder.logits(hidden.view())?, 0);
        let own = |probe: &Probe| {
            end += probe.steps;
            logits.slice_axis(Axis(0), (end - probe.steps..end).into()).to_owned()
        };
        Ok(self.probes.iter().map(own).collect())
    }

    /// None if `recipe` was tried, or nothing can be compared or afforded.
    fn replay(&mut self, decoder: &Decoder, recipe: Recipe) -> Result<Option<Trial>> {
        let config = &self.reference.model.config;
        // A dense layer has about 12 squares of its width, of 2 bytes each.
        let spent = (self.trials.len() * config.layers * 24 * config.hidden.pow(2)) as u64;
        if self.probes.is_empty()
            || spent > WEIGHT_BYTES_TO_READ
            || self.trials.iter().any(|it| it.recipe == recipe)
        {
            return Ok(None);
        }
        let trial = self.trial(recipe, &self.effects(decoder, recipe)?);
        self.trials.extend(trial);
        Ok(trial)
    }

    fn effects(&self, decoder: &Decoder, recipe: Recipe) -> Result<Vec<Effect>> {
        let (decoder, mut effects) = (decoder.with_recipe(recipe), Vec::new());
        for ((probe, exact), twin) in
            self.probes.iter().zip(&self.exact).zip(self.logits(&decoder)?)
        {
            let mut errors = twin - exact;
            errors.outer_iter_mut().for_each(|mut step| step -= step.mean().unwrap_or(0.0));
            let projected = self.reference.head.of_logits(errors.view())?;
            let of_step = |step: usize| match &self.rows[probe.row].steps[step].sparse_errors[..] {
                [] => projected.row(step).to_vec(),
                ids => centred(ids.iter().map(|it| errors[[step, it.0 as usize]]).collect()),
            };
            effects.push((0..probe.steps).map(of_step).collect());
        }
        Ok(effects)
    }

    fn trial(&self, recipe: Recipe, effects: &[Effect]) -> Option<Trial> {
        // Each step's index, level and cosine.
        let mut steps = Vec::new();
        for (probe, effect) in self.probes.iter().zip(effects) {
            for seen in probe.seen.iter().filter(|seen| seen.step >= probe.held_out) {
                let (effect, error) = (&effect[seen.step], &seen.error);
                let power = dot(effect, effect);
                steps.push((
                    seen.step,
                    (seen.power / power).sqrt(),
                    dot(effect, error) / (seen.power * power).sqrt(),
                ));
            }
        }
        steps.retain(|(_, level, cosine)| level.is_finite() && cosine.is_finite());
        let levels = |is_prefill: bool| {
            median(steps.iter().filter(|it| (it.0 == 0) == is_prefill).map(|it| it.1))
        };
        let (level, cosine) =
            (levels(false).or(levels(true))?, median(steps.iter().map(|it| it.2))?);
        Some(Trial { recipe, level, prefill_level: levels(true).unwrap_or(level), cosine })
    }
}
