//! How far two healthy recordings may differ, at one batch size.

use std::collections::BTreeMap;

use super::rows::Paired;
use crate::data::{ALLOWANCE, Errors, Gauge, Step};
use crate::support::median;

/// Without a twin, how many times worse than typical a healthy prompt or step may round.
const UNEVENNESS: f32 = 3.0;
/// A slot with fewer steps says too little about the level.
const FEWEST_STEPS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settled {
    /// The judge can tell rounding from a fault at this batch size.
    Yes,
    /// All rows differ by more than the logits' rounding, or only in tokens, and there is no noise
    /// to hold that against.
    No,
}

/// Sets each step's noise: the twins' if there are any, or else the level of the slot that agrees
/// best. `within_max_kl` is whether the batch met `--max-kl`.
pub fn settle(rows: &mut [&mut Paired], within_max_kl: Option<bool>) -> Settled {
    if within_max_kl == Some(false) {
        return Settled::No;
    }
    let own =
        [|it: Errors| it.plain, |it: Errors| it.peak].map(|gauge| UNEVENNESS * level(rows, gauge));
    let mut unexplained = Vec::new();
    for Paired { measured, twin_noise, .. } in rows.iter_mut().map(|row| &mut **row) {
        for (index, Step { errors, spread, .. }) in measured.steps.iter_mut().enumerate() {
            let Some(Errors { plain, head, peak }) = errors else { continue };
            let (twin, by_rounding) = (twin_noise.get(index).copied().flatten(), plain.ratio());
            let own = own.map(|level| {
                if twin.is_none() || within_max_kl.is_some() { level * *spread } else { 0.0 }
            });
            for (channel, gauge) in [&mut *plain, peak].into_iter().enumerate() {
                gauge.noise = gauge.noise.max(own[channel]).max(twin.map_or(0.0, |it| it[channel]));
            }
            *head = *plain;
            unexplained
                .extend((twin.is_none() && plain.ratio() <= ALLOWANCE).then_some(by_rounding));
        }
    }
    let is_uniform = within_max_kl.is_none() && median(unexplained) > Some(ALLOWANCE);
    let is_unscored = |row: &&mut Paired| row.parts_unscored();
    if is_uniform || rows.iter().any(is_unscored) { Settled::No } else { Settled::Yes }
}

/// The typical error of the best slot, as a share of the logits' spread. Most slots may be broken.
fn level(rows: &[&mut Paired], gauge: fn(Errors) -> Gauge) -> f32 {
    let mut by_slot: BTreeMap<usize, Vec<f32>> = BTreeMap::new();
    for Paired { measured, .. } in rows.iter().map(|row| &**row) {
        let share = |step: &Step| Some(gauge(step.errors?).error / step.spread.max(f32::EPSILON));
        by_slot
            .entry(measured.row.slot)
            .or_default()
            .extend(measured.steps.iter().filter_map(share));
    }
    let sampled = by_slot.values().filter(|shares| shares.len() >= FEWEST_STEPS);
    let best = sampled.filter_map(|shares| median(shares.iter().copied())).reduce(f32::min);
    best.or_else(|| median(by_slot.into_values().flatten())).unwrap_or(0.0)
}
