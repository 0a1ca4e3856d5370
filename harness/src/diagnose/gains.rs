//! Fits the gains of several modules together, as when one scale serves two fused matrices.

use std::rc::Rc;

use super::edits::{Edited, Place, about};
use super::explanation::Explanation;
use super::fit::Probe;
use super::probes::{Depth, Probes};
use super::regression::{Regression, Weighting};
use super::replay::Replayer;
use super::survey::{Lever, Survey};
use crate::data::Outline;
use crate::support::{Result, words};

const MOST_BLOCKS: usize = 4;
/// The share of the error, as a cosine, from which a block's gains are fitted.
const LEAST_SHARE: f32 = 0.08;
const NEWTON_STEPS: usize = 6;
/// Of a gain's logarithm: the step for its slope, and the size below which it is dropped.
const NUDGE: f32 = 0.05;
const NEGLIGIBLE: f32 = 0.03;

/// Gauss-Newton steps on all modules of the leading blocks. None unless it takes several.
pub fn several(replayer: &mut Replayer, all: &Probes, survey: &Survey) -> Result<Option<Edited>> {
    let (probes, start) = (all.choosing(2, Depth::Fit), all.start());
    let blocks = survey.ranking.iter().take(MOST_BLOCKS).filter(|it| it.1 > LEAST_SHARE);
    let levers = blocks
        .flat_map(|(parts, _)| survey.levers.iter().filter(|it| it.part.block == parts[0].block));
    let mut gains = Vec::from_iter(levers.map(|lever| (lever, 0.0)));
    for step in 0..NEWTON_STEPS {
        if gains.len() < 2 {
            return Ok(None);
        }
        let nudged = |nudged: Option<usize>| {
            let mut own = gains.clone();
            nudged.into_iter().for_each(|at| own[at].1 += NUDGE);
            let edited = Rc::new(edited(&own));
            move |probe: &Probe| Explanation::Edit(edited.clone(), start(probe.stretch()))
        };
        let wanted = Vec::from_iter((0..gains.len()).map(Some).chain([None]).map(nudged));
        let Some(mut slopes) = replayer.effects_on(&probes, &wanted)? else { return Ok(None) };
        let here = slopes.remove(gains.len());
        for (slope, here) in slopes.iter_mut().flat_map(|it| it.iter_mut().zip(&here)) {
            slope
                .iter_mut()
                .flatten()
                .zip(here.iter().flatten())
                .for_each(|(slope, here)| *slope -= here);
        }
        let left =
            Vec::from_iter(probes.iter().zip(&here).map(|(probe, effect)| probe.minus(effect)));
        let regression = Regression::new(
            &left,
            &Vec::from_iter(slopes.iter().map(Vec::as_slice)),
            Weighting::ByError,
        );
        let (moves, _) = regression.solve(&Vec::from_iter(0..gains.len()));
        gains.iter_mut().zip(moves).for_each(|(gain, by)| gain.1 += (NUDGE * by).clamp(-0.7, 0.7));
        gains.retain(|gain| 2 * step < NEWTON_STEPS || gain.1.abs() > NEGLIGIBLE);
    }
    Ok((gains.len() > 1).then(|| edited(&gains)))
}

/// The first of `gains` is in the leading block, so it is the location.
fn edited(gains: &[(&Lever, f32)]) -> Edited {
    let each =
        |(lever, log): &(&Lever, f32)| format!("`{}` by {}", lever.module, about(log.exp().into()));
    Edited {
        edit: Outline::gains(gains.iter().map(|(lever, log)| (lever.part, log.exp()))),
        words: format!("outputs were multiplied: {}", words::list(gains.iter().map(each))),
        kind: None,
        place: Place { module: Some(gains[0].0.module.clone()), ..Place::of(&[gains[0].0.part]) },
    }
}
