//! Finds the block at which an error enters, with no hypothesis about the fault.
//!
//! Most damage destroys part of a block's output, so the error holds some of the effect of a gain
//! there. The error is regressed on all blocks' gains at once, and a block counts for what it
//! explains that no other can.

use std::rc::Rc;

use super::confirm::Rule;
use super::edits::tensors::gained;
use super::explanation::Explanation;
use super::fit::{Effect, Probe};
use super::probes::{Depth, Probes};
use super::regression::{Regression, Weighting};
use super::replay::Replayer;
use super::winner::Found;
use crate::data::outline::{enclosing, in_any_layer};
use crate::data::{Outline, Part};
use crate::support::Result;

const GAIN: f32 = 0.5;
/// A slope, an ablation and a reversal span more of a block's possible damage than one gain does.
const FINER_GAINS: [f32; 3] = [0.9, 0.0, -1.0];
const FINALISTS: usize = 4;
/// Two modules whose gains have this cosine are one to the logits, as `v_proj` and `o_proj` are.
const SAME: f32 = 0.999;
/// How many times any rival's share a block's must be on the testing prompts, and in the survey.
const MARGIN: f32 = 2.5;
/// Gross damage is somewhat like any gain, and any error of the context like one in all attention.
const WIDE_MARGIN: f32 = 5.0;
const SURVEY_MARGIN: f32 = 1.8;
/// A wider lead in the survey lowers the margin on the testing prompts, by at most this factor.
const MOST_CREDIT: f32 = 1.5;
/// The least share of the error, as a cosine, and in standard deviations of chance.
const LEAST_SHARE: f32 = 0.12;
const LEAST_SIGMAS: f32 = 7.0;

/// A module whose gain has an effect of its own.
pub struct Lever<'a> {
    pub part: &'a Part,
    /// The smallest module that holds every part with the same effect.
    pub module: String,
}

pub struct Survey<'a> {
    outline: &'a Outline,
    pub levers: Vec<Lever<'a>>,
    /// Blocks with their own share of the error, the largest first.
    pub ranking: Vec<(&'a [Part], f32)>,
    /// The share of the error's power that all gains explain together.
    pub explained: f32,
}

/// Each of `gains` is on one module, in one layer or in all.
fn effects_of(
    replayer: &mut Replayer,
    all: &Probes,
    probes: &[Probe],
    gains: &[(Vec<&Part>, f32)],
) -> Result<Option<Vec<Vec<Effect>>>> {
    let (outline, start) = (replayer.reference.outline()?, all.start());
    let explain = |(parts, gain): &(Vec<&Part>, f32)| {
        let edited = Rc::new(gained(outline, parts, *gain));
        move |probe: &Probe| Explanation::Edit(edited.clone(), start(probe.stretch()))
    };
    replayer.effects_on(probes, &Vec::from_iter(gains.iter().map(explain)))
}

/// Each kind of module that needs a gain, with the name of all that act as it does. They are
/// compared in the last layer that has them, which costs least.
fn kinds_of_lever(replayer: &mut Replayer, all: &Probes) -> Result<Option<Vec<(String, String)>>> {
    let (outline, probe) = (replayer.reference.outline()?, all.choosing(1, Depth::Fit));
    // A gain on the norm before a block is one on the matrices that read it.
    let parts = outline
        .blocks()
        .flat_map(|parts| &parts[usize::from(parts.len() > 1 && parts[0].is_norm())..]);
    let is_last =
        |part: &&Part| outline.peers(part).last().is_some_and(|last| last.name == part.name);
    let parts = Vec::from_iter(
        parts.filter(|part| part.layer.is_some() || !part.is_norm()).filter(is_last),
    );
    let gains = Vec::from_iter(parts.iter().map(|&part| (vec![part], GAIN)));
    let Some(effects) = effects_of(replayer, all, &probe, &gains)? else { return Ok(None) };
    let flat = Vec::from_iter(effects.iter().map(|it| ndarray::Array1::from(it[0].concat())));
    let power = |at: usize| flat[at].dot(&flat[at]);
    let in_block = |at: usize| {
        (0..parts.len()).filter({
            let parts = &parts;
            move |&other| parts[other].block == parts[at].block
        })
    };
    let mut kinds = Vec::new();
    for at in 0..parts.len() {
        let same = Vec::from_iter(in_block(at).filter(|&other| {
            flat[at].dot(&flat[other]) >= SAME * (power(at) * power(other)).sqrt()
        }));
        // A norm after a matrix undoes its gain.
        if same.first() == Some(&at) && in_block(at).all(|other| power(at) > 1e-4 * power(other)) {
            let module = enclosing(same.iter().map(|&other| &*parts[other].name));
            kinds.push((in_any_layer(&parts[at].name), module));
        }
    }
    Ok(Some(kinds))
}

