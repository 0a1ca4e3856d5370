//! Numbers in, verdict out: which rows are wrong, and from which step.
//!
//! Nothing here touches a file, a model or a backend.

pub mod aligned;
mod band;
pub mod coverage;
mod logits;
mod onset;
mod pooled;
mod segments;
pub mod symptom;
mod tokens;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::stats::Measured;

pub use band::{ALLOWANCE, level, median};

/// The part of the false-alarm budget that [`judge`] leaves for the [`aligned`] test.
pub const DIRECTION_SHARE: f64 = 0.1;
const LEAST_RATE: f64 = 1e-9;
/// With fewer tokens than this and no logits, even salad could go unnoticed.
const FEWEST_TOKENS_ALONE: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The chance that a whole healthy run fails.
    pub false_alarm_rate: f64,
    /// The [`level`] of the last accepted run, which can tighten the band.
    pub accepted_level: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sign {
    /// Logits are too far from the reference's.
    Logits,
    NonFinite,
    /// Without logits to compare, the tokens are not what the reference would give.
    Tokens,
    /// The tokens are not fair picks from the device's own logits.
    Picks,
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Flag {
    /// An index into the judged rows.
    pub row: usize,
    pub sign: Sign,
    pub onset: usize,
    /// The error in the first steps that show it, as a multiple of the twin's.
    pub ratio: Option<f32>,
    /// The same, from the onset for as long as it lasts.
    pub level: Option<f32>,
    /// The row shows the fault only together with others.
    pub pooled: bool,
}

/// How large a fault could have gone unseen, as multiples of what rounding alone costs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sensitivity {
    pub in_every_row: f32,
    pub in_one_row: f32,
    pub in_one_step: f32,
    /// What rounding alone typically costs, in logits (root mean square).
    pub noise: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Judgement {
    /// By row. A row has at most one flag about its logits or tokens, and one of each other sign.
    pub flags: Vec<Flag>,
    /// Enough was compared for the lack of flags to mean something.
    pub conclusive: bool,
    /// None without logits.
    pub sensitivity: Option<Sensitivity>,
}

pub fn check_false_alarm_rate(rate: f64) -> Result<()> {
    if (LEAST_RATE..=0.5).contains(&rate) {
        return Ok(());
    }
    Err(Error::input(
        format!("the false-alarm rate cannot be {rate}"),
        "give a fraction from 1e-9 to 0.5, such as 0.01 for 1%",
    ))
}

/// What `own` of `all` equal parts of a job may use, so that the job stays within `rate`.
pub fn share_of_rate(rate: f64, own: usize, all: usize) -> f64 {
    if own == all { rate } else { (rate * own as f64 / all as f64).max(LEAST_RATE) }
}

pub fn judge(rows: &[Measured], settings: &Settings) -> Judgement {
    // The budget is shared out, so that the whole run stays within it however many rows it has.
    let budget = settings.false_alarm_rate;
    let (mut flags, sensitivity) = logits::judge(rows, budget * 0.6, settings.accepted_level);
    for flag in tokens::judge(rows, budget * 0.3) {
        let repeats = |other: &Flag| other.row == flag.row && other.onset <= flag.onset + 1;
        // Wrong logits give wrong tokens, which are then no news.
        let is_news = flag.sign == Sign::Picks || !flags.iter().any(|other| other.row == flag.row);
        if is_news && !flags.iter().any(|other| other.sign == Sign::NonFinite && repeats(other)) {
            flags.push(flag);
        }
    }
    for (row, measured) in rows.iter().enumerate() {
        let flag =
            |onset| Flag { row, sign: Sign::Text, onset, ratio: None, level: None, pooled: false };
        flags.extend(measured.text_damage.map(|damage| flag(damage.step)));
    }
    flags.sort_by_key(|flag| (flag.row, flag.sign));
    let steps: usize = rows.iter().map(|row| row.steps.len()).sum();
    Judgement {
        flags,
        conclusive: sensitivity.is_some() || steps >= FEWEST_TOKENS_ALONE,
        sensitivity,
    }
}

#[cfg(test)]
mod tests;
