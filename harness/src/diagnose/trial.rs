//! Tries suspects on a few flagged rows, as far as the budget goes.

use std::collections::{BTreeSet, HashMap};

use super::explanation::{Explanation, Replay};
use super::fit::{Effect, Fit, Probe, RELATED};
use super::replay::Replayer;
use super::suspects::Suspect;
use crate::reference::fault::Hypothesis;
use crate::support::Result;

/// How many suspects are followed past their first step on a long row.
const FOLLOWED: usize = 16;

/// A suspect's index, and a size of its fault.
pub type Asked = (usize, f32);

/// The names of kinds, and of groups of edits.
#[derive(Default)]
pub struct Tally {
    pub tried: BTreeSet<&'static str>,
    /// Some of their hypotheses were left out for want of budget or memory.
    pub untried: BTreeSet<&'static str>,
}

#[derive(Clone)]
pub struct Tested {
    pub explanation: Explanation,
    pub effect: Effect,
    pub fit: Fit,
}

/// One suspect at one size: for each probe, its best explanation.
#[derive(Clone)]
pub struct Trial {
    pub suspect: usize,
    pub size: f32,
    pub best: Vec<Option<Tested>>,
}

impl Tested {
    /// It leaves only rounding, or is as near as its kind can come.
    pub fn explains(&self) -> bool {
        let Self { explanation, fit, .. } = self;
        if let Some(edited) = explanation.edited() {
            return fit.is_exact() || edited.scrambles_every_layer() && fit.is_close();
        }
        fit.is_whole()
            || explanation.is(Hypothesis::is_rounding) && fit.is_alike()
            || explanation.is(Hypothesis::is_approximate) && fit.is_close()
    }
}

impl Trial {
    pub fn asked(&self) -> Asked {
        (self.suspect, self.size)
    }

    pub fn each(&self) -> impl Iterator<Item = &Tested> {
        self.best.iter().flatten()
    }

    pub fn loss(&self) -> f32 {
        self.each().map(|it| it.fit.loss).sum::<f32>() / self.best.len() as f32
    }

    pub fn cosine(&self) -> f32 {
        let cosines = self.each().map(|it| it.fit.cosine.abs());
        cosines.filter(|cosine| cosine.is_finite()).sum::<f32>() / self.best.len() as f32
    }

    /// The best cosine of any one step.
    pub fn closest(&self) -> f32 {
        self.each().map(|it| it.fit.closest).fold(0.0, f32::max)
    }

    /// The one that fits its row best.
    pub fn explanation(&self) -> Option<&Explanation> {
        self.each().min_by(|a, b| a.fit.loss.total_cmp(&b.fit.loss)).map(|it| &it.explanation)
    }

    pub fn is_decisive(&self) -> bool {
        self.each().filter(|it| it.explains() && it.fit.is_striking()).count() == self.best.len()
    }
}

fn replays<'a>(suspect: &'a Suspect, size: f32, probe: &'a Probe) -> impl Iterator<Item = Replay> {
    (suspect.explanations)(probe.stretch(), size).into_iter().flat_map(move |explanation| {
        // Such a fault may strike again, so only its first steps are surely its own. A splice is
        // followed further too, or a shift of positions would seem to explain more of it.
        let first = match explanation.fault() {
            Some(Hypothesis::ReadAt { .. }) => Some(1),
            fault => fault
                .filter(|it| it.involves_others())
                .map(|_| probe.steps.min(probe.onset.max(1) + 1)),
        };
        let is_followed =
            first.is_none() || explanation.is(|it| matches!(it, Hypothesis::Spliced { .. }));
        let ends = first.into_iter().chain(is_followed.then_some(probe.steps));
        ends.map(move |steps| Replay::new(probe.row, steps, explanation.clone()))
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
        let (Replay { row, explanation, .. }, kind, _) = &wanted[at];
        let (is_costly, kind) = (explanation.first_position(&replayer.rows[*row].row) == 0, *kind);
        (is_costly, *turns.entry((is_costly, kind)).and_modify(|turn| *turn += 1).or_default())
    });
    let paid = replayer.afford(&Vec::from_iter(order.iter().map(|&at| wanted[at].0.clone())));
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
    let all = replays.into_iter().zip(effects).zip(owners);
    Ok(all.filter_map(|((replay, effect), owner)| Some((replay, effect?, owner))).collect())
}

pub fn try_out(
    replayer: &mut Replayer,
    suspects: &[Suspect],
    asked: &[Asked],
    probes: &[Probe],
    tally: &mut Tally,
) -> Result<Vec<Trial>> {
    let mut wanted = Vec::new();
    for (trial, &(suspect, size)) in asked.iter().enumerate() {
        for (index, probe) in probes.iter().enumerate() {
            let own = replays(&suspects[suspect], size, probe);
            wanted.extend(own.map(|replay| (replay, suspects[suspect].name, (trial, index))));
        }
    }
    let blank = |&(suspect, size)| Trial { suspect, size, best: vec![None; probes.len()] };
    let mut trials: Vec<Trial> = asked.iter().map(blank).collect();
    for (replay, effect, (trial, index)) in run(replayer, wanted, tally)? {
        let fit = match replay.explanation {
            Explanation::NoHead => {
                let config = &replayer.reference.model.config;
                let share = config.hidden as f32 / config.vocabulary as f32;
                probes[index].with_random_head(&replayer.rows[replay.row], share).fit(&effect)
            }
            _ => probes[index].fit(&effect),
        };
        let best = &mut trials[trial].best[index];
        if best.as_ref().is_none_or(|best| fit.loss < best.fit.loss) {
            *best = Some(Tested { explanation: replay.explanation, effect, fit });
        }
    }
    Ok(trials)
}

/// Keeps those whose first changed step is most like the error. On a long row, each further step is costly.
pub fn most_promising(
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
            let (explanation, kind) = (&replay.explanation, suspects[suspect].name);
            let first =
                (explanation.first_position(row) + 1).saturating_sub(row.prompt_tokens.len());
            let is_rounding = explanation.is(Hypothesis::is_rounding);
            if (is_rounding || explanation.is(Hypothesis::needs_padding))
                && probe.has_sudden_onset()
            {
                // It would have shown at step 1.
            } else if first == 0 || is_rounding || first + 1 >= replay.steps {
                is_open[trial] = true;
            } else {
                wanted.push((Replay { steps: first + 1, ..replay }, kind, trial));
            }
        }
    }
    let mut likeness = Vec::new();
    for (_, effect, trial) in run(replayer, wanted, tally)? {
        match probe.likeness(&effect) {
            Some(cosine) => likeness.push((cosine, trial)),
            None => is_open[trial] = true,
        }
    }
    likeness.retain(|it| it.0 > RELATED);
    likeness.sort_by(|a, b| b.0.total_cmp(&a.0));
    likeness.iter().take(FOLLOWED).for_each(|it| is_open[it.1] = true);
    let mut is_open = is_open.into_iter();
    asked.retain(|_| is_open.next() == Some(true));
    Ok(asked)
}
