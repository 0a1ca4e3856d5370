//! Statistics in, flagged rows out.

use super::{logits, tokens};
use crate::data::{Flag, Known, Measured, Sensitivity, Sign};

/// With fewer tokens than this and no logits, even salad could go unnoticed.
const FEWEST_TOKENS_ALONE: usize = 8;

/// What a team has settled beforehand.
#[derive(Clone, Default)]
pub struct Policy {
    /// The chance that a whole healthy run fails.
    pub false_alarm_rate: f64,
    /// The level of the last accepted run, which can tighten the band.
    pub accepted_level: Option<f32>,
    pub known: Vec<Known>,
    /// Each of these keeps the run from being a pass.
    pub doubts: Vec<String>,
}

impl Policy {
    pub fn new(false_alarm_rate: f64, accepted_level: Option<f32>) -> Self {
        Self { false_alarm_rate, accepted_level, ..Self::default() }
    }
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

pub fn flag(rows: &[Measured], policy: &Policy) -> Judgement {
    // The budget is shared out, so that the whole run stays within it however many rows it has.
    let budget = policy.false_alarm_rate;
    let (mut flags, sensitivity) = logits::judge(rows, budget * 0.6, policy.accepted_level);
    for flag in tokens::judge(rows, budget * 0.3) {
        let repeats = |other: &Flag| other.row == flag.row && other.onset <= flag.onset + 1;
        // Wrong logits give wrong tokens, which are then no news.
        let is_news = flag.sign == Sign::Picks || !flags.iter().any(|other| other.row == flag.row);
        if is_news && !flags.iter().any(|other| other.sign == Sign::NonFinite && repeats(other)) {
            flags.push(flag);
        }
    }
    for (row, measured) in rows.iter().enumerate() {
        flags.extend(measured.text_damage.map(|damage| Flag::new(row, Sign::Text, damage.step)));
    }
    flags.sort_by_key(|flag| (flag.row, flag.sign));
    let steps: usize = rows.iter().map(|row| row.steps.len()).sum();
    Judgement {
        flags,
        conclusive: sensitivity.is_some() || steps >= FEWEST_TOKENS_ALONE,
        sensitivity,
    }
}
