//! Detects mistakes in how a capture was made. Each check needs a pattern in every probed row, so a
//! fault in some slots, or from some step on, is left to the judge.

use std::collections::HashSet;

use super::logits::{Logits, is_masked};
use super::probe::{self, Probe, distance, fit, largest, median};
use super::{Draft, Reading, another_vocabulary};
use crate::data::{Row, argmax, regret};
use crate::support::{Error, Result};

/// Logits within this distance of the reference's (see `probe::distance`) belong to the same step.
const SAME_STEP_DISTANCE: f32 = 0.2;
/// Logits beyond this distance at the first step are unrelated to the reference's.
const UNRELATED_DISTANCE: f32 = 0.5;
/// Smaller vocabularies belong to toy models, whose prompts are not language.
const SMALLEST_REAL_VOCABULARY: usize = 8000;
const SAVE_RAW: &str = "save the raw logits: with transformers, pass output_logits=True to \
    generate and save `logits`, not `scores`";

pub fn check(draft: &Draft, probes: &[Probe], reading: &Reading) -> Result<()> {
    let Some(logits) = &draft.logits else { return foreign_tokens(&draft.rows, probes, reading) };
    foreign_logits(logits, probes, reading)?;
    let processing = probabilities(probes)
        .or_else(|| truncation(probes))
        .or_else(|| temperature(probes, logits, reading))
        .or_else(|| repetition_penalty(probes));
    if let Some(processing) = processing {
        return Err(processed(logits, &processing));
    }
    shift(&draft.rows, logits, probes)
}

pub fn processed(logits: &Logits, how: &str) -> Error {
    let cause = format!("`{}` holds processed scores, not raw logits: {how}", logits.name);
    Error::input(cause, SAVE_RAW)
}

/// Columns past the vocabulary are padding if they are all alike, or if the rest fit the model.
fn foreign_logits(logits: &Logits, probes: &[Probe], reading: &Reading) -> Result<()> {
    let first = logits.read_padded(0, 0)?;
    let extra = &first[reading.vocabulary.size..];
    let is_filler = |&value: &f32| value == extra[0] || !value.is_finite() || is_masked(value);
    let fits = |probe: &Probe| {
        fit(&probe.captured[0], &probe.expected[0]).scaled_distance < UNRELATED_DISTANCE
    };
    let is_truncated = extra.iter().all(|&value| is_masked(value))
        && extra.len() > 1024
        && first.iter().filter(|&&value| is_masked(value)).count() > 2 * extra.len();
    if (extra.iter().all(is_filler) && !is_truncated) || probes.iter().any(fits) {
        return Ok(());
    }
    let evidence = format!("`{}` has {} values a step", logits.name, logits.width());
    Err(another_vocabulary(evidence, reading.vocabulary))
}

/// Tokens without logits are from another vocabulary if the reference predicts none of the rows,
/// and either an id is out of range or the reference finds the prompts unlikely too.
fn foreign_tokens(rows: &[Row], probes: &[Probe], reading: &Reading) -> Result<()> {
    let size = reading.vocabulary.size;
    let is_predicted = |probe: &Probe| {
        let picks = probe.expected.iter().zip(&probe.row.tokens);
        4 * picks.filter(|&(logits, &token)| argmax(logits) == token).count()
            >= probe.expected.len()
    };
    if probes.iter().all(is_predicted) {
        return Ok(());
    }
    let unknown = rows.iter().flat_map(|row| &row.tokens).find(|&&id| id as usize >= size);
    if let (Some(id), false) = (unknown, probes.iter().any(is_predicted)) {
        return Err(another_vocabulary(format!("its tokens include id {id}"), reading.vocabulary));
    }
    if size < SMALLEST_REAL_VOCABULARY || probes.iter().filter(|p| is_predicted(p)).count() > 1 {
        return Ok(());
    }
    let mut regrets = Vec::new();
    for Probe { row, .. } in probes {
        let prompt = &row.prompt_tokens[..row.prompt_tokens.len().min(2 * probe::STEPS)];
        let expected = reading.expected(prompt, prompt.len())?;
        regrets.extend(expected.iter().zip(&prompt[1..]).map(|(logits, &id)| regret(logits, id)));
    }
    // The tokens of real text are typically 1 to 3 below the best logit, and stray ids about 10.
    if regrets.len() >= 8 && median(regrets.into_iter()) > 7.0 {
        let evidence = "even its prompts are nonsense to the reference";
        return Err(another_vocabulary(evidence, reading.vocabulary));
    }
    Ok(())
}

fn probabilities(probes: &[Probe]) -> Option<String> {
    let sums_to_one = |values: &Vec<f32>| {
        values.iter().all(|&p| p >= 0.0) && (values.iter().sum::<f32>() - 1.0).abs() < 0.05
    };
    let all = probes.iter().all(|probe| sums_to_one(&probe.captured[0]));
    all.then(|| "they are probabilities, which sum to 1".to_owned())
}

