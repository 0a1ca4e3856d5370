//! One token's log-probability against the reference's, in units of what rounding costs it.

use super::expected::Expected;
use crate::data::{Dtype, Errors, Gauge, Sampling, Step, TYPICAL_DRAW};
use crate::support::Quadrature;

/// What summing a softmax in f32 loses for each token of the vocabulary, in nats.
const SUMMATION_LOSS: f32 = 4e-9;
/// How much probability rounding can move across the top-p boundary.
const TOP_P_SLACK: f32 = 0.02;
/// How many rivals' logits are followed into a log-probability.
const RIVALS_KEPT: usize = 12;

pub fn compare(
    expected: &Expected,
    id: u32,
    value: f32,
    under: Sampling,
    dtype: Dtype,
    step: &mut Step,
) {
    let (logits, index) = (expected.logits, id as usize);
    let exact = under.logprob(logits, index);
    // The engine's filter may have kept a token more or fewer than the reference's.
    let shifts = [-TOP_P_SLACK, TOP_P_SLACK].into_iter().filter(|_| under.top_p < 1.0);
    let shifted =
        shifts.map(|by| Sampling { top_p: under.top_p + by, ..under }.logprob(logits, index));
    let (low, high) = shifted.fold((exact, exact), |(low, high), it| (low.min(it), high.max(it)));
    let error = value.max(-1e9) - value.clamp(low, high);

    let twin =
        Vec::from_iter(logits.iter().zip(expected.twin_errors).map(|(logit, error)| logit + error));
    let twin = if twin.is_empty() { exact } else { under.logprob(&twin, index) };
    step.mismatch = Some([exact - value.max(-1e9), exact - twin]);

    let noise = rounding(expected, id, exact, under.temperature, dtype);
    let floor = storage(value).in_quadrature(SUMMATION_LOSS * logits.len() as f32 + 1e-6);
    // A nearly certain token's log-probability hardly moves with the logits, so it is skipped
    // unless its error is well above the floor.
    if noise > floor || error.abs() > 3.0 * floor {
        // Gauges are in logits, so convert: this is the logit error that would move the value so
        // far.
        let times = error.abs() / (TYPICAL_DRAW * noise.in_quadrature(floor));
        let gauge = Gauge { error: times * expected.top_noise, noise: expected.top_noise };
        step.errors = Some(Errors { plain: gauge, head: gauge, peak: gauge });
        step.sparse_errors.push((id, error));
        let slope = -exact.exp_m1() / under.temperature / noise.in_quadrature(floor);
        step.gradient = gradient(expected, id, under.temperature, slope);
    }
}

/// The token's own logit raises its log-probability by `slope`. The best rivals stand in for all
/// the others, which lower it by as much between them.
fn gradient(expected: &Expected, id: u32, temperature: f32, slope: f32) -> Vec<(u32, f32)> {
    let rivals = Vec::from_iter(expected.top.iter().filter(|it| it.0 != id).take(RIVALS_KEPT));
    let odds = |logit: f32| ((logit - rivals[0].1) / temperature).exp();
    let total: f32 = rivals.iter().map(|it| odds(it.1)).sum();
    let lowering = rivals.iter().map(|&&(rival, logit)| (rival, -slope * odds(logit) / total));
    lowering.chain([(id, slope)]).filter(|it| it.1.is_finite()).collect()
}

/// The standard deviation of the twin's error in this log-probability. That error is the token's own,
/// less the mean of all tokens' by their probability, so it shrinks as the token grows certain.
fn rounding(expected: &Expected, id: u32, logprob: f32, temperature: f32, dtype: Dtype) -> f32 {
    let own = expected.logits[id as usize];
    // A larger logit is rounded more coarsely than the average of the best.
    let rounded = |logit: f32| dtype.ulp(logit).powi(2) / 12.0;
    let usual =
        expected.top.iter().map(|it| rounded(it.1)).sum::<f32>() / expected.top.len() as f32;
    let variance = |logit: f32| expected.top_noise.powi(2) + (rounded(logit) - usual).max(0.0);
    let chance = |logit: f32| (logprob + (logit - own) / temperature).min(0.0).exp();
    let rivals = expected.top.iter().filter(|&&(rival, _)| rival != id);
    let of_rivals: f32 = rivals.map(|&(_, logit)| chance(logit).powi(2) * variance(logit)).sum();
    // The best tokens are alike and err alike, so a far one may differ from them by more.
    let is_far = expected.top.iter().all(|&(best, _)| best != id);
    let of_own = variance(own).max(if is_far { expected.plain_noise.powi(2) } else { 0.0 });
    (logprob.exp_m1().powi(2) * of_own + of_rivals).sqrt() / temperature
}

/// The rounding error of storing `value` in 16 bits or with few decimals, if its digits suggest
/// that.
fn storage(value: f32) -> f32 {
    let has_decimals = |step: &f64| ((f64::from(value) / step).round() * step) as f32 == value;
    let decimal = [1e-3, 1e-4].into_iter().find(has_decimals).unwrap_or(0.0) as f32;
    Dtype::narrowest_for(&[value]).ulp(value).max(decimal).min(0.25) / 12f32.sqrt()
}
