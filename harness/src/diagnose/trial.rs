//! Tries suspects on a few flagged rows, as far as the budget goes.

use std::collections::{BTreeSet, HashMap};

use super::fit::{Effect, Fit, MOST, Probe};
use super::lanes::Replay;
use super::replay::Replayer;
use super::suspects::Suspect;
use crate::data::Scope;
use crate::reference::fault::Hypothesis;
use crate::support::{Result, median};

/// A suspect's index, and a size of its fault.
pub type Asked = (usize, f32);

/// The names of kinds.
#[derive(Default)]
pub struct Tally {
    pub tried: BTreeSet<&'static str>,
    /// Some of their hypotheses were left out for want of budget or memory.
    pub untried: BTreeSet<&'static str>,
}

/// One suspect at one size: for each probe, its best hypothesis.
#[derive(Clone)]
pub struct Trial {
    pub suspect: usize,
    pub size: f32,
    pub best: Vec<Option<(Hypothesis, Effect, Fit)>>,
}

impl Trial {
    pub fn loss(&self) -> f32 {
        self.best.iter().flatten().map(|best| best.2.loss).sum::<f32>() / self.best.len() as f32
    }

    pub fn cosine(&self) -> f32 {
        let cosines = self.best.iter().flatten().map(|best| best.2.cosine.abs());
        cosines.filter(|cosine| cosine.is_finite()).sum::<f32>() / self.best.len() as f32
    }

    /// The best cosine of any one step.
    pub fn closest(&self) -> f32 {
        self.best.iter().flatten().map(|best| best.2.closest).fold(0.0, f32::max)
    }

    pub fn hypothesis(&self) -> Option<Hypothesis> {
        self.best.iter().flatten().next().map(|best| best.0)
    }

    pub fn explained(&self) -> impl Iterator<Item = (Hypothesis, Fit)> {
        let hypotheses = self.best.iter().flatten().map(|(hypothesis, _, fit)| (*hypothesis, *fit));
        hypotheses.filter(|(hypothesis, fit)| {
            fit.explains(hypothesis.is_rounding()) || hypothesis.is_approximate() && fit.is_close()
        })
    }

    pub fn is_decisive(&self) -> bool {
        self.explained().filter(|(_, fit)| fit.is_striking()).count() == self.best.len()
    }

    fn leaves_most_of_the_error(&self) -> bool {
        median(self.explained().map(|(_, fit)| fit.ratios[1] / fit.ratios[0])) > Some(MOST)
    }

    /// A hypothesis that involves other rows fails where those were damaged too, but when it takes
    /// away nearly all of a large error, that is no chance.
    pub fn is_convincing(&self, scope: Scope) -> bool {
        // A uniform error is no random noise: any gross damage is somewhat like it.
        if scope == Scope::Local && self.leaves_most_of_the_error() {
            return false;
        }
        let is_loose = |(_, fit): (Hypothesis, Fit)| fit.cosine < 0.5;
        let needed = if self.explained().any(is_loose) { 2 } else { 1 };
        self.explained().count() >= needed.max(self.best.len() / 2 + 1)
            || self.explained().any(|(hypothesis, fit)| {
                fit.is_striking() && (hypothesis.involves_others() || self.best.len() <= 2)
            })
    }
}

fn replays<'a>(suspect: &'a Suspect, size: f32, probe: &'a Probe) -> impl Iterator<Item = Replay> {
    (suspect.hypotheses)(probe.stretch(), size).into_iter().flat_map(move |hypothesis| {
        // Such a fault may strike again, so only its first steps are surely its own. A splice is
        // followed further too, or a shift of positions would seem to explain more of it.
        let first = hypothesis.involves_others().then(|| probe.steps.min(probe.onset.max(1) + 1));
        let is_followed = first.is_none() || matches!(hypothesis, Hypothesis::Spliced { .. });
        let ends = first.into_iter().chain(is_followed.then_some(probe.steps));
        ends.map(move |steps| Replay {
            row: probe.row,
            steps,
            hypothesis,
            portion: suspect.portion,
        })
    })
}

