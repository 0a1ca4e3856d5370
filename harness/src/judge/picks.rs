//! How much a token counts against a healthy device, given how noisy one may be.

use crate::data::{Pick, RIVALS, Step};
use crate::support::kernels::log_sum_exp;

/// Rivals to a greedy device: its error is this many times the noise, on this share of its steps.
const NOISIER: [(f32, f32); RIVALS] =
    [(1.8, 1.0), (3.0, 0.5), (6.0, 1.0), (15.0, 0.05), (100.0, 1.0)];
/// Rounding has rare large spikes, so one token alone is never proof, unless it is absurd.
const MOST_FROM_ONE_TOKEN: f32 = 10.0;
const ABSURD: f32 = 40.0;

/// Log-likelihood ratios: each rival against a device with `limit` times the twin's error.
pub fn evidence(step: &Step, limit: f32) -> [f32; RIVALS] {
    let Some(Pick { shortfall, others, noise }) = &step.pick else { return step.evidence };
    let (shortfall, noise) = (*shortfall, limit * noise);
    if shortfall > ABSURD * noise && shortfall > 2.0 * step.spread {
        return [ABSURD; RIVALS];
    }
    let chance = |noise: f32| {
        let others: f32 = others.iter().map(|gap| odds(gap / noise)).sum();
        odds(shortfall / noise) / (odds(shortfall / noise) + others)
    };
    NOISIER.map(|(times, share)| {
        (1.0 - share + share * chance(noise * times) / chance(noise)).ln().min(MOST_FROM_ONE_TOKEN)
    })
}

/// The odds that noise lifts a token over one that leads it by `gap` standard deviations.
/// The error in a gap is normal, but for a few noisier steps and rare spikes.
fn odds(gap: f32) -> f32 {
    let gap = gap.min(1e6);
    // Page's approximation of the normal distribution's odds.
    let normal = |gap: f32| (-1.6 * gap - 0.07 * gap.powi(3)).exp();
    normal(gap) + 0.005 * normal(gap / 2.5) + 1e-3 / (1.0 + gap).powi(2)
}

/// The evidence that one of several equally likely rivals holds.
pub fn mixture(evidence: &[f32]) -> f32 {
    log_sum_exp(evidence) - (evidence.len() as f32).ln()
}
