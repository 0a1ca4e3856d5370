//! The one rule of confirmation. An explanation that was chosen on some prompts is tested on others.
//!
//! There it must leave only rounding. If it can match only in part, as chaotic rounding and a
//! block's gains do, it must beat decoys of the error's size by a clear margin.

use std::rc::Rc;

use super::edits::tensors::decoy;
use super::explanation::{Explanation, Replay};
use super::fit::{Effect, Fit, MOST, Probe};
use super::probes::{Depth, Probes};
use super::regression::{Regression, Weighting};
use super::replay::Replayer;
use super::trial::{Tested, Trial};
use crate::data::Scope;
use crate::reference::fault::Hypothesis;
use crate::support::{Result, median};

const DECOYS: u64 = 3;
/// How many times what the decoys alone explain an effect alone must.
const MARGIN: f32 = 2.5;
/// An edit that leaves less than this share of the error may only have magnified rounding.
const NEARLY: f32 = 0.5;
/// The cosine from which an edit that leaves more than rounding is still much like the fault.
const LIKE: f32 = 0.95;

#[derive(Default)]
pub struct Confirmation {
    /// Those that bear the explanation out. With none, it does not stand.
    pub fits: Vec<Fit>,
    /// An edit repeats nearly all of the error, but leaves more than its own rounding.
    pub is_rough: bool,
}

pub struct Rule<'p, 'a> {
    pub probes: &'p Probes<'a>,
    scope: Scope,
    /// The decoys' strength, once it has been fitted to the error.
    strength: Option<f32>,
}

impl<'p, 'a> Rule<'p, 'a> {
    pub fn new(probes: &'p Probes<'a>, scope: Scope) -> Self {
        Self { probes, scope, strength: None }
    }

    pub fn confirms(
        &mut self,
        replayer: &mut Replayer,
        chosen: &Trial,
        tested: &Trial,
        testing: &[Probe],
    ) -> Result<Confirmation> {
        // A fault that passes between rows has no size to fit, and may have spoiled the other rows' sources.
        let is_striking = |it: &&Tested| {
            it.explanation.is(Hypothesis::involves_others) && it.explains() && it.fit.is_striking()
        };
        let striking =
            Vec::from_iter(tested.each().chain(chosen.each()).filter(is_striking).map(|it| it.fit));
        let striking = Confirmation { fits: striking, is_rough: false };
        let (mut borne, mut exact) = (Vec::new(), 0);
        for (probe, own) in testing.iter().zip(&tested.best) {
            let Some(own) = own else { continue };
            let is_exact = self.leaves_rounding(replayer, probe, own)?;
            exact += usize::from(is_exact);
            if is_exact || own.fit.is_whole() && own.fit.cosine >= LIKE {
                borne.push((probe, own));
            }
        }
        // A uniform error is no random noise: any gross damage is somewhat like it.
        let left = median(borne.iter().map(|(_, it)| it.fit.ratios[1] / it.fit.ratios[0]));
        let is_plain = borne.iter().any(|(_, it)| it.fit.is_striking());
        let is_most = 2 * borne.len() + usize::from(is_plain) > testing.len();
        if !is_most || self.scope == Scope::Local && left > Some(MOST) {
            return Ok(striking);
        }
        let is_whole = left < Some(MOST) && borne.iter().all(|(_, it)| it.fit.is_whole());
        let stands = is_plain || is_whole || self.beats_decoys(replayer, &borne)?;
        let fits = borne.iter().map(|it| it.1.fit).collect();
        Ok(if stands { Confirmation { fits, is_rough: 2 * exact < borne.len() } } else { striking })
    }

    /// An edit is the device's computation exactly or not at all, so the twin under it tells what may be left.
    fn leaves_rounding(
        &self,
        replayer: &mut Replayer,
        probe: &Probe,
        own: &Tested,
    ) -> Result<bool> {
        let Tested { explanation, effect, fit } = own;
        if explanation.edited().is_none()
            || own.explains()
            || fit.ratios[1] > NEARLY * fit.ratios[0]
        {
            return Ok(own.explains());
        }
        let twin =
            Replay { of_twin: true, ..Replay::new(probe.row, probe.steps, explanation.clone()) };
        let twin = replayer.paid_effects(&[twin])?.into_iter().flatten().next();
        Ok(twin.is_some_and(|twin| probe.with_noise_between(effect, &twin).fit(effect).is_exact()))
    }

    pub fn beats_decoys(
        &mut self,
        replayer: &mut Replayer,
        tested: &[(&Probe, &Tested)],
    ) -> Result<bool> {
        let probes = Vec::from_iter(tested.iter().map(|(probe, it)| probe.up_to(it.effect.len())));
        self.has_own_share(
            replayer,
            &probes,
            &Vec::from_iter(tested.iter().map(|it| it.1.effect.clone())),
        )
    }

    /// Whether `effect`, which has one for each probe, explains much that the decoys cannot.
    pub fn has_own_share(
        &mut self,
        replayer: &mut Replayer,
        probes: &[Probe],
        effect: &[Effect],
    ) -> Result<bool> {
        let Some(decoys) = self.decoys(replayer, probes)? else { return Ok(false) };
        let effects = Vec::from_iter([effect].into_iter().chain(decoys.iter().map(Vec::as_slice)));
        let groups = Vec::from_iter((0..effects.len()).map(|at| Some(at.min(1))));
        let shares = Regression::new(probes, &effects, Weighting::Directions).own_shares(&groups);
        Ok(shares[0] > MARGIN * shares[1])
    }

    /// The effects of random damage of the error's size, and last of a flattening of the logits,
    /// which all gross damage shares. None if the budget is spent.
    pub fn decoys(
        &mut self,
        replayer: &mut Replayer,
        probes: &[Probe],
    ) -> Result<Option<Vec<Vec<Effect>>>> {
        let (outline, start) = (replayer.reference.outline()?, self.probes.start());
        let of = |seed: u64, strength: f32| {
            let edited = Rc::new(decoy(outline, seed, strength));
            move |probe: &Probe| Explanation::Edit(edited.clone(), start(probe.stretch()))
        };
        let (first, mut strength) =
            (self.probes.choosing(1, Depth::Fit), self.strength.unwrap_or(0.05));
        for _ in 0..if self.strength.is_some() { 0 } else { 2 } {
            let Some(effects) = replayer.effects_on(&first, &[of(0, strength)])? else {
                return Ok(None);
            };
            let size = first[0].fit(&effects[0][0]).size;
            strength = if size.is_normal() { (strength / size).min(1.5) } else { strength };
        }
        self.strength = Some(strength);
        let decoys = replayer
            .effects_on(probes, &Vec::from_iter((0..DECOYS).map(|seed| of(seed, strength))))?;
        let flat = replayer.effects_on(probes, &[|_: &Probe| Explanation::NoHead])?;
        Ok(decoys.zip(flat).map(|(decoys, flat)| [decoys, flat].concat()))
    }
}
