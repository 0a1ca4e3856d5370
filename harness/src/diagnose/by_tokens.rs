//! Confirms a cause without logits: the right replay picks the very tokens that the reference
//! would not.

use std::collections::{BTreeSet, HashSet};

use super::edits::config;
use super::explanation::{Explanation, Replay};
use super::fit::Probe;
use super::pattern::Match;
use super::replay::Replayer;
use super::suspects::{self, Round, Suspect};
use crate::data::{Flag, Sign, Step, Timeline};
use crate::reference::fault::Kind;
use crate::support::{Result, words};

const PROBES: usize = 6;
/// Steps after the onset. Later ones follow from the damaged text as much as from the fault.
const STEPS: usize = 10;
const LONGEST_ROW: usize = 200;
const FINALISTS: usize = 8;
/// How far below the best logit a token lies, as shares of the logits' spread: one that rounding
/// may pick, and one that it cannot.
const NEAR_TIE: f32 = 0.1;
const SURPRISING: f32 = 0.3;
/// Many faults end in the same few words, so a replay must get this many different ones right,
const FEWEST_WORDS: usize = 4;
/// and at least this share of the tokens that either side finds surprising.
const CONVINCING: f32 = 0.8;
/// Another kind whose share is this near the best leaves the cause open.
const TOO_CLOSE: f32 = 0.25;

#[derive(Clone, Default)]
struct Tally {
    /// Surprising tokens that the replay picks.
    explained: Vec<u32>,
    /// Tokens that the replay would not pick.
    contradicted: usize,
    explanation: Option<Explanation>,
}

impl Tally {
    fn share(&self) -> f32 {
        self.explained.len() as f32 / (self.explained.len() + self.contradicted).max(1) as f32
    }
}

pub fn search(
    replayer: &mut Replayer,
    flags: &[Flag],
    untried: &mut BTreeSet<&str>,
) -> Result<Option<Match>> {
    let probes = probes(replayer, flags);
    let Some(candle) = replayer.reference.candle().filter(|_| !probes.is_empty()) else {
        return Ok(None);
    };
    let (config, time) = (&candle.model.config, Timeline(replayer.rows));
    let mut suspects = suspects::line_up(config, time, flags, &probes, Round::Usual);
    for candidate in config::candidates(replayer.reference.outline()?) {
        if let Some(kind) = (candidate.at)(1.0).kind {
            let suspect = Suspect::of_edit(kind.name, candidate, |_| [Some(0), None]);
            suspects.push(Suspect { kind: Some(kind), ..suspect });
        }
    }
    suspects.retain(|it| replayer.wants(it.name));
    let mut asked = suspects::first_sizes(&suspects);
    let mut tally_of = |asked: &[_], probes| {
        let tallies = tally(replayer, &suspects, asked, probes)?;
        untried.extend(suspects.iter().map(|it| it.name).filter(|_| tallies.is_none()));
        Result::<_>::Ok(tallies.unwrap_or_default())
    };
    let first = tally_of(&asked, &probes[..probes.len().min(2)])?;
    let mut ranked: Vec<_> = asked.into_iter().zip(first).collect();
    ranked.sort_by(|a, b| b.1.share().total_cmp(&a.1.share()));
    ranked.retain(|(_, tally)| tally.share() > CONVINCING / 3.0);
    asked = ranked.into_iter().take(FINALISTS).map(|(trial, _)| trial).collect();

    let kinds = asked.iter().filter_map(|&(suspect, _)| suspects[suspect].kind);
    let finals: Vec<(Kind, Tally)> = kinds.zip(tally_of(&asked, &probes)?).collect();
    let Some((kind, best)) = finals.iter().max_by(|a, b| a.1.share().total_cmp(&b.1.share()))
    else {
        return Ok(None);
    };
    let is_confirmed = best.share() >= CONVINCING
        && best.explained.iter().collect::<HashSet<_>>().len() >= FEWEST_WORDS
        && finals
            .iter()
            .all(|(other, tally)| other == kind || tally.share() < best.share() - TOO_CLOSE);
    let evidence = |explanation: &Explanation| {
        let explained = words::count(best.explained.len(), "token");
        format!(
            "The reference {} picks {explained} of the device's that it otherwise would \
             not, and differs from the device in {}.",
            explanation.words(),
            best.contradicted
        )
    };
    let explanation = best.explanation.as_ref().filter(|it| is_confirmed && !it.is_ambiguous());
    Ok(explanation.map(|it| Match::sure(*kind, evidence(it))))
}

