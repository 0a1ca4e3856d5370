//! Which precision to judge a capture by.

use std::collections::HashSet;

use super::Reading;
use super::logits::{Logits, is_masked};
use super::probe::{Probe, largest};
use crate::data::Dtype;
use crate::support::container::Element;

/// A dtype is inferred only from at least this many distinct values. Fewer could be round by
/// chance.
const MIN_DISTINCT_VALUES: usize = 8;

pub fn choose(logits: Option<&Logits>, probes: &[Probe], reading: &mut Reading) -> Dtype {
    let stored = match logits.map(Logits::element) {
        Some(Element::Bf16) => Dtype::Bf16,
        Some(Element::F16) => Dtype::F16,
        _ => Dtype::F32,
    };
    match (reading.options.dtype, logits) {
        (Some(claimed), _) => at_least(stored, claimed, reading),
        (None, None) => {
            reading.note("nothing in the file shows the device's precision: judging as bf16; --dtype says otherwise");
            Dtype::Bf16
        }
        (None, Some(_)) => {
            let most_show = |dtype: &Dtype| {
                let shows = |probe: &&Probe| shows(*dtype, &probe.captured[0], &probe.expected[0]);
                *dtype == stored || 2 * probes.iter().filter(shows).count() >= probes.len()
            };
            let dtype = [Dtype::Bf16, Dtype::F16].into_iter().find(most_show).unwrap_or(Dtype::F32);
            reading.note(format!(
                "the logits have the precision of {dtype}: judging as that; --dtype says otherwise"
            ));
            dtype
        }
    }
}

/// Uses the coarser of the two dtypes, so that the device is not blamed for rounding by the file's
/// format.
pub fn at_least(stored: Dtype, claimed: Dtype, reading: &mut Reading) -> Dtype {
    if stored.ulp(1.0) <= claimed.ulp(1.0) {
        return claimed;
    }
    reading.note(format!(
        "the logits are stored in 16 bits, so they are judged as {stored}, not {claimed}"
    ));
    stored
}

/// Whether the values were once numbers of `dtype`, even if a constant has been taken off since,
/// as in log-probabilities.
fn shows(dtype: Dtype, captured: &[f32], expected: &[f32]) -> bool {
    let usable = || captured.iter().zip(expected).filter(|(a, _)| a.is_finite() && !is_masked(**a));
    if usable().all(|(&value, _)| dtype.round(value) == value) {
        return usable().map(|(value, _)| value.to_bits()).collect::<HashSet<_>>().len()
            >= MIN_DISTINCT_VALUES;
    }
    // The reference gives each logit's size, and so the spacing of the dtype's values there.
    let size = expected.iter().fold(0f32, |size, logit| size.max(logit.abs())) / 2.0;
    let large: Vec<f32> = usable().filter(|(_, e)| e.abs() >= size).map(|(&a, _)| a).collect();
    let (gap, top) = (dtype.ulp(size * 0.9), largest(&large));
    let is_on_grid = |value: &f32| {
        let gaps = (top - value) / gap;
        (gaps - gaps.round()).abs() < 0.05
    };
    large.len() >= MIN_DISTINCT_VALUES
        && large.iter().any(|&value| value < top)
        && large.iter().all(is_on_grid)
}