impl<'a> Survey<'a> {
    /// None if the budget does not allow it.
    pub fn new(replayer: &mut Replayer<'a>, all: &Probes) -> Result<Option<Self>> {
        let (outline, probes) =
            (replayer.reference.outline()?, all.choosing(usize::MAX, Depth::Share));
        let Some(kinds) = kinds_of_lever(replayer, all)? else { return Ok(None) };
        let lever = |part: &'a Part| {
            let (_, module) = kinds.iter().find(|kind| kind.0 == in_any_layer(&part.name))?;
            let module = part
                .layer
                .map_or(module.clone(), |layer| crate::data::outline::in_layer(module, layer));
            Some(Lever { part, module })
        };
        let levers = Vec::from_iter(outline.parts.iter().filter_map(lever));
        let gains = Vec::from_iter(levers.iter().map(|lever| (vec![lever.part], GAIN)));
        let Some(effects) = effects_of(replayer, all, &probes, &gains)? else { return Ok(None) };
        let Some(flat) = replayer.effects_on(&probes, &[|_: &Probe| Explanation::NoHead])? else {
            return Ok(None);
        };

        let blocks = Vec::from_iter(outline.blocks());
        let block_of =
            |lever: &Lever| blocks.iter().position(|parts| parts[0].block == lever.part.block);
        let groups = Vec::from_iter(levers.iter().map(block_of).chain([None]));
        let effects = Vec::from_iter(effects.iter().chain(&flat).map(Vec::as_slice));
        let regression = Regression::new(&probes, &effects, Weighting::Directions);
        let mut ranking =
            Vec::from_iter(blocks.iter().copied().zip(regression.own_shares(&groups)));
        ranking.sort_by(|a, b| b.1.total_cmp(&a.1));
        let explained = regression.solve(&Vec::from_iter(0..effects.len())).1;
        Ok((ranking.len() > 1).then_some(Self { outline, levers, ranking, explained }))
    }

    fn found(&self, summary: String, block: &str, reason: String) -> Found {
        Found {
            kind: None,
            explanation: None,
            location: Some(self.outline.location(summary, Some(block))),
            reason,
        }
    }

    /// The layer of the block that stands out, if one does.
    pub fn layer(&self) -> Option<usize> {
        self.ranking[0].0[0].layer.filter(|_| self.has_a_leader())
    }

    fn has_a_leader(&self) -> bool {
        self.ranking[0].1 > SURVEY_MARGIN * self.ranking[1].1
    }

    /// How many blocks of the leader's kind follow it far above all others, as under a fault in every layer.
    fn followers(&self) -> usize {
        let kind = |parts: &[Part]| in_any_layer(&parts[0].block);
        let other = self.ranking.iter().find(|it| kind(it.0) != kind(self.ranking[0].0));
        let least = other.map_or(0.0, |it| SURVEY_MARGIN * it.1);
        self.ranking[1..].iter().take_while(|it| it.1 > least).count()
    }

    fn finer_gains(&self, parts: &'a [Part]) -> impl Iterator<Item = (&'a Part, f32)> {
        let is_lever = |part: &Part| self.levers.iter().any(|lever| lever.part.name == part.name);
        let gains = move |part: &'a Part| {
            let count =
                if is_lever(part) { FINER_GAINS.len() } else { usize::from(part.is_norm()) };
            FINER_GAINS[..count].iter().map(move |&gain| (part, gain))
        };
        parts.iter().flat_map(gains)
    }

    /// The leading block, if it also beats its nearest rivals on the testing prompts.
    pub fn block(&self, replayer: &mut Replayer, rule: &mut Rule) -> Result<Option<Found>> {
        if !self.has_a_leader() || self.followers() > 1 {
            return Ok(None);
        }
        let mut places = Vec::new();
        for (parts, _) in self.ranking.iter().take(FINALISTS) {
            places.push(Vec::from_iter(
                self.finer_gains(parts).map(|(part, gain)| (vec![part], gain)),
            ));
        }
        // A fault in every layer shows most in the layer that the logits are most sensitive to.
        let leader = self.levers.iter().filter(|it| it.part.block == self.ranking[0].0[0].block);
        let others = |lever: &Lever| {
            Vec::from_iter(self.outline.peers(lever.part).filter(|it| it.name != lever.part.name))
        };
        places
            .push(leader.map(|lever| (others(lever), 0.7)).filter(|it| !it.0.is_empty()).collect());
        let name = &self.ranking[0].0[0].block;
        let credit = (self.ranking[0].1 / self.ranking[1].1 / SURVEY_MARGIN).min(MOST_CREDIT);
        let credit = if self.followers() == 0 { credit } else { 1.0 };
        let margin = if rule.probes.is_gross { WIDE_MARGIN } else { MARGIN / credit };
        let Some(reason) = test(replayer, rule, &places, name, margin)? else {
            return Ok(None);
        };
        Ok(Some(self.found(format!("The error enters at `{name}`."), name, reason)))
    }

    /// One kind of block in every layer, if it beats the other kinds on the testing prompts.
    pub fn kind_of_block(&self, replayer: &mut Replayer, rule: &mut Rule) -> Result<Option<Found>> {
        let kind = |parts: &[Part]| in_any_layer(&parts[0].block);
        let name = kind(self.ranking[0].0);
        let mut leaders = self.ranking.iter().take(2);
        if !leaders.all(|it| kind(it.0) == name) || self.ranking[1].1 * MARGIN < self.ranking[0].1 {
            return Ok(None);
        }
        let mut places: Vec<(String, Vec<_>)> = Vec::new();
        for (rank, (parts, _)) in self.ranking.iter().enumerate() {
            if places.iter().all(|place| place.0 != kind(parts)) {
                let everywhere = |(part, gain): (&Part, f32)| {
                    (Vec::from_iter(self.outline.peers(part)), (1.0 + gain) / 2.0)
                };
                places.push((kind(parts), self.finer_gains(parts).map(everywhere).collect()));
            }
            let own =
                places.iter_mut().filter(|place| place.0 == kind(parts) && rank < 2 * FINALISTS);
            own.for_each(|place| {
                place.1.extend(self.finer_gains(parts).map(|(part, gain)| (vec![part], gain)))
            });
        }
        let places = Vec::from_iter(places.into_iter().map(|place| place.1));
        let Some(reason) = test(replayer, rule, &places, &name, WIDE_MARGIN)? else {
            return Ok(None);
        };
        Ok(Some(self.found(
            format!("The error enters at `{name}`, in several layers."),
            &name,
            reason,
        )))
    }
}

