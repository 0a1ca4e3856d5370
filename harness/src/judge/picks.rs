//! How much a token counts against a healthy device, given how noisy one may be.

use super::null::{FLIP, LATER_FLIP};
use crate::data::{Pick, RIVALS, Step};
use crate::support::{Quadrature, kernels::log_sum_exp};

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
    // Another expert moves the gap by about this much, with this chance.
    let swing = step.near_tie.map_or(0.0, |tie| tie.swing * step.spread * std::f32::consts::SQRT_2);
    let flip =
        step.near_tie.map_or(0.0, |_| FLIP * if step.is_fragile() { 1.0 } else { LATER_FLIP })
            as f32;
    if shortfall > ABSURD * noise && shortfall > 2.0 * step.spread + 3.0 * swing {
        return [ABSURD; RIVALS];
    }
    let plain = |noise: f32| {
        let others: f32 = others.iter().map(|gap| odds(gap / noise)).sum();
        odds(shortfall / noise) / (odds(shortfall / noise) + others)
    };
    let chance = |noise: f32| match flip > 0.0 {
        true => (1.0 - flip) * plain(noise) + flip * plain(noise.in_quadrature(swing)),
        false => plain(noise),
    };
    let healthy = chance(noise);
    NOISIER.map(|(times, share)| {
        (1.0 - share + share * chance(noise * times) / healthy).ln().min(MOST_FROM_ONE_TOKEN)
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