/// Top-k, top-p and min-p mask exactly the tokens below some rank.
fn truncation(probes: &[Probe]) -> Option<String> {
    let masks_the_tail = |(captured, expected, before): (&[f32], &[f32], Vec<u32>)| {
        // A penalty may have moved the tokens already seen.
        let seen: HashSet<u32> = before.into_iter().collect();
        let (mut best_masked, mut worst_kept, mut masked) =
            (f32::NEG_INFINITY, largest(expected), 0);
        for (id, (&value, &logit)) in (0..).zip(captured.iter().zip(expected)) {
            match is_masked(value) {
                true if seen.contains(&id) => masked += 1,
                true => (best_masked, masked) = (best_masked.max(logit), masked + 1),
                false => worst_kept = worst_kept.min(logit),
            }
        }
        let slack = fit(expected, expected).spread / 2.0;
        (captured.len() / 8..captured.len()).contains(&masked) && best_masked <= worst_kept + slack
    };
    let all = probes.iter().all(|probe| probe.steps().next().is_some_and(masks_the_tail));
    all.then(|| "all but the best tokens are -inf, as after top-k or top-p".to_owned())
}

/// Detects logits that were divided by a temperature. A device with a wrong scale looks the same,
/// so the factor must be the declared temperature or a round number, unless the file calls the
/// values scores.
fn temperature(probes: &[Probe], logits: &Logits, reading: &Reading) -> Option<String> {
    let fits: Vec<_> = probes.iter().map(|p| fit(&p.captured[0], &p.expected[0])).collect();
    let divisor = 1.0 / median(fits.iter().map(|fit| fit.slope));
    let is_scaled = |fit: &probe::Fit| {
        (fit.slope * divisor - 1.0).abs() < 0.03
            && fit.scaled_distance < SAME_STEP_DISTANCE
            && fit.scaled_distance < fit.distance / 2.0
    };
    let is_near = |value: f32| (divisor / value - 1.0).abs() < 0.015;
    let is_round =
        (divisor - 1.0).abs() > 0.08 && divisor < 2.1 && is_near((divisor * 10.0).round() / 10.0);
    let is_expected =
        is_round || is_near(reading.options.sampling.temperature) || logits.name == "scores";
    (divisor > 0.0 && (divisor - 1.0).abs() > 0.03 && is_expected && fits.iter().all(is_scaled)).then(|| {
        format!(
            "they are divided by {divisor:.2}, as by a temperature (if none was set, the device \
             scales its logits wrongly)"
        )
    })
}

pub fn penalise(logit: f32, penalty: f32) -> f32 {
    if logit > 0.0 { logit / penalty } else { logit * penalty }
}

fn repetition_penalty(probes: &[Probe]) -> Option<String> {
    let penalty = |probe: &Probe| {
        let (mut seen, mut noise) = (Vec::new(), Vec::new());
        for (captured, expected, before) in probe.steps() {
            let fit = fit(captured, expected);
            noise.push(fit.distance * fit.spread);
            let offset = median(captured.iter().zip(expected).map(|(a, e)| a - e));
            let ids: HashSet<usize> = before.into_iter().map(|id| id as usize).collect();
            seen.extend(ids.into_iter().map(|id| (captured[id] - offset, expected[id])));
        }
        seen.retain(|(value, _)| value.is_finite());
        let penalty = median(seen.iter().map(|&(a, e)| if e > 0.0 { e / a } else { a / e }));
        let left_by = |penalty| median(seen.iter().map(|&(a, e)| (a - penalise(e, penalty)).abs()));
        let is_explained = left_by(1.0) > 2.0 * left_by(penalty).max(median(noise.into_iter()));
        (is_explained && penalty > 1.02).then_some(penalty)
    };
    let penalties: Vec<f32> = probes.iter().map(penalty).collect::<Option<_>>()?;
    let penalty = median(penalties.into_iter());
    Some(format!("tokens already seen are lowered, as by a repetition penalty of {penalty:.2}"))
}

/// Detects tokens that are off by one step from their logits. If the logits are right for the
/// tokens that were fed, the device's sampler is at fault, not the capture.
fn shift(rows: &[Row], logits: &Logits, probes: &[Probe]) -> Result<()> {
    let is_aligned = |probe: &Probe| {
        median(probe.steps().skip(1).map(|(a, e, _)| distance(a, e))) < SAME_STEP_DISTANCE
    };
    if 2 * probes.iter().filter(|probe| is_aligned(probe)).count() > probes.len() {
        return Ok(());
    }
    // The regret of the tokens one step earlier, at the same step, and one step later.
    let mut totals = [0.0; 3];
    for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.forced.is_none()) {
        let mut sums = [0.0; 3];
        for (before, tokens) in row.tokens.windows(3).take(probe::STEPS).enumerate() {
            let values = logits.read(index, before + 1)?;
            (0..3).for_each(|n| sums[n] += regret(&values, tokens[n]));
        }
        if sums[1] < sums[0].min(sums[2]) {
            return Ok(());
        }
        (0..3).for_each(|n| totals[n] += sums[n]);
    }
    // In a loop of two tokens both neighbours fit, and the other rows decide.
    let (total, neighbour) =
        if totals[0] < totals[2] { (totals[0], "s - 1") } else { (totals[2], "s + 1") };
    let is_shifted = total < totals[1] / 3.0;
    if !is_shifted {
        return Ok(());
    }
    Err(Error::input(
        format!(
            "the logits are shifted by one step: in every row, `{}`[b, s] is what \
             tokens[b, {neighbour}] was picked from",
            logits.name
        ),
        "logits[b, s] must be what tokens[b, s] was picked from; step 0 is the prefill's",
    ))
}
