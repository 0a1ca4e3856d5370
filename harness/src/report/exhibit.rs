//! What in a flagged row shows its fault: which tokens to mark, and which step to link to.

use serde::Serialize;

use crate::data::{Finding, FlaggedRow, Measured, Step, UnfairDraws};

/// Where logits are wrong, a drawn token is marked if the reference finds it this many times less
/// likely than its best.
const IMPLAUSIBLE_ODDS: f32 = 1000.0;

/// Which part of a row is wrong.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fault {
    Logits,
    Tokens,
    /// Its text, its stop or its prompt. The tokens are then no evidence.
    Text,
}

impl Fault {
    pub fn of(row: &Measured, flag: &FlaggedRow) -> Self {
        let of_prompt = row.row.call.prompt_difference().map(|_| 0);
        let of_text = [row.text_damage.map(|it| it.step), row.overrun, of_prompt];
        match flag.has_wrong_logits() {
            true => Self::Logits,
            false if of_text.contains(&Some(flag.step)) => Self::Text,
            false => Self::Tokens,
        }
    }
}

pub fn unfair_draws(row: &Measured, flag: Option<&FlaggedRow>) -> Option<UnfairDraws> {
    flag.filter(|flag| Fault::of(row, flag) == Fault::Tokens).and_then(|_| UnfairDraws::of(row))
}

/// The steps of a sampled row whose tokens show the fault. Its other tokens may rightly be any.
pub fn suspects(row: &Measured, flag: &FlaggedRow) -> Vec<usize> {
    let sampling = row.row.sampling;
    if sampling.is_greedy() || Fault::of(row, flag) != Fault::Logits {
        return unfair_draws(row, Some(flag)).map_or(Vec::new(), |unfair| unfair.steps);
    }
    let is_implausible =
        |&at: &usize| row.steps[at].regret > sampling.temperature * IMPLAUSIBLE_ODDS.ln();
    (flag.step..row.steps.len()).filter(is_implausible).collect()
}

/// The row and step that show a finding best. `preferred` is the row of its example.
pub fn clearest<'f>(
    finding: &'f Finding,
    preferred: Option<&'f FlaggedRow>,
    rows: &'f [Measured],
) -> Option<(&'f FlaggedRow, &'f Measured, usize)> {
    let measured = |flag: &'f FlaggedRow| Some((flag, rows.get(flag.row?)?));
    let (flag, row) = preferred.and_then(measured).or_else(|| {
        let all = finding.rows.iter().filter_map(measured);
        all.min_by_key(|(flag, row)| (std::cmp::Reverse(suspects(row, flag).len()), flag.step))
    })?;
    let step = suspects(row, flag).first().copied().or_else(|| clearest_in_logits(row, flag));
    Some((flag, row, step.unwrap_or(flag.step)))
}

/// The first step at which a large error changes the token, or else the step with the largest error.
fn clearest_in_logits(row: &Measured, flag: &FlaggedRow) -> Option<usize> {
    let typical = flag.ratio?;
    let ratio = |step: &Step| {
        step.errors
            .map_or(0.0, |it| it.channels().map(|it| it.ratio()).into_iter().fold(0.0, f32::max))
    };
    let steps = || row.steps.iter().enumerate().skip(flag.step);
    let changes_token = |step: &Step| step.flipped() && row.row.sampling.is_greedy();
    let flipped = steps().find(|(_, step)| changes_token(step) && 2.0 * ratio(step) >= typical);
    Some(flipped.or_else(|| steps().max_by(|a, b| ratio(a.1).total_cmp(&ratio(b.1))))?.0)
}