/// The evidence for the first of `places`, if it stands. Each place is a few gains.
fn test(
    replayer: &mut Replayer,
    rule: &mut Rule,
    places: &[Vec<(Vec<&Part>, f32)>],
    name: &str,
    margin: f32,
) -> Result<Option<String>> {
    let probes = rule.probes.testing(Depth::Share);
    let Some(effects) = effects_of(replayer, rule.probes, &probes, &places.concat())? else {
        return Ok(None);
    };
    let Some(decoys) = rule.decoys(replayer, &probes)? else { return Ok(None) };
    let groups = places.iter().enumerate().flat_map(|(at, gains)| vec![Some(at); gains.len()]);
    let groups =
        Vec::from_iter(groups.chain(vec![Some(places.len()); decoys.len() - 1]).chain([None]));
    let effects = Vec::from_iter(effects.iter().chain(&decoys).map(Vec::as_slice));
    let regression = Regression::new(&probes, &effects, Weighting::Directions);
    let shares = regression.own_shares(&groups);
    let (own, rival) = (shares[0], shares[1..].iter().copied().fold(0.0, f32::max));
    let least = LEAST_SHARE.max(LEAST_SIGMAS / (regression.size as f32).sqrt());
    Ok((own >= least && own > margin * rival).then(|| {
        format!(
            "On steps that it was not chosen on, the error holds the effect of a gain at `{name}` \
             (cosine {own:.2}), and at no other place more than random damage does ({rival:.2})."
        )
    }))
}
