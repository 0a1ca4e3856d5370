//! Flags rows by their logits: alone, pooled, and for values that are not finite.

use std::collections::HashMap;
use std::ops::Range;

use super::band::{Band, CHANNELS};
use super::onset::{self, Profile};
use super::pooled::Pool;
use super::segments;
use crate::data::{Flag, Measured, Sensitivity, Sign};
use crate::support::median;

/// A row whose later steps are typically below this level has recovered from its fault.
const RECOVERED: f32 = 2.0;

/// The steps that put a row above the band.
#[derive(Clone)]
struct Hit {
    channel: usize,
    stretch: Range<usize>,
    pooled: bool,
}

pub struct Outcome {
    pub flags: Vec<Flag>,
    pub sensitivity: Option<Sensitivity>,
    /// By row: the highest healthy level.
    pub limits: Vec<f32>,
}

pub fn judge(rows: &[Measured], budget: f64, accepted: Option<f32>) -> Outcome {
    // The accepted level is the head channel's, and says nothing of the others.
    let band =
        |channel: usize| Band::new(rows, CHANNELS[channel], accepted.filter(|_| channel == 0));
    let bands: Vec<Band> = (0..CHANNELS.len()).map(band).collect();
    let share = budget / 2.0 / bands.len() as f64;
    let (each_row, mut margins) = (share / rows.len().max(1) as f64, HashMap::new());
    let alone = |row: usize| {
        let hit = |(channel, band): (usize, &Band)| {
            let steps = band.signals[row].iter().flatten().count();
            let margins = margins
                .entry((channel, steps))
                .or_insert_with(|| segments::margins(band, each_row, steps));
            Some(Hit {
                channel,
                stretch: segments::first_above(band, row, margins)?,
                pooled: false,
            })
        };
        bands.iter().enumerate().filter_map(hit).min_by_key(|hit| hit.stretch.end)
    };
    let mut hits: Vec<Option<Hit>> = (0..rows.len()).map(alone).collect();
    let flagged: Vec<bool> = hits.iter().map(Option::is_some).collect();
    let pools: Vec<Pool> = bands.iter().map(|band| Pool::new(rows, band, share)).collect();
    for (channel, pool) in pools.iter().enumerate() {
        for (row, stretch) in pool.members_above(&flagged) {
            hits[row].get_or_insert(Hit { channel, stretch, pooled: true });
        }
    }

    let clean: Vec<f32> = bands.iter().map(|band| clean_level(band, &hits)).collect();
    let profile = |(row, hit): (usize, &Option<Hit>)| {
        let Hit { channel, stretch, .. } = hit.clone()?;
        Some(Profile::new(&bands[channel], row, stretch, clean[channel]))
    };
    let mut profiles: Vec<Profile> = hits.iter().enumerate().filter_map(profile).collect();
    onset::share(&mut profiles, rows);
    let mut flags = vec![None; rows.len()];
    for (Profile { row, onset, .. }, hit) in profiles.into_iter().zip(hits.iter().flatten()) {
        let typical = |end: usize| {
            let steps = rows[row].steps[onset..end.max(onset + 1)].iter();
            median(steps.filter_map(|step| Some(CHANNELS[hit.channel](&step.errors?).ratio())))
        };
        let (ratio, lasting) = (typical(hit.stretch.end), typical(rows[row].steps.len()));
        let has_recovered = lasting < Some(RECOVERED) && ratio > Some(2.0 * RECOVERED);
        let level = if has_recovered { ratio } else { lasting };
        flags[row] =
            Some(Flag { ratio, level, pooled: hit.pooled, ..Flag::new(row, Sign::Logits, onset) });
    }
    for (row, flag) in flags.iter_mut().enumerate() {
        let onset = rows[row].steps.iter().position(|step| step.non_finite);
        if let Some(onset) = onset.filter(|&onset| flag.is_none_or(|flag| onset <= flag.onset)) {
            *flag = Some(Flag::new(row, Sign::NonFinite, onset));
        }
    }
    Outcome {
        flags: flags.into_iter().flatten().collect(),
        sensitivity: sensitivity(rows, &bands[0], &pools[0], each_row),
        limits: bands[0].ceilings.iter().map(|ceiling| ceiling.exp()).collect(),
    }
}

/// The level of this device's healthy steps, where enough rows are clean to show it.
fn clean_level(band: &Band, hits: &[Option<Hit>]) -> f32 {
    let clean = band.signals.iter().zip(hits).filter(|(_, hit)| hit.is_none());
    let level = median(clean.flat_map(|(signal, _)| signal.iter().flatten().copied()));
    level.map_or(-0.1, |level| level.clamp(-0.5, 0.0))
}

fn sensitivity(rows: &[Measured], band: &Band, pool: &Pool, budget: f64) -> Option<Sensitivity> {
    let errors = rows.iter().flat_map(|row| &row.steps).filter_map(|step| step.errors);
    let noise = median(errors.map(|errors| errors.head.noise))?;
    let ceiling = band.ceilings.iter().copied().fold(0.0, f32::max);
    let steps = median(rows.iter().map(|row| row.steps.len() as f32))? as usize;
    let margins = segments::margins(band, budget, steps.max(1));
    let (in_one_step, in_one_row) = (margins.first()?.1, margins.last()?.1);
    Some(Sensitivity {
        in_every_row: (ceiling + pool.reach().unwrap_or(in_one_row).min(in_one_row)).exp(),
        in_one_row: (ceiling + in_one_row).exp(),
        in_one_step: (ceiling + in_one_step).exp(),
        noise,
    })
}
