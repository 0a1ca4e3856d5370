//! How much a token counts against a healthy device, given how noisy one may be.

use crate::data::{Pick, RIVALS, Step};

/// Rivals to a greedy device: its error is this many times the noise.
const NOISIER: [f32; RIVALS] = [2.0, 3.0, 6.0, 20.0, 200.0];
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
    let log_chance = |noise: f32| {
        let others: f32 = others.iter().map(|gap| odds(gap / noise)).sum();
        (odds(shortfall / noise) / (odds(shortfall / noise) + others)).ln()
    };
    NOISIER.map(|times| (log_chance(noise * times) - log_chance(noise)).min(MOST_FROM_ONE_TOKEN))
}

/// The odds that noise lifts a token over one that leads it by `gap` standard deviations.
/// The later terms are the heavy tail of real rounding error.
fn odds(gap: f32) -> f32 {
    0.97 * (-1.6 * gap).exp() + 0.03 * (-0.4 * gap).exp() + 1e-3 / (1.0 + gap.min(1e6)).powi(2)
}
