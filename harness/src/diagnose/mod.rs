//! Answers the judge's questions by replaying faults on the reference, and puts findings in words.
//!
//! Nothing here knows which backend ran, or whether a fault was injected.

mod by_tokens;
mod describe;
mod fit;
mod lanes;
mod pattern;
mod region;
mod replay;
mod rounding;
mod sampler;
mod screen;
mod search;
mod serving;
mod suspects;
#[cfg(test)]
mod tests;
mod trial;

pub use describe::explain;
use pattern::Match;
pub use replay::Replayer;
pub use rounding::varying_share;

use crate::data::{Diagnosis, Direction, Evidence, Flag, Measured, Question, Scope, Sign};
use crate::reference::fault::Portion;
use crate::support::Result;

/// About what trying coarser numerics takes from the budget, in tokens.
const RECOGNISING: u64 = 2000;

pub fn answer(replayer: &mut Replayer, question: Question, evidence: &mut Evidence) -> Result<()> {
    match question {
        Question::Direction { rows, false_alarm_rate } => {
            replayer.progress.begin("Looking for faults below the noise", 0);
            evidence.direction = Some(screen::direction(replayer, rows, false_alarm_rate)?);
        }
        Question::Cause(flags) => {
            let diagnosis = match flags[0].sign {
                Sign::Picks => diagnosis(sampler::cause(replayer.rows, &flags)),
                Sign::Text | Sign::Stop | Sign::Template | Sign::Tokenizer => {
                    diagnosis(serving::cause(replayer.rows, &flags))
                }
                Sign::Changed => Diagnosis::default(),
                Sign::Logits if flags[0].scope == Scope::Uniform => {
                    diagnose_uniform(replayer, &flags)?
                }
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

/// Numerics come first: under quantised weights, a loose match with a fault would be chance.
fn diagnose_uniform(replayer: &mut Replayer, flags: &[Flag]) -> Result<Diagnosis> {
    replayer.progress.begin("Replaying coarser numerics on the reference", 0);
    let is_paid = replayer.spend(RECOGNISING);
    let numerics = is_paid.then(|| rounding::recognise(replayer, flags)).transpose()?.flatten();
    numerics.map_or_else(|| diagnose(replayer, flags), Ok)
}

fn diagnose(replayer: &mut Replayer, flags: &[Flag]) -> Result<Diagnosis> {
    let rows = replayer.rows;
    let by_pattern = by_pattern(rows, flags);
    if by_pattern.as_ref().is_some_and(|found| found.is_confirmed) {
        return Ok(diagnosis(by_pattern));
    }
    replayer.progress.begin("Trying known faults on the reference", 0);
    let mut outcome = search::search(replayer, flags)?;
    let trial::Tally { tried, untried } = &mut outcome.tally;
    if let Some(search::Confirmed { kind, hypothesis, portion, rows: count, ratios }) =
        outcome.confirmed
    {
        let reason = describe::replay(&(hypothesis.words() + &portion.words()), count, ratios);
        let found = diagnosis(Some(Match::sure(kind, reason)));
        if portion != Portion::Whole {
            return Ok(found);
        }
        let declared = hypothesis.declaration().filter(|_| flags[0].scope != Scope::Local);
        let advice = (declared.as_ref())
            .map(|it| format!("If the device is meant to do so, declare it: {}", it.join(" ")));
        let declare = declared.map_or(Vec::new(), Vec::from);
        return Ok(Diagnosis {
            advice: advice.or(Some(kind.advice.into())),
            declare,
            alignments: screen::fainter_rows(replayer, flags, hypothesis)?,
            onsets: screen::onsets(rows, hypothesis),
            ..found
        });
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
    }
    let window = replayer.reference.model.config.any_window();
    let guess = by_pattern.or(outcome.nearest).or_else(|| pattern::suggestion(rows, flags, window));
    let (tried, untried) = (tried.difference(untried).count(), untried.iter().copied().collect());
    Ok(Diagnosis { tried, untried, ..diagnosis(guess) })
}
