//! What a reader of a flagged row's text would see. A symptom is never a finding by itself.

use crate::data::{Flag, Measured, Pass, Sign, Step, Symptom};

const LONGEST_PERIOD: usize = 16;
const FEWEST_COPIES: usize = 3;
const SHORTEST_LOOP: usize = 6;
/// A token this many logits below the reference's best is no near-tie.
const CLEAR_REGRET: f32 = 1.0;
/// Nats a token beyond what the reference expects of its own text.
const SALAD_SURPRISE: f32 = 2.5;

pub fn of(row: &Measured, flag: &Flag) -> Option<Symptom> {
    let steps = row.steps.get(flag.onset..).unwrap_or_default();
    if flag.sign == Sign::NonFinite || steps.iter().any(|step| step.non_finite) {
        return Some(Symptom::NonFinite);
    }
    if row.row.pass == Pass::Forced || flag.sign >= Sign::Text {
        return None;
    }
    let ends_wrongly = |step: &Step| step.ends_text && step.regret > CLEAR_REGRET;
    if row.row.tokens.is_empty() || row.steps.first().is_some_and(ends_wrongly) {
        return Some(Symptom::Empty);
    }
    let tokens = row.row.tokens.get(flag.onset..).unwrap_or_default();
    let excess: f32 = steps.iter().map(|step| step.surprise - step.entropy).sum();
    if has_unnatural_loop(tokens, steps) {
        Some(Symptom::Repetition)
    } else if steps.len() > 2 && excess > SALAD_SURPRISE * steps.len() as f32 {
        Some(Symptom::Gibberish)
    } else {
        steps
            .iter()
            .find(|step| step.ends_text)
            .is_some_and(ends_wrongly)
            .then_some(Symptom::EarlyStop)
    }
}

/// Once a loop has gone round a few times the reference continues it too, so it is the
/// device's own only if the reference objects somewhere inside it.
fn has_unnatural_loop(tokens: &[u32], steps: &[Step]) -> bool {
    let length = tokens.len().min(steps.len());
    (1..=LONGEST_PERIOD).any(|period| {
        let (mut repeated, mut objected) = (0, false);
        (period..length).any(|index| {
            if tokens[index] == tokens[index - period] {
                repeated += 1;
                objected |= steps[index].regret > CLEAR_REGRET;
            } else {
                (repeated, objected) = (0, false);
            }
            objected && repeated + period >= SHORTEST_LOOP.max(FEWEST_COPIES * period)
        })
    })
}
