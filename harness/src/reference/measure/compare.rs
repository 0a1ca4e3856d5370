//! One step of one row against what was expected. Numbers in, numbers out.

use super::expected::{Expected, PEAK_TO_RMS};
use super::{logprob, picks};
use crate::data::{Dtype, Errors, Gauge, Picks, Sampling, Scores, Step};
use crate::support::{
    Quadrature, vectors, vectors::centre_errors, vectors::peak, vectors::rms_about,
};

const TOKENS_SHOWN: usize = 5;
/// Servers write about -9999 for a token that their filters removed.
const REMOVED: f32 = -9000.0;
/// Below this log-probability, an f32 softmax gives 0, whose logarithm is rightly -inf.
const UNDERFLOW: f32 = -85.0;
/// The most noise allowed for the storage of scores, as a share of the logits' spread. The cap
/// keeps garbage logits from inflating the tolerance.
const LARGEST_STORAGE_COST: f32 = 0.15;
/// The same cap, for an offset that no normalisation of the logits would make.
const LARGEST_COST_OF_A_SHIFT: f32 = 0.002;
const ORDINARY_SHIFT: f32 = 64.0;

pub struct Observed {
    pub scores: Scores,
    pub token: u32,
    /// In a forced row, the token that was fed in place of the pick.
    pub forced: Option<u32>,
    pub sampling: Sampling,
    pub picks: Picks,
    /// The dtype that the device claims.
    pub dtype: Dtype,
}

/// With full logits, `error` receives the centred error, and the head gauge's error is the
/// plain one until the caller projects it.
pub fn compare(expected: &Expected, observed: Observed, error: &mut [f32]) -> Step {
    let Observed { mut scores, token, forced, sampling, picks, dtype } = observed;
    let vocabulary = expected.logits.len();
    // An id that the model lacks is taken as worse than any that it has.
    let logit = expected.logits.get(token as usize).copied();
    let logit = logit.unwrap_or(expected.best_logit() - 100.0);
    let mut step = Step {
        spread: expected.spread,
        regret: expected.best_logit() - logit,
        surprise: expected.log_total - logit,
        entropy: expected.entropy,
        twin_harm: Some(expected.harm(None, forced)),
        reference_top: relative(&expected.top),
        ..Step::default()
    };
    match &mut scores {
        Scores::Full(logits) => {
            logits.truncate(vocabulary);
            step.digest = Some(vectors::digest(logits));
            step.device_top = relative(&vectors::top(logits, TOKENS_SHOWN));
            step.non_finite = !mend_underflow(expected, logits);
            if !step.non_finite {
                step.errors = Some(full_errors(expected, logits, dtype, error));
                step.harm = step
                    .device_top
                    .first()
                    .map(|best| expected.harm(Some((error, best.0)), forced));
            }
        }
        Scores::Top(top) => {
            let best = top.iter().map(|&(_, value)| value).fold(f32::NEG_INFINITY, f32::max);
            step.non_finite =
                !top.is_empty() && !best.is_finite() || top.iter().any(|(_, value)| value.is_nan());
            top.retain(|&(id, value)| {
                (id as usize) < vocabulary && value.is_finite() && value - best > REMOVED
            });
            top.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            step.device_top = relative(top);
            step.digest = Some(vectors::digest(&Vec::from_iter(
                top.iter().flat_map(|&(id, value)| [id as f32, value]),
            )));
            if !step.non_finite && top.len() > 1 {
                step.errors = Some(top_errors(expected, top, dtype, &mut step.sparse_errors));
            }
        }
        &mut Scores::Logprob { id, value, under } => {
            step.non_finite = value.is_nan();
            step.digest = Some(vectors::digest(&[id as f32, value]));
            if !step.non_finite && (id as usize) < vocabulary {
                logprob::compare(expected, id, value, under, dtype, &mut step);
            }
        }
        Scores::Absent => {}
    }
    if !step.non_finite && picks != Picks::Unknown {
        picks::weigh(expected, &scores, token, sampling, dtype, &mut step);
    }
    if picks == Picks::Narrowed {
        picks::allow_narrowing(&mut step);
    }
    step
}

fn relative(top: &[(u32, f32)]) -> Vec<(u32, f32)> {
    let gap = |value: f32| ((value - top[0].1).max(-1e9) * 1000.0).round() / 1000.0;
    top.iter().take(TOKENS_SHOWN).map(|&(id, value)| (id, gap(value))).collect()
}

/// Replaces each -inf that underflow explains. Returns whether all logits are then finite.
fn mend_underflow(expected: &Expected, logits: &mut [f32]) -> bool {
    if vectors::all_finite(logits) {
        return true;
    }
    let offset = expected.top.first().map_or(0.0, |&(id, best)| logits[id as usize] - best);
    for (logit, reference) in logits.iter_mut().zip(expected.logits) {
        if *logit == f32::NEG_INFINITY && reference - expected.log_total < UNDERFLOW {
            *logit = reference + offset;
        }
    }
    vectors::all_finite(logits)
}

/// The rounding error that the twin lacks: that of values which were shifted, as log-probabilities
/// are, or stored more coarsely than they were computed.
fn storage_cost(expected: &Expected, values: &[f32], offset: f32, claimed: Dtype) -> f32 {
    let stored = Dtype::narrowest_for(values);
    let is_coarser = stored.ulp(1.0) > claimed.ulp(1.0);
    if !is_coarser && offset.abs() < expected.spread {
        return 0.0;
    }
    let is_ordinary = offset.abs() <= ORDINARY_SHIFT + expected.log_total.abs();
    let largest = if is_ordinary { LARGEST_STORAGE_COST } else { LARGEST_COST_OF_A_SHIFT };
    rounding_cost(values, stored).min(largest * expected.spread)
}

