//! Replays every suspect on a few flagged rows, fits the likeliest, and confirms at most one.

use std::collections::HashSet;

use super::fit::{Effect, Fit, Probe};
use super::replay::{Replay, Replayer};
use super::suspects::{self, Round, Suspect};
use crate::data::{Flag, Timeline, timeline};
use crate::reference::fault::{Hypothesis, Kind, kinds};
use crate::support::{Result, median};

/// Below this multiple of the twin's error, a fault needs more steps to show its direction.
const FAINT: f32 = 4.0;
const PROBES: usize = 5;
/// Suspects that go on from the first rows to fitting and to the other rows.
const FINALISTS: usize = 5;
const FITTING_ROUNDS: usize = 4;
/// Another kind that explains the rows with a loss this near the best leaves the cause open.
const TOO_CLOSE: f32 = 0.1;

pub struct Confirmed {
    pub kind: Kind,
    pub hypothesis: Hypothesis,
    pub rows: usize,
    /// The error before and after the replay is taken off, as multiples of the twin's.
    pub ratios: [f32; 2],
}

#[derive(Default)]
pub struct Outcome {
    pub confirmed: Option<Confirmed>,
    /// Kinds that were replayed.
    pub tried: usize,
}

/// One suspect at one size: for each probe, its best hypothesis.
struct Trial {
    suspect: usize,
    size: f32,
    best: Vec<Option<(Hypothesis, Effect, Fit)>>,
}

impl Trial {
    fn loss(&self) -> f32 {
        self.best.iter().flatten().map(|best| best.2.loss).sum::<f32>() / self.best.len() as f32
    }

    fn cosine(&self) -> f32 {
        let cosines = self.best.iter().flatten().map(|best| best.2.cosine.abs());
        cosines.filter(|cosine| cosine.is_finite()).sum::<f32>() / self.best.len() as f32
    }

    fn explained(&self) -> impl Iterator<Item = (Hypothesis, Fit)> {
        let hypotheses = self.best.iter().flatten().map(|(hypothesis, _, fit)| (*hypothesis, *fit));
        hypotheses.filter(|(hypothesis, fit)| {
            fit.explains(hypothesis.is_rounding()) || hypothesis.is_unstable() && fit.is_close()
        })
    }

    /// A hypothesis that involves other rows fails where those were damaged too, but when it takes
    /// away nearly all of a large error, that is no chance.
    fn is_convincing(&self) -> bool {
        let is_striking = |(_, fit): (Hypothesis, Fit)| fit.ratios[0] > 8.0 * fit.ratios[1];
        let is_loose = |(_, fit): (Hypothesis, Fit)| fit.cosine < 0.5;
        let needed = if self.explained().any(is_loose) { 2 } else { 1 };
        self.explained().count() >= needed.max(self.best.len() / 2 + 1)
            || self.explained().any(|explained| {
                is_striking(explained) && (explained.0.involves_others() || self.best.len() <= 2)
            })
    }
}

pub fn search(replayer: &mut Replayer, flags: &[Flag]) -> Result<Outcome> {
    let mut probes = probes(replayer, flags);
    let Some(first) = probes.first() else { return Ok(Outcome::default()) };
    // A long row costs as much as many short ones.
    let is_long = replayer.rows[first.row].position(first.steps) > 100;
    probes.retain(|probe| is_long || replayer.rows[probe.row].position(probe.onset) < 400);
    let (config, time) = (&replayer.reference.model.config, Timeline(replayer.rows));
    let mut tried = HashSet::new();
    for round in [Round::Usual, Round::Scans] {
        let suspects = suspects::line_up(config, time, flags, &probes, round);
        let few = if is_long || round == Round::Scans { 1 } else { 2 };
        let convincing = compete(replayer, &suspects, &probes, few, &mut tried)?;
        if !convincing.is_empty() {
            return Ok(Outcome { confirmed: winner(&convincing, &suspects), ..Outcome::default() });
        }
    }
    Ok(Outcome { confirmed: None, tried: tried.len() })
}

/// The convincing trials, best first. Only the first `few` probes see every suspect.
fn compete(
    replayer: &mut Replayer,
    suspects: &[Suspect],
    probes: &[Probe],
    few: usize,
    tried: &mut HashSet<&'static str>,
) -> Result<Vec<Trial>> {
    let few = &probes[..probes.len().min(few)];
    let mut trials = try_out(replayer, suspects, &suspects::first_sizes(suspects), few)?;
    trials.retain(|trial| trial.best.iter().any(Option::is_some));
    tried.extend(trials.iter().map(|trial| suspects[trial.suspect].kind.name));

    let sized = |trial: &&Trial| !suspects[trial.suspect].sizes.is_empty();
    let fitted = leaders(trials.iter().filter(sized), |trial| -trial.cosine());
    for _ in 0..FITTING_ROUNDS {
        let next =
            |&(suspect, _): &(usize, f32)| Some((suspect, next_size(&trials, suspect, few)?));
        let asked: Vec<_> = fitted.iter().filter_map(next).collect();
        trials.extend(try_out(replayer, suspects, &asked, few)?);
    }

    let mut asked = leaders(trials.iter().filter(|trial| trial.loss() < -0.03), Trial::loss);
    // What passes between rows may not have touched the first few, and rounding matches too
    // loosely to show a gain.
    let is_shared = |trial: &&Trial| {
        let mut hypotheses = trial.best.iter().flatten();
        hypotheses.any(|(hypothesis, _, fit)| {
            hypothesis.involves_others() || hypothesis.is_rounding() && fit.explains(true)
        })
    };
    for trial in trials.iter().filter(is_shared) {
        if !asked.contains(&(trial.suspect, trial.size)) {
            asked.push((trial.suspect, trial.size));
        }
    }
    let mut finals = try_out(replayer, suspects, &asked, probes)?;
    finals.sort_by(|a, b| a.loss().total_cmp(&b.loss()));
    finals.retain(Trial::is_convincing);
    Ok(finals)
}

