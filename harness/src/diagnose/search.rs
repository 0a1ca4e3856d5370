//! Replays every suspect on a few flagged rows, fits the likeliest, and confirms at most one.

use std::collections::HashSet;

use super::fit::Probe;
use super::pattern::Match;
use super::replay::Replayer;
use super::suspects::{self, Round, Suspect};
use super::trial::{Tally, Trial, not_refuted, try_out};
use crate::data::{Flag, Timeline, timeline};
use crate::reference::fault::{Hypothesis, Kind, Portion, kinds};
use crate::support::{Result, median};

/// Below this multiple of the twin's error, a fault needs more steps to show its direction.
const FAINT: f32 = 4.0;
const PROBES: usize = 5;
/// Suspects that go on from the first rows to fitting and to the other rows.
const FINALISTS: usize = 5;
const FITTING_ROUNDS: usize = 4;
/// Another kind that explains the rows with a loss this near the best leaves the cause open.
const TOO_CLOSE: f32 = 0.1;
/// Suspects that are tried again in one phase or some layers, and the cosine that they need for it.
const NARROWED: usize = 4;
const PROMISING: f32 = 0.25;
/// The cosine that a suspect needs to be fitted once another has explained the rows.
const RIVALLING: f32 = 0.5;
/// A replay that takes away less than half of the error's power suggests nothing.
const SUGGESTIVE_LOSS: f32 = -0.7;

pub struct Confirmed {
    pub kind: Kind,
    pub hypothesis: Hypothesis,
    pub portion: Portion,
    pub rows: usize,
    /// The error before and after the replay is taken off, as multiples of the twin's.
    pub ratios: [f32; 2],
}

#[derive(Default)]
pub struct Outcome {
    pub confirmed: Option<Confirmed>,
    /// The replay that came nearest, where none is confirmed.
    pub nearest: Option<Match>,
    pub tally: Tally,
}

pub fn search(replayer: &mut Replayer, flags: &[Flag]) -> Result<Outcome> {
    let mut probes = probes(replayer, flags);
    let Some(first) = probes.first() else { return Ok(Outcome::default()) };
    // A long row costs as much as many short ones.
    let is_long = replayer.rows[first.row].position(first.steps) > 100;
    probes.retain(|probe| is_long || replayer.rows[probe.row].position(probe.onset) < 400);
    let mut cost = 0;
    probes.retain(|probe| {
        let is_first = cost == 0;
        cost += replayer.cost_afresh(probe.row, probe.steps);
        is_first || !is_long || cost <= replayer.budget / 10
    });
    let (config, time) = (&replayer.reference.model.config, Timeline(replayer.rows));
    let is_plain = flags.iter().any(|flag| flag.ratio.is_some_and(|ratio| ratio >= FAINT));
    let (mut outcome, mut promising, mut least_loss) =
        (Outcome::default(), Vec::new(), SUGGESTIVE_LOSS);
    for round in [Some(Round::Usual), Some(Round::Scans), None] {
        let suspects = match round {
            Some(round) => suspects::line_up(config, time, flags, &probes, round),
            None if is_plain => narrowed(std::mem::take(&mut promising), config.layers),
            None => break,
        };
        let few = if is_long || round != Some(Round::Usual) { 1 } else { 2 };
        let (few, mut asked) = (&probes[..probes.len().min(few)], suspects::first_sizes(&suspects));
        let tally = &mut outcome.tally;
        if is_long {
            asked = not_refuted(replayer, &suspects, asked, &few[0], tally)?;
        }
        let trials = fit_sizes(replayer, &suspects, &asked, few, tally)?;
        let finalists = finalists(&trials, &suspects);
        let done = |asked| trials.iter().find(|it| (it.suspect, it.size) == asked).cloned();
        let mut finals = match few.len() == probes.len() {
            true => finalists.into_iter().filter_map(done).collect(),
            false => try_out(replayer, &suspects, &finalists, &probes, tally)?,
        };
        finals.sort_by(|a, b| a.loss().total_cmp(&b.loss()));
        let is_telling = |trial: &&Trial| {
            trial.hypothesis().is_some_and(|it| !it.is_ambiguous() && !it.is_rounding())
        };
        if let Some(best) = finals.first().filter(is_telling).filter(|it| it.loss() < least_loss) {
            (least_loss, outcome.nearest) = (best.loss(), nearest(best, &suspects[best.suspect]));
        }
        finals.retain(|trial| trial.is_convincing(flags[0].scope));
        if !finals.is_empty() {
            return Ok(Outcome { confirmed: winner(&finals, &suspects), ..outcome });
        }
        for (index, size) in leaders(trials.iter(), |trial| -trial.closest()) {
            let trial = trials.iter().find(|it| (it.suspect, it.size) == (index, size));
            let mut suspect = suspects[index].clone();
            suspect.sizes = suspect.sizes.first().map(|_| size).into_iter().collect();
            promising.extend(trial.and_then(|it| Some((it.closest(), it.hypothesis()?, suspect))));
        }
    }
    Ok(outcome)
}

