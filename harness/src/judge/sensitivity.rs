//! How large an error could go unseen, found by planting errors in the run's own steps.

use std::collections::HashSet;

use super::channel::{Channel, ratios};
use super::control::{Control, WEIGHTS};
use super::null::Class;
use super::scan::Regions;
use crate::data::{Measured, Sensitivity};
use crate::support::median;

/// More prompts and steps than these are left out, which can only understate the run's power.
const MOST_PROMPTS: usize = 48;
const MOST_STEPS: usize = 64;
/// How many standard deviations a planted error may fall short, which it does in well under one run in ten.
const SHORTFALL_SIGMAS: f32 = 2.3;
/// A fault's steps scatter otherwise than healthy ones, which costs up to this logarithm.
const SHAPE_MARGIN: f32 = 0.06;
const LARGEST: f32 = 1e5;

/// None without logits.
pub fn of(
    rows: &[Measured],
    regions: &Regions,
    control: &Control,
    false_alarm_rate: f64,
) -> Option<Sensitivity> {
    let errors = rows.iter().flat_map(|row| &row.steps).filter_map(|step| step.errors);
    let noise = median(errors.map(|errors| errors.head.noise))?;
    let compared = |row: usize| rows[row].steps.iter().filter(|it| it.errors.is_some()).count();
    let mut order: Vec<usize> = (0..rows.len()).filter(|&row| compared(row) > 0).collect();
    order.sort_by_key(|&row| std::cmp::Reverse(compared(row)));
    let short = order[order.len() * 19 / 20];
    let mut prompts = HashSet::new();
    order.retain(|&row| prompts.insert(&rows[row].row.prompt_tokens));
    order.truncate(MOST_PROMPTS);

    let bar = (-false_alarm_rate.ln()) as f32 - WEIGHTS[0].ln();
    let null = &control.null;
    let limit = (0..rows.len()).map(|row| control.limit(row, 1, 0)).fold(0.0, f32::max);
    // The least level at which the planted steps of these rows fail.
    let least = |planted: &[usize], steps: usize| {
        let own = |&row: &usize| Vec::from_iter(ratios(&rows[row], 0).take(steps));
        let mut samples: Vec<Vec<Option<f32>>> = planted.iter().map(own).collect();
        let usual = median(samples.iter().flatten().flatten().copied()).unwrap_or(0.0);
        for ratio in samples.iter_mut().flatten().flatten() {
            // A device that is exact gives no scatter to keep.
            *ratio = if usual > 0.0 { *ratio / usual } else { 1.0 };
        }
        // A lone step may be a near-tie, and in the middle of its row.
        let class = |row: usize, step: usize| {
            let own = &rows[planted[row]].steps;
            let is_near_tie = own[step].is_fragile() || steps == 1 && own[step].near_tie.is_some();
            Class { is_near_tie, ..Class::of(&own[step]) }
        };
        let fails = |height: f32| {
            let scaled =
                |row: &Vec<Option<f32>>| row.iter().map(|it| it.map(|it| it * height)).collect();
            let channel = Channel::of_errors(samples.iter().map(scaled).collect(), class, null);
            regions.planted(&channel, steps == 1) >= bar
        };
        let mut range = [0.0, LARGEST.ln()];
        for _ in 0..10 {
            let middle = f32::midpoint(range[0], range[1]);
            range[usize::from(fails(middle.exp()))] = middle;
        }
        let count = samples.iter().flatten().flatten().count().max(1) as f32;
        let values = class(0, 0).values.map_or(0.0, |count| 1.0 / count as f32);
        let variance = null.prompt_scatter.powi(2) / planted.len() as f32
            + (null.scatter.powi(2) + values) / count;
        limit * (range[1] + SHAPE_MARGIN + SHORTFALL_SIGMAS * variance.sqrt()).exp()
    };
    // Where the twin was lucky, the test goes by the row's usual noise.
    let of_step = |(step, tested): (usize, Option<f32>)| Some(rows[short].ratio(step)? / tested?);
    let luckiest_twin = ratios(&rows[short], 0).enumerate().filter_map(of_step).fold(1.0, f32::max);
    let in_one_step = least(&[short], 1) * luckiest_twin;
    let in_one_row = least(&[short], MOST_STEPS).min(in_one_step);
    Some(Sensitivity {
        in_every_row: least(&order, MOST_STEPS).min(in_one_row),
        in_one_row,
        in_one_step,
        noise,
    })
}
