//! Fits the size of each suspect that has one, and picks those that are worth testing.

use std::collections::HashSet;

use super::fit::{Probe, RELATED};
use super::replay::Replayer;
use super::suspects::Suspect;
use super::trial::{Asked, Tally, Tested, Trial, try_out};
use crate::reference::fault::Hypothesis;
use crate::support::Result;

/// Suspects that go on to fitting, and then to the testing prompts.
const FINALISTS: usize = 5;
const FITTING_ROUNDS: usize = 4;
/// The cosine that a suspect needs to be fitted once another has explained the rows.
const RIVALLING: f32 = 0.5;
/// The cosine that an edit needs to be tested.
const NEAR: f32 = 0.7;

/// Tries each of `asked`, and then better sizes for those that point the right way.
pub fn fit(
    replayer: &mut Replayer,
    suspects: &[Suspect],
    asked: &[Asked],
    probes: &[Probe],
    tally: &mut Tally,
) -> Result<Vec<Trial>> {
    let mut trials = try_out(replayer, suspects, asked, probes, tally)?;
    trials.retain(|trial| trial.each().next().is_some());
    let least = if trials.iter().any(Trial::is_decisive) { RIVALLING } else { RELATED };
    let is_open = |it: &&Trial| !suspects[it.suspect].sizes.is_empty() && it.cosine() >= least;
    let fitted = leaders(trials.iter().filter(is_open), |trial| -trial.cosine());
    let fitted = Vec::from_iter(fitted.iter().map(|trial| trial.suspect));
    for _ in 0..FITTING_ROUNDS {
        let next = |&suspect: &usize| Some((suspect, next_size(&trials, suspect, probes)?));
        let asked = Vec::from_iter(fitted.iter().filter_map(next));
        trials.extend(try_out(replayer, suspects, &asked, probes, tally)?);
    }
    Ok(trials)
}

pub fn finalists(trials: &[Trial]) -> Vec<&Trial> {
    // An edit is exact or wrong, so one that points elsewhere has no chance on other prompts.
    let has_a_chance = |trial: &&Trial| {
        let is_near = |it: &Tested| {
            it.explanation.edited().is_none() || it.fit.cosine >= NEAR || it.explains()
        };
        trial.loss() < -0.03 && trial.each().any(is_near)
    };
    let mut finalists = leaders(trials.iter().filter(has_a_chance), Trial::loss);
    // What passes between rows may not have touched the first few, and rounding matches too
    // loosely to show a gain.
    let is_open = |it: &Tested| {
        it.explanation.is(Hypothesis::involves_others)
            || it.explanation.is(Hypothesis::is_rounding) && it.explains()
    };
    for trial in
        trials.iter().filter(|it| it.each().any(|it| it.explanation.is_whole() && is_open(it)))
    {
        if finalists.iter().all(|it| it.asked() != trial.asked()) {
            finalists.push(trial);
        }
    }
    finalists
}

/// The trials with the lowest `key`, each of another suspect.
pub fn leaders<'t>(
    trials: impl Iterator<Item = &'t Trial>,
    key: impl Fn(&Trial) -> f32,
) -> Vec<&'t Trial> {
    let mut trials = Vec::from_iter(trials);
    trials.sort_by(|a, b| key(a).total_cmp(&key(b)));
    let mut seen = HashSet::new();
    trials.into_iter().filter(|trial| seen.insert(trial.suspect)).take(FINALISTS).collect()
}

/// A secant step from the best size so far, by way of the nearest other one or of no fault.
fn next_size(trials: &[Trial], suspect: usize, probes: &[Probe]) -> Option<f32> {
    let own = || trials.iter().filter(|trial| trial.suspect == suspect);
    let best = own().min_by(|a, b| a.loss().total_cmp(&b.loss()))?;
    let distance = |trial: &Trial| (trial.size - best.size).abs();
    let other = (own().filter(|trial| (1e-9..best.size.abs()).contains(&distance(trial))))
        .min_by(|a, b| distance(a).total_cmp(&distance(b)));
    let (mut along, mut length) = (0.0, 0.0);
    for (index, probe) in probes.iter().enumerate() {
        let Some(near) = &best.best[index] else { continue };
        let far = other.and_then(|other| other.best[index].as_ref()).map(|far| &far.effect);
        let sums = probe.interpolation(&near.effect, far);
        (along, length) = (along + sums[0], length + sums[1]);
    }
    let towards = other.map_or(0.0, |other| other.size) - best.size;
    let size = best.size + (along / length).clamp(-3.0, 1.2) * towards;
    let is_new = own().all(|trial| (trial.size - size).abs() > 0.004 * size.abs());
    (size.is_finite() && is_new).then_some(size)
}
