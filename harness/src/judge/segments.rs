//! The test of one row alone: is any stretch of its steps above the band?

use std::ops::Range;

use super::band::{Band, critical_value};

/// Healthy error has rare spikes. One step must reach this log-ratio to be more than that,
/// and longer stretches a falling share of it.
pub const SPIKE: f32 = 3.2;
/// In a stretch of several steps, none counts for more than this.
const MOST_FROM_ONE_STEP: f32 = 2.3;

/// Overlapping windows amount to about this many independent tests for each length that they move.
const TESTS_A_LENGTH: usize = 2;

/// For one length of row: each length of window, and how far above its ceiling a healthy window's mean can lie.
pub type Margins = Vec<(usize, f32)>;

/// `budget` is the row's. Each length gets an equal share, for all the places where it fits.
pub fn margins(band: &Band, budget: f64, steps: usize) -> Margins {
    let count = lengths(steps).count();
    let margin = |length: usize| {
        let places = 1 + ((steps - length) * TESTS_A_LENGTH.min(length)).div_ceil(length);
        let by_chance = critical_value(budget, count * places) * band.deviation(length);
        (length, by_chance.max(SPIKE / (length as f32).powf(0.75)))
    };
    lengths(steps).map(margin).collect()
}

/// Lengths grow by about a half each, which loses little and keeps long rows cheap.
fn lengths(steps: usize) -> impl Iterator<Item = usize> {
    let growing = std::iter::successors(Some(1), |length| Some(length + 1 + length / 3));
    growing.take_while(move |&length| length < steps).chain((steps > 0).then_some(steps))
}

/// The first stretch to end that is above the band, as steps of the row.
pub fn first_above(band: &Band, row: usize, margins: &Margins) -> Option<Range<usize>> {
    let signal = band.signals[row].iter().enumerate();
    let (steps, values): (Vec<usize>, Vec<f32>) =
        signal.filter_map(|(step, value)| Some((step, (*value)? - band.ceilings[row]))).unzip();
    let mut sums = vec![0f64];
    for value in &values {
        sums.push(sums[sums.len() - 1] + f64::from(value.min(MOST_FROM_ONE_STEP)));
    }
    (1..=values.len()).find_map(|end| {
        let is_above = |&&(length, margin): &&(usize, f32)| match length {
            1 => values[end - 1] > margin,
            _ => (sums[end] - sums[end - length]) as f32 / length as f32 > margin,
        };
        let (length, _) = margins.iter().filter(|(length, _)| *length <= end).find(is_above)?;
        Some(steps[end - length]..steps[end - 1] + 1)
    })
}
