//! Whether a token is a fair pick: by the device's own scores, or else by the reference's.

use super::expected::Expected;
use super::vectors;
use crate::decoder::kernels::log_sum_exp;
use crate::judge::ALLOWANCE;
use crate::precision::Dtype;
use crate::sampling::Sampling;
use crate::stats::RIVALS;
use crate::trace::Scores;

type Evidence = [f32; RIVALS];

/// Rivals to a greedy device: its error is this many times the noise.
const NOISIER: Evidence = [2.0, 3.0, 6.0, 20.0, 200.0];
/// Rivals to a sampling device: its temperature is this many times the declared one.
/// The last rival picks any token at all now and then.
const HOTTER: [f32; RIVALS - 1] = [1.4, 3.0, 0.7, 0.1];
/// Rounding has rare large spikes, so one token alone is never proof, unless it is absurd.
const MOST_FROM_ONE_TOKEN: f32 = 10.0;
const ABSURD: f32 = 40.0;
/// How much probability a sampler's own rounding can move across the top-p boundary.
const TOP_P_SLACK: f32 = 0.02;

/// Whether the device's own scores forbid `token`, and the evidence against a healthy device.
pub fn weigh(
    expected: &Expected,
    scores: &Scores,
    token: u32,
    sampling: Sampling,
    dtype: Dtype,
) -> (bool, Evidence) {
    let id = token as usize;
    if id >= expected.logits.len() {
        return (true, Evidence::default());
    }
    // The sampler may have seen the logits after one more rounding than we do.
    let tie = dtype.ulp(expected.best_logit().abs().max(1.0));
    match scores {
        Scores::Full(logits) if sampling.is_greedy() => {
            (vectors::top(logits, 1)[0].1 - logits[id] > tie, Evidence::default())
        }
        Scores::Full(logits) => match drawn(logits, id, sampling, 0.0) {
            Ok(evidence) => (false, evidence),
            Err(shortfall) => (shortfall > tie, Evidence::default()),
        },
        Scores::Top(top) if sampling.is_greedy() && !top.is_empty() => {
            let listed = top.iter().find(|&&(listed, _)| listed == token).or(top.last());
            let forbidden = listed.is_some_and(|&(_, value)| top[0].1 - value > tie);
            (forbidden, by_reference(expected, id, sampling))
        }
        _ => (false, by_reference(expected, id, sampling)),
    }
}

fn by_reference(expected: &Expected, id: usize, sampling: Sampling) -> Evidence {
    let gap_noise =
        ALLOWANCE * std::f32::consts::SQRT_2 * expected.top_noise.max(expected.plain_noise);
    let regret = expected.best_logit() - expected.logits[id];
    let mut gaps: Vec<f32> = Vec::new();
    let shortfall = if sampling.is_greedy() {
        let others = expected.top.iter().filter(|&&(other, _)| other as usize != id).take(4);
        gaps.extend(others.map(|&(_, logit)| expected.best_logit() - logit));
        regret
    } else {
        match drawn(expected.logits, id, sampling, gap_noise) {
            Ok(evidence) => return evidence,
            Err(shortfall) => {
                gaps.push(0.0);
                shortfall
            }
        }
    };
    let log_chance = |noise: f32| {
        let others: f32 = gaps.iter().map(|gap| odds(gap / noise)).sum();
        (odds(shortfall / noise) / (odds(shortfall / noise) + others)).ln()
    };
    if shortfall > ABSURD * gap_noise && shortfall > 2.0 * expected.spread {
        return [ABSURD; RIVALS];
    }
    NOISIER.map(|times| {
        (log_chance(gap_noise * times) - log_chance(gap_noise)).min(MOST_FROM_ONE_TOKEN)
    })
}

/// The odds that noise lifts a token over one that leads it by `gap` standard deviations.
/// The later terms are the heavy tail of real rounding error.
fn odds(gap: f32) -> f32 {
    0.97 * (-1.6 * gap).exp() + 0.03 * (-0.4 * gap).exp() + 1e-3 / (1.0 + gap.min(1e6)).powi(2)
}

/// The evidence of a token that the filters keep, or how far below them it falls.
fn drawn(logits: &[f32], id: usize, sampling: Sampling, noise: f32) -> Result<Evidence, f32> {
    let cutoff = sampling.cutoff(logits);
    if logits[id] < cutoff {
        let left_out = (1.0 - sampling.top_p) * (-3.0 * noise / sampling.temperature).exp();
        let loose = Sampling { top_p: 1.0 - left_out + TOP_P_SLACK, ..sampling }.cutoff(logits);
        return if logits[id] < loose { Err(loose - logits[id]) } else { Ok(Evidence::default()) };
    }
    let kept: Vec<f32> = logits.iter().copied().filter(|&logit| logit >= cutoff).collect();
    let log_chance = |temperature: f32| {
        let scaled: Vec<f32> =
            kept.iter().map(|logit| (logit - logits[id]) / temperature).collect();
        -log_sum_exp(&scaled)
    };
    let healthy = log_chance(sampling.temperature);
    // Each rival acts on only a share of steps, so that one ordinary token cannot refute it.
    let rival = |log_chance: f32, share: f32| {
        (1.0 - share + share * (log_chance - healthy).min(ABSURD).exp()).ln()
    };
    let mut evidence = [rival(-(kept.len() as f32).ln(), 0.05); RIVALS];
    for (evidence, times) in evidence.iter_mut().zip(HOTTER) {
        *evidence = rival(log_chance(sampling.temperature * times), 0.9);
    }
    Ok(evidence.map(|value| if value.is_finite() { value } else { ABSURD }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rival_gains_on_average_from_fair_draws() {
        let logits: Vec<f32> = (0..100).map(|id| (id as f32 * 1.3).sin() * 3.0).collect();
        let sampling = Sampling { temperature: 0.8, top_k: 30, top_p: 0.9, seed: 0 };
        let cutoff = sampling.cutoff(&logits);
        let kept: Vec<usize> = (0..100).filter(|&id| logits[id] >= cutoff).collect();
        let weight = |id: usize| (logits[id] / 0.8).exp();
        let total: f32 = kept.iter().map(|&id| weight(id)).sum();
        for rival in 0..RIVALS {
            let ratio = |id| drawn(&logits, id, sampling, 0.0).unwrap()[rival].exp();
            let mean: f32 = kept.iter().map(|&id| weight(id) / total * ratio(id)).sum();
            approx::assert_relative_eq!(mean, 1.0, max_relative = 1e-3);
        }
    }
}
