//! The chance that a whole healthy job fails, and how its parts share it.

use crate::support::{Error, Result};

const LEAST_RATE: f64 = 1e-9;

pub fn check_false_alarm_rate(rate: f64) -> Result<()> {
    if (LEAST_RATE..=0.5).contains(&rate) {
        return Ok(());
    }
    Err(Error::input(
        format!("the false-alarm rate cannot be {rate}"),
        "give a fraction from 1e-9 to 0.5, such as 0.01 for 1%",
    ))
}

/// A Bonferroni split: the rate for `own` of a job's `all` equal parts, so that the whole job stays
/// within `rate`.
pub fn share_of_rate(rate: f64, own: usize, all: usize) -> f64 {
    if own == all { rate } else { (rate * own as f64 / all as f64).max(LEAST_RATE) }
}