/// Cheap rows with different prompts, early enough that the fault had spoiled nothing else.
fn probes(replayer: &Replayer, flags: &[Flag]) -> Vec<Probe> {
    let rows = replayer.rows;
    let mut order: Vec<&Flag> = flags.iter().collect();
    order.sort_by_key(|flag| {
        let row = &rows[flag.row].row;
        let length = rows[flag.row].position(flag.onset) / 48;
        let is_faint = flag.ratio.is_none_or(|ratio| ratio < FAINT);
        (
            row.prompt_tokens.len() == 1,
            length,
            is_faint,
            flag.pooled,
            timeline::call(row, flag.onset) / 8,
        )
    });
    let vocabulary = replayer.reference.model.config.vocabulary;
    let probe = |flag: &Flag| {
        let after = if flag.ratio.is_some_and(|ratio| ratio >= FAINT) { 5 } else { 14 };
        let probe = Probe::new(rows, flag.row, flag.onset, flag.onset + after, vocabulary);
        (probe.shows_fault() && replayer.fits(probe.row, probe.steps)).then_some(probe)
    };
    let mut seen = HashSet::new();
    let distinct = order.into_iter().filter(|flag| seen.insert(&rows[flag.row].row.prompt_tokens));
    distinct.filter_map(probe).take(PROBES).collect()
}

fn try_out(
    replayer: &mut Replayer,
    suspects: &[Suspect],
    asked: &[(usize, f32)],
    probes: &[Probe],
) -> Result<Vec<Trial>> {
    let (mut replays, mut owners) = (Vec::new(), Vec::new());
    for (index, probe) in probes.iter().enumerate() {
        for (trial, &(suspect, size)) in asked.iter().enumerate() {
            for hypothesis in (suspects[suspect].hypotheses)(probe.stretch(), size) {
                // Such a fault may strike again, so only its first steps are its own.
                let end =
                    if hypothesis.involves_others() { probe.onset.max(1) + 1 } else { usize::MAX };
                replays.push(Replay { row: probe.row, steps: probe.steps.min(end), hypothesis });
                owners.push((trial, index));
            }
        }
    }
    let blank = |&(suspect, size)| Trial { suspect, size, best: vec![None; probes.len()] };
    let mut trials: Vec<Trial> = asked.iter().map(blank).collect();
    for ((replay, effect), (trial, index)) in
        replays.iter().zip(replayer.effects(&replays)?).zip(owners)
    {
        let fit = match replay.hypothesis {
            Hypothesis::NoHead => {
                let config = &replayer.reference.model.config;
                let share = config.hidden as f32 / config.vocabulary as f32;
                probes[index].with_random_head(&replayer.rows[replay.row], share).fit(&effect)
            }
            _ => probes[index].fit(&effect),
        };
        let best = &mut trials[trial].best[index];
        if best.as_ref().is_none_or(|best| fit.loss < best.2.loss) {
            *best = Some((replay.hypothesis, effect, fit));
        }
    }
    Ok(trials)
}

/// The suspects whose trials have the lowest `key`, each with that trial's size.
fn leaders<'t>(
    trials: impl Iterator<Item = &'t Trial>,
    key: impl Fn(&Trial) -> f32,
) -> Vec<(usize, f32)> {
    let mut trials: Vec<&Trial> = trials.collect();
    trials.sort_by(|a, b| key(a).total_cmp(&key(b)));
    let mut seen = HashSet::new();
    trials.retain(|trial| seen.insert(trial.suspect));
    trials.iter().take(FINALISTS).map(|trial| (trial.suspect, trial.size)).collect()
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
        let Some((_, near, _)) = &best.best[index] else { continue };
        let far = other.and_then(|other| other.best[index].as_ref()).map(|far| &far.1);
        let sums = probe.interpolation(near, far);
        (along, length) = (along + sums[0], length + sums[1]);
    }
    let towards = other.map_or(0.0, |other| other.size) - best.size;
    let size = best.size + (along / length).clamp(-3.0, 1.2) * towards;
    let is_new = own().all(|trial| (trial.size - size).abs() > 0.004 * size.abs());
    (size.is_finite() && is_new).then_some(size)
}

fn winner(convincing: &[Trial], suspects: &[Suspect]) -> Option<Confirmed> {
    // Scaled keys also mimic a stride fault, which is a suspect only where the slots point to it.
    let has_stride =
        convincing.iter().any(|trial| suspects[trial.suspect].kind == kinds::row_stride::KIND);
    let mimics = |trial: &&Trial| {
        has_stride && trial.explained().any(|(hypothesis, _)| hypothesis.is_ambiguous())
    };
    let convincing: Vec<&Trial> = convincing.iter().filter(|trial| !mimics(trial)).collect();
    let (best, rest) = convincing.split_first()?;
    let kind = suspects[best.suspect].kind;
    let is_rival = |trial: &&Trial| {
        suspects[trial.suspect].kind != kind
            && trial.loss() < best.loss() + TOO_CLOSE * best.loss().abs()
    };
    if rest.iter().any(is_rival) {
        return None;
    }
    let ratio = |side: usize| median(best.explained().map(|(_, fit)| fit.ratios[side]));
    let (hypothesis, _) =
        best.explained().next().filter(|(hypothesis, _)| !hypothesis.is_ambiguous())?;
    Some(Confirmed {
        kind,
        hypothesis,
        rows: best.explained().count(),
        ratios: [ratio(0)?, ratio(1)?],
    })
}