/// The suspects that came closest on some step, each in the prefill alone and in parts of the model.
fn narrowed(mut promising: Vec<(f32, Hypothesis, Suspect)>, layers: usize) -> Vec<Suspect> {
    promising
        .retain(|(cosine, it, _)| *cosine >= PROMISING && it.is_layered() && !it.is_rounding());
    promising.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut suspects = Vec::new();
    for (_, hypothesis, suspect) in promising.into_iter().take(NARROWED) {
        let has_phases = matches!(hypothesis, Hypothesis::Attention(fault) if fault.prefill);
        let portions =
            has_phases.then_some(Portion::PrefillOnly).into_iter().chain(Portion::parts(layers));
        suspects.extend(portions.map(|portion| Suspect { portion, ..suspect.clone() }));
    }
    suspects
}

fn nearest(trial: &Trial, suspect: &Suspect) -> Option<Match> {
    let (what, left) = (trial.hypothesis()?.words() + &suspect.portion.words(), trial.loss().exp());
    let evidence = format!(
        "The reference with {what} accounts for {:.0}% of the error.",
        100.0 * (1.0 - left)
    );
    Some(Match::guess(suspect.kind, evidence))
}

/// Tries each of `asked`, and then better sizes for those that point the right way.
fn fit_sizes(
    replayer: &mut Replayer,
    suspects: &[Suspect],
    asked: &[(usize, f32)],
    few: &[Probe],
    tally: &mut Tally,
) -> Result<Vec<Trial>> {
    let mut trials = try_out(replayer, suspects, asked, few, tally)?;
    trials.retain(|trial| trial.best.iter().any(Option::is_some));
    // No size lets a replay that points elsewhere rival one that leaves next to nothing.
    let least = if trials.iter().any(Trial::is_decisive) { RIVALLING } else { 0.0 };
    let is_open = |it: &&Trial| !suspects[it.suspect].sizes.is_empty() && it.cosine() >= least;
    let fitted = leaders(trials.iter().filter(is_open), |trial| -trial.cosine());
    for _ in 0..FITTING_ROUNDS {
        let next =
            |&(suspect, _): &(usize, f32)| Some((suspect, next_size(&trials, suspect, few)?));
        let asked: Vec<_> = fitted.iter().filter_map(next).collect();
        trials.extend(try_out(replayer, suspects, &asked, few, tally)?);
    }
    Ok(trials)
}

fn finalists(trials: &[Trial], suspects: &[Suspect]) -> Vec<(usize, f32)> {
    let mut asked = leaders(trials.iter().filter(|trial| trial.loss() < -0.03), Trial::loss);
    // What passes between rows may not have touched the first few, and rounding matches too
    // loosely to show a gain.
    let is_shared = |trial: &&Trial| {
        let mut hypotheses = trial.best.iter().flatten();
        hypotheses.any(|(hypothesis, _, fit)| {
            hypothesis.involves_others() || hypothesis.is_rounding() && fit.explains(true)
        })
    };
    for trial in
        trials.iter().filter(is_shared).filter(|it| suspects[it.suspect].portion == Portion::Whole)
    {
        if !asked.contains(&(trial.suspect, trial.size)) {
            asked.push((trial.suspect, trial.size));
        }
    }
    asked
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
        portion: suspects[best.suspect].portion,
        rows: best.explained().count(),
        ratios: [ratio(0)?, ratio(1)?],
    })
}