/// Short greedy rows with different prompts.
fn probes(replayer: &Replayer, flags: &[Flag]) -> Vec<Probe> {
    let rows = replayer.rows;
    let probe = |flag: &Flag| {
        let own = &rows[flag.row];
        let steps = (flag.onset + STEPS).min(own.row.steps()).min(own.steps.len());
        let is_usable = (flag.sign == Sign::Tokens || own.steps.iter().any(Step::is_lone))
            && own.row.sampling.is_greedy()
            && steps > flag.onset
            && own.position(steps) <= LONGEST_ROW
            && replayer.fits(flag.row, steps);
        is_usable.then(|| Probe {
            row: flag.row,
            onset: flag.onset,
            steps,
            seen: Vec::new(),
            held_out: 0,
        })
    };
    let mut probes: Vec<Probe> = flags.iter().filter_map(probe).collect();
    probes.sort_by_key(|probe| {
        (rows[probe.row].position(0) == 1, rows[probe.row].position(probe.steps) / 32)
    });
    let mut prompts = HashSet::new();
    probes.retain(|probe| prompts.insert(&rows[probe.row].row.prompt_tokens));
    probes.truncate(PROBES);
    probes
}

/// For each suspect and size, the sum over the probes of its best hypothesis for each.
/// None where the budget runs out.
fn tally(
    replayer: &mut Replayer,
    suspects: &[Suspect],
    asked: &[(usize, f32)],
    probes: &[Probe],
) -> Result<Option<Vec<Tally>>> {
    let mut totals = vec![Tally::default(); asked.len()];
    for probe in probes {
        let (mut replays, mut owners) = (Vec::new(), Vec::new());
        for (trial, &(suspect, size)) in asked.iter().enumerate() {
            for explanation in (suspects[suspect].explanations)(probe.stretch(), size) {
                replays.push(Replay::new(probe.row, probe.steps, explanation));
                owners.push(trial);
            }
        }
        // A hypothesis that is left out would count against its kind.
        if replayer.afford(&replays).contains(&false) {
            return Ok(None);
        }
        // A suspect with no hypothesis for this row leaves the reference's picks as they are.
        let unchanged = replayer.rows[probe.row].steps.iter().map(|step| step.regret);
        let mut best = vec![count(replayer, probe, unchanged, None); asked.len()];
        for ((replay, regrets), trial) in
            replays.iter().zip(replayer.regrets(&replays)?).zip(owners)
        {
            let Some(regrets) = regrets else { continue };
            let own = count(replayer, probe, regrets.into_iter(), Some(replay.explanation.clone()));
            if best[trial].explanation.is_none() || own.share() > best[trial].share() {
                best[trial] = own;
            }
        }
        for (total, own) in totals.iter_mut().zip(best) {
            total.explained.extend(own.explained);
            total.contradicted += own.contradicted;
            total.explanation = total.explanation.take().or(own.explanation);
        }
    }
    Ok(Some(totals))
}

fn count(
    replayer: &Replayer,
    probe: &Probe,
    regrets: impl Iterator<Item = f32>,
    explanation: Option<Explanation>,
) -> Tally {
    let (own, mut tally) = (&replayer.rows[probe.row], Tally { explanation, ..Tally::default() });
    for ((step, &token), regret) in
        own.steps.iter().zip(&own.row.tokens[..probe.steps]).zip(regrets)
    {
        let [is_picked, is_near] =
            [NEAR_TIE, SURPRISING].map(|share| regret <= share * step.spread);
        match step.regret > SURPRISING * step.spread {
            true if is_picked => tally.explained.push(token),
            false if is_near => {}
            _ => tally.contradicted += 1,
        }
    }
    tally
}