/// The root mean square error of rounding such values to `dtype`.
pub fn rounding_cost(values: &[f32], dtype: Dtype) -> f32 {
    let unit = dtype.ulp(1.0);
    let power_of_two = |value: f32| f32::from_bits(value.to_bits() & 0x7f80_0000).min(1e9);
    unit * (vectors::average(values, |value| power_of_two(value).powi(2)) / 12.0).sqrt()
}

fn full_errors(expected: &Expected, logits: &[f32], dtype: Dtype, error: &mut [f32]) -> Errors {
    error.copy_from_slice(logits);
    let offset = centre_errors(error, expected.logits);
    let storage = storage_cost(expected, logits, offset, dtype);
    let head_storage = storage * expected.head_share.sqrt();
    let plain = rms_about(error, 0.0);
    Errors {
        plain: Gauge { error: plain, noise: expected.plain_noise.in_quadrature(storage) },
        head: Gauge { error: plain, noise: expected.head_noise.in_quadrature(head_storage) },
        peak: Gauge {
            error: peak(error),
            noise: expected.peak_noise.in_quadrature(storage * PEAK_TO_RMS),
        },
    }
}

fn top_errors(
    expected: &Expected,
    top: &[(u32, f32)],
    dtype: Dtype,
    sparse: &mut Vec<(u32, f32)>,
) -> Errors {
    const KEPT: usize = 32;
    let ids = || top.iter().map(|&(id, _)| id);
    let values: Vec<f32> = top.iter().map(|&(_, value)| value).collect();
    let reference: Vec<f32> = ids().map(|id| expected.logits[id as usize]).collect();
    let mut error = values.clone();
    let offset = centre_errors(&mut error, &reference);
    sparse.extend(ids().zip(error.iter().copied()).take(KEPT));
    // A few ids are a small sample of the twin's error, so they never lower its estimate.
    let noise = expected.noise_among(ids()).max(expected.top_noise);
    let noise = noise.in_quadrature(storage_cost(expected, &values, offset, dtype));
    let gauge = Gauge { error: rms_about(&error, 0.0), noise };
    Errors { plain: gauge, head: gauge, peak: gauge }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::data::argmax;
    use crate::reference::measure::expected::Twin;

    const VOCABULARY: usize = 200;

    fn step(reference: &[f32], device: Vec<f32>) -> Step {
        let mut twin: Vec<f32> = reference.iter().map(|&logit| Dtype::Bf16.round(logit)).collect();
        let expected =
            Expected::new(reference, Some(Twin { logits: &mut twin, drift: &[] }), 16, 5);
        let token = argmax(&device);
        let observed = Observed {
            scores: Scores::Full(device),
            token,
            forced: None,
            sampling: Sampling::GREEDY,
            picks: Picks::Modelled,
            dtype: Dtype::Bf16,
        };
        compare(&expected, observed, &mut [0.0; VOCABULARY])
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_constant_changes_nothing_beyond_its_rounding(
            reference in prop::collection::vec(-8f32..8.0, VOCABULARY),
            size in 0.01f32..2.0,
            constant in -60f32..60.0,
        ) {
            let device: Vec<f32> =
                reference.iter().enumerate().map(|(id, logit)| logit + size * (id as f32).sin()).collect();
            let shifted = device.iter().map(|logit| logit + constant).collect();
            let (before, after) = (step(&reference, device), step(&reference, shifted));
            let (a, b) = (before.errors.unwrap(), after.errors.unwrap());
            prop_assert!((a.plain.ratio() / b.plain.ratio() - 1.0).abs() < 0.01);
            prop_assert!((a.peak.ratio() / b.peak.ratio() - 1.0).abs() < 0.01);
            prop_assert_eq!(before.forbidden, after.forbidden);
        }

        #[test]
        fn log_probabilities_in_bf16_stay_within_the_noise(
            reference in prop::collection::vec(-8f32..8.0, VOCABULARY),
            constant in 10f32..60.0,
        ) {
            let device = reference.iter().map(|&l| Dtype::Bf16.round(Dtype::Bf16.round(l) - constant));
            prop_assert!(step(&reference, device.collect()).errors.unwrap().plain.ratio() < 1.3);
        }

        #[test]
        fn a_value_that_is_not_finite_is_always_seen(
            reference in prop::collection::vec(-8f32..8.0, VOCABULARY),
            id in 0..VOCABULARY,
            bad in prop::sample::select(vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY]),
        ) {
            let mut device = reference.clone();
            device[id] = bad;
            prop_assert!(step(&reference, device).non_finite);
        }
    }

    #[test]
    fn the_kl_divergence_is_that_of_its_definition() {
        let [reference, device]: [Vec<f32>; 2] = [1.0, 1.001]
            .map(|pace| (0..VOCABULARY).map(|id| (id as f32 * pace).sin() * 6.0).collect());
        let chances = |logits: &[f32]| {
            let weights = logits.iter().map(|&logit| f64::from(logit).exp());
            Vec::from_iter(weights.clone().map(|weight| weight / weights.clone().sum::<f64>()))
        };
        let kl: f64 =
            chances(&reference).iter().zip(chances(&device)).map(|(p, q)| p * (p / q).ln()).sum();
        approx::assert_relative_eq!(
            step(&reference, device).harm.unwrap().kl,
            kl as f32,
            max_relative = 0.01
        );
    }

    #[test]
    fn garbage_logits_do_not_inflate_the_tolerance() {
        let reference: Vec<f32> = (0..VOCABULARY).map(|id| (id as f32).sin() * 4.0).collect();
        let errors = step(&reference, vec![Dtype::Bf16.round(1e30); VOCABULARY]).errors.unwrap();
        assert!(errors.plain.ratio() > 5.0, "{errors:?}");
    }
}