/// Runs those that the budget allows. Replays that share the prefill come first, and then each
/// kind has its turn. `T` tells whose a replay is.
fn run<T>(
    replayer: &mut Replayer,
    wanted: Vec<(Replay, &'static str, T)>,
    tally: &mut Tally,
) -> Result<Vec<(Replay, Effect, T)>> {
    let (mut turns, mut order) = (HashMap::<_, usize>::new(), Vec::from_iter(0..wanted.len()));
    order.sort_by_cached_key(|&at| {
        let (is_costly, kind) = (wanted[at].0.hypothesis.changes_prefill(), wanted[at].1);
        (is_costly, *turns.entry((is_costly, kind)).and_modify(|turn| *turn += 1).or_default())
    });
    let paid = replayer.afford(&Vec::from_iter(order.iter().map(|&at| wanted[at].0)));
    let paid: BTreeSet<usize> =
        order.into_iter().zip(paid).filter(|it| it.1).map(|it| it.0).collect();
    let (mut replays, mut owners) = (Vec::new(), Vec::new());
    for (at, (replay, kind, owner)) in wanted.into_iter().enumerate() {
        if paid.contains(&at) {
            tally.tried.insert(kind);
            replays.push(replay);
            owners.push(owner);
        } else {
            tally.untried.insert(kind);
        }
    }
    let effects = replayer.effects(&replays)?;
    Ok(replays.into_iter().zip(effects).zip(owners).map(|((a, b), c)| (a, b, c)).collect())
}

pub fn try_out(
    replayer: &mut Replayer,
    suspects: &[Suspect],
    asked: &[Asked],
    probes: &[Probe],
    tally: &mut Tally,
) -> Result<Vec<Trial>> {
    let mut wanted = Vec::new();
    for (index, probe) in probes.iter().enumerate() {
        for (trial, &(suspect, size)) in asked.iter().enumerate() {
            let own = replays(&suspects[suspect], size, probe);
            wanted.extend(own.map(|replay| (replay, suspects[suspect].kind.name, (trial, index))));
        }
    }
    let blank = |&(suspect, size)| Trial { suspect, size, best: vec![None; probes.len()] };
    let mut trials: Vec<Trial> = asked.iter().map(blank).collect();
    for (replay, effect, (trial, index)) in run(replayer, wanted, tally)? {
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

/// Drops what the first step that it changes refutes. On a long row, each further step is costly.
pub fn not_refuted(
    replayer: &mut Replayer,
    suspects: &[Suspect],
    mut asked: Vec<Asked>,
    probe: &Probe,
    tally: &mut Tally,
) -> Result<Vec<Asked>> {
    let (row, mut wanted, mut is_open) = (&replayer.rows[probe.row].row, Vec::new(), Vec::new());
    for (trial, &(suspect, size)) in asked.iter().enumerate() {
        is_open.push(false);
        for replay in replays(&suspects[suspect], size, probe) {
            let (hypothesis, kind) = (replay.hypothesis, suspects[suspect].kind.name);
            let first = hypothesis.first_position(row) - row.prompt_tokens.len() + 1;
            let is_steady = hypothesis.needs_padding() || hypothesis.is_rounding();
            if is_steady && probe.has_sudden_onset() {
                // It would have shown at step 1.
            } else if hypothesis.changes_prefill()
                || hypothesis.is_rounding()
                || first + 1 >= replay.steps
            {
                is_open[trial] = true;
            } else {
                wanted.push((Replay { steps: first + 1, ..replay }, kind, trial));
            }
        }
    }
    for (_, effect, trial) in run(replayer, wanted, tally)? {
        is_open[trial] |= !probe.refutes(&effect);
    }
    let mut is_open = is_open.into_iter();
    asked.retain(|_| is_open.next() == Some(true));
    Ok(asked)
}
