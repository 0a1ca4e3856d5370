//! Answers the judge's questions by replaying faults on the reference, and puts findings in words.
//!
//! Nothing here knows which backend ran, or whether a fault was injected.

mod by_tokens;
mod describe;
mod fit;
mod pattern;
mod replay;
mod rounding;
mod screen;
mod search;
mod suspects;
#[cfg(test)]
mod tests;

pub use describe::explain;
use pattern::Match;
pub use replay::Replayer;
use rounding::Recognised;
pub use rounding::varying_share;

use crate::data::{Diagnosis, Direction, Evidence, Flag, Measured, Question, Scope, Sign};
use crate::support::Result;

pub fn answer(replayer: &mut Replayer, question: Question, evidence: &mut Evidence) -> Result<()> {
    match question {
        Question::Direction { rows, budget } => {
            replayer.progress.begin("Looking for faults below the noise", 0);
            evidence.direction = Some(screen::direction(replayer, rows, budget)?);
        }
        Question::Cause(flags) => {
            let diagnosis = match flags[0].sign {
                Sign::Picks => confirmed(pattern::of_picks(replayer.rows, &flags)),
                Sign::Text => confirmed(pattern::of_text(replayer.rows, &flags)),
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
        Sign::Picks => pattern::of_picks(rows, &flags),
        Sign::Text => pattern::of_text(rows, &flags),
        _ => pattern::unmistakable(rows, &flags),
    };
    evidence.diagnoses.push((flags, confirmed(cause)));
}

fn confirmed(cause: Option<Match>) -> Diagnosis {
    let Some((kind, reason)) = cause else { return Diagnosis::default() };
    let (cause, advice) = (Some(kind.name), Some(kind.advice.into()));
    Diagnosis { cause, reason: Some(reason), advice, ..Diagnosis::default() }
}

/// Numerics come first: under quantised weights, a loose match with a fault would be chance.
fn diagnose_uniform(replayer: &mut Replayer, flags: &[Flag]) -> Result<Diagnosis> {
    replayer.progress.begin("Replaying coarser numerics on the reference", 0);
    let guess = match rounding::recognise(replayer, flags)? {
        Some(
            Recognised::Confirmed(diagnosis) | Recognised::Guess { diagnosis, has_weights: true },
        ) => return Ok(diagnosis),
        Some(Recognised::Guess { diagnosis, .. }) => Some(diagnosis),
        None => None,
    };
    let fault = diagnose(replayer, flags)?;
    Ok(guess
        .filter(|_| fault.cause.is_none())
        .map(|guess| Diagnosis { tried: fault.tried, ..guess })
        .unwrap_or(fault))
}

fn diagnose(replayer: &mut Replayer, flags: &[Flag]) -> Result<Diagnosis> {
    let rows = replayer.rows;
    if let found @ Some(_) = pattern::unmistakable(rows, flags) {
        return Ok(confirmed(found));
    }
    replayer.progress.begin("Trying known faults on the reference", 0);
    let outcome = search::search(replayer, flags)?;
    if let Some(search::Confirmed { kind, hypothesis, rows: count, ratios }) = outcome.confirmed {
        let reason = describe::replay(&hypothesis.words(), count, ratios);
        let format = hypothesis.cache_format().filter(|_| flags[0].scope != Scope::Local);
        let declare = format.map_or(Vec::new(), |it| vec!["--kv-cache".into(), it.to_string()]);
        let advice = format
            .map(|it| format!("If the device is meant to round so, declare it: --kv-cache {it}"));
        return Ok(Diagnosis {
            advice: advice.or(Some(kind.advice.into())),
            declare,
            alignments: screen::fainter_rows(replayer, flags, hypothesis)?,
            onsets: screen::onsets(rows, hypothesis),
            ..confirmed(Some((kind, reason)))
        });
    }
    let mut cause = pattern::of_reuse(rows, flags);
    if cause.is_none() {
        cause = pattern::overflow(replayer, flags)?;
    }
    if cause.is_none() && outcome.tried == 0 {
        cause = by_tokens::search(replayer, flags)?;
    }
    Ok(Diagnosis { tried: if cause.is_some() { 0 } else { outcome.tried }, ..confirmed(cause) })
}
