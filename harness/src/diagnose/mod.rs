//! Answers the judge's questions by replaying faults and edits on the reference, and puts findings in words.
//!
//! Nothing here knows which backend ran, or whether a fault was injected.

mod by_tokens;
mod confirm;
mod describe;
mod edits;
mod explanation;
mod fit;
mod gains;
mod in_candle;
mod lanes;
mod pattern;
mod probes;
mod region;
mod regression;
mod replay;
mod rounding;
mod sampler;
mod screen;
mod search;
mod serving;
mod sizes;
mod survey;
mod suspects;
#[cfg(test)]
mod tests;
mod trial;
mod winner;

pub use describe::explain;
use pattern::Match;
pub use replay::Replayer;
pub use rounding::varying_share;

use crate::data::{Diagnosis, Direction, Evidence, Flag, Measured, Question, Scope, Sign};
use crate::judge::has_control;
use crate::support::Result;

pub fn answer(replayer: &mut Replayer, question: Question, evidence: &mut Evidence) -> Result<()> {
    match question {
        Question::Direction { rows, false_alarm_rate } => {
            replayer.progress.begin("Looking for faults below the noise", 0);
            evidence.direction = Some(screen::direction(replayer, rows, false_alarm_rate)?);
        }
        Question::Cause(flags) => {
            let uniform = evidence.diagnoses.iter().find(|it| it.0[0].scope == Scope::Uniform);
            replayer.beneath = uniform.and_then(|it| it.1.cause);
            let diagnosis = match flags[0].sign {
                Sign::Picks => diagnosis(sampler::cause(replayer.rows, &flags)),
                Sign::Text | Sign::Stop | Sign::Template | Sign::Tokenizer => {
                    diagnosis(serving::cause(replayer.rows, &flags))
                }
                Sign::Changed => Diagnosis::default(),
                Sign::Logits | Sign::NonFinite | Sign::Tokens => diagnose(replayer, &flags)?,
            };
            evidence.diagnoses.push((flags, diagnosis));
        }
    }
    Ok(())
}

/// As [`answer`], for a reference that cannot replay.
pub fn answer_by_pattern(rows: &[Measured], question: Question, evidence: &mut Evidence) {
    let Question::Cause(flags) = question else {
        return evidence.direction = Some(Direction::default());
    };
    let cause = match flags[0].sign {
        Sign::Picks => sampler::cause(rows, &flags),
        Sign::Text | Sign::Stop | Sign::Template | Sign::Tokenizer => serving::cause(rows, &flags),
        _ => by_pattern(rows, &flags).or_else(|| pattern::suggestion(rows, &flags, None)),
    };
    evidence.diagnoses.push((flags, diagnosis(cause)));
}

fn by_pattern(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    let are_tokens = flags.iter().all(|flag| flag.sign == Sign::Tokens);
    let by_draws = || are_tokens.then(|| sampler::of_draws(rows, flags)).flatten();
    let of_prompt = serving::unseen_prompt(rows, flags);
    of_prompt.or_else(|| pattern::unmistakable(rows, flags)).or_else(by_draws)
}

fn diagnosis(found: Option<Match>) -> Diagnosis {
    let Some(Match { kind, evidence, is_confirmed }) = found else { return Diagnosis::default() };
    if !is_confirmed {
        let reason = Some(format!("{evidence} That suggests {}, unconfirmed.", kind.name));
        return Diagnosis { suspected: Some(kind.name), reason, ..Diagnosis::default() };
    }
    let (cause, advice) = (Some(kind.name), Some(kind.advice.into()));
    Diagnosis { cause, reason: Some(evidence), advice, ..Diagnosis::default() }
}

fn diagnose(replayer: &mut Replayer, flags: &[Flag]) -> Result<Diagnosis> {
    let rows = replayer.rows;
    let by_pattern = by_pattern(rows, flags);
    if by_pattern.as_ref().is_some_and(|found| found.is_confirmed) {
        return Ok(diagnosis(by_pattern));
    }
    replayer.progress.begin("Trying known faults on the reference", 0);
    let mut outcome = search::search(replayer, flags)?;
    if let Some(numerics) = outcome.numerics {
        return Ok(numerics);
    }
    let trial::Tally { tried, untried } = &mut outcome.tally;
    let (placed, explained) = match outcome.found {
        Some(found) if found.explanation.is_none() => (Some(found), None),
        found => (None, found),
    };
    if let Some(found) = explained {
        return confirmed(replayer, flags, found);
    }
    let mut cause = pattern::of_reuse(rows, flags);
    if cause.is_none() {
        cause = pattern::overflow(replayer, flags, untried)?;
    }
    if cause.is_none() && tried.is_empty() {
        cause = by_tokens::search(replayer, flags, untried)?;
    }
    if cause.is_some() {
        return Ok(diagnosis(cause));
    } else if let Some(found) = placed {
        return confirmed(replayer, flags, found);
    }
    let window = replayer.reference.model.edges().window();
    // Its own replay speaks against a kind, unless the same prompts are clean in other rows.
    let is_refuted = |name| tried.contains(name) && !untried.contains(name);
    let suggestion = pattern::suggestion(rows, flags, window)
        .filter(|it| !is_refuted(it.kind.name) || has_control(rows, flags));
    let guess = by_pattern.or(outcome.nearest).or(suggestion);
    let (tried, untried) = (tried.difference(untried).count(), untried.iter().copied().collect());
    Ok(Diagnosis { tried, untried, ..diagnosis(guess) })
}

fn confirmed(replayer: &mut Replayer, flags: &[Flag], found: winner::Found) -> Result<Diagnosis> {
    let winner::Found { kind, explanation, location, reason } = found;
    // All rows and steps share their weights, so a loader's mistake spares none.
    let spares_some = |from: usize| {
        from > 0 || flags[0].scope != Scope::Uniform && has_control(replayer.rows, flags)
    };
    let is_no_loader = matches!(&explanation, Some(explanation::Explanation::Edit(edited, from)) if edited.place.tensor.is_some() && spares_some(*from));
    let kind = kind.filter(|_| !is_no_loader);
    let of_edit = |edited: &edits::Edited| match edited.place.config {
        Some(_) => "Check where the engine, or its converter, reads that key of config.json.",
        None => {
            "Check that module's weights as they are loaded, and every scale that is applied to it."
        }
    };
    let of_edit = explanation.as_ref().and_then(|it| it.edited()).map(of_edit);
    let (cause, advice) =
        (kind.map(|it| it.name), kind.map(|it| it.advice).or(of_edit).map(Into::into));
    let found = Diagnosis { cause, advice, location, reason: Some(reason), ..Diagnosis::default() };
    let Some(explanation) = explanation.filter(|it| it.is_whole()) else { return Ok(found) };
    let declared = explanation
        .fault()
        .and_then(|it| it.declaration())
        .filter(|_| flags[0].scope != Scope::Local);
    let advice = declared
        .as_ref()
        .map(|it| format!("If the device is meant to do so, declare it: {}", it.join(" ")));
    let declare = declared.map_or(Vec::new(), Vec::from);
    Ok(Diagnosis {
        advice: advice.or(found.advice.clone()),
        declare,
        alignments: screen::fainter_rows(replayer, flags, &explanation)?,
        onsets: screen::onsets(replayer.rows, &explanation),
        ..found
    })
}
