//! The test of many rows together, for faults too faint to show in one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::band::{Band, critical_value};
use crate::data::Measured;
use crate::support::median;

/// No step counts for more than this above the ceiling, so spikes cannot carry a group.
const MOST_FROM_ONE_STEP: f32 = 1.2;
/// One prompt's rounding can be unlucky in every row that holds it.
const FEWEST_PROMPTS: usize = 2;
/// The log of how many times smaller one fault's error can be in one row than in most.
const SPREAD_OF_A_FAULT: f32 = 1.6;

/// The steps of a row that a fault might cover.
#[derive(Clone, Copy, Debug)]
enum Window {
    Prefill,
    FromStep(usize),
    FromPosition(usize),
}

impl Window {
    fn steps(self, row: &Measured) -> Range<usize> {
        let all = row.steps.len();
        match self {
            Self::Prefill => 0..all.min(1),
            Self::FromStep(step) => step.min(all)..all,
            Self::FromPosition(at) => at.saturating_sub(row.position(0)).min(all)..all,
        }
    }
}

/// A row's mean height above its ceiling within a window.
#[derive(Clone, Copy)]
struct Height {
    mean: f32,
    deviation: f32,
}

pub struct Pool<'a> {
    rows: &'a [Measured],
    band: &'a Band,
    /// Each row's prompt, as its place among the distinct ones.
    prompts: Vec<usize>,
    groups: BTreeSet<Vec<usize>>,
    windows: Vec<Window>,
    critical: f32,
}

impl<'a> Pool<'a> {
    pub fn new(rows: &'a [Measured], band: &'a Band, budget: f64) -> Self {
        let doubling = |from: usize, below: usize| {
            std::iter::successors(Some(from), |n| Some(n * 2)).take_while(move |&n| n < below)
        };
        let most_steps = rows.iter().map(|row| row.steps.len()).max().unwrap_or(0);
        let furthest = rows.iter().map(|row| row.position(row.steps.len())).max().unwrap_or(0);
        let mut windows = vec![Window::FromStep(0), Window::FromStep(1), Window::Prefill];
        windows.extend(doubling(8, most_steps).map(Window::FromStep));
        windows.extend(doubling(32, furthest).map(|edge| Window::FromPosition(edge + 1)));
        let groups = groups(rows);
        let critical = critical_value(budget, groups.len() * windows.len());
        Self { rows, band, prompts: prompt_ranks(rows), groups, windows, critical }
    }

    fn height(&self, row: usize, window: Window) -> Option<Height> {
        let values = self.band.signals[row][window.steps(&self.rows[row])].iter().flatten();
        let above = values.map(|value| (value - self.band.ceilings[row]).min(MOST_FROM_ONE_STEP));
        let (count, sum) = above.fold((0, 0.0), |(count, sum), value| (count + 1, sum + value));
        (count > 0)
            .then(|| Height { mean: sum / count as f32, deviation: self.band.deviation(count) })
    }

    /// The height of rows together. The errors of one prompt's rows are correlated, so they count as one.
    fn together(&self, members: &[usize], heights: &[Option<Height>]) -> Option<Height> {
        let mut by_prompt: Vec<(usize, Height)> =
            members.iter().filter_map(|&row| Some((self.prompts[row], heights[row]?))).collect();
        by_prompt.sort_by_key(|&(prompt, _)| prompt);
        let (mut prompts, mut weights, mut sum) = (0, 0f64, 0f64);
        for heights in by_prompt.chunk_by(|a, b| a.0 == b.0) {
            prompts += 1;
            for (_, height) in heights {
                let weight = f64::from(height.deviation).powi(-2) / heights.len() as f64;
                weights += weight;
                sum += weight * f64::from(height.mean);
            }
        }
        let height = Height { mean: (sum / weights) as f32, deviation: weights.powf(-0.5) as f32 };
        (prompts >= FEWEST_PROMPTS).then_some(height)
    }

    /// The least height above the ceiling that a fault in every row needs to be seen.
    pub fn reach(&self) -> Option<f32> {
        let all: Vec<usize> = (0..self.rows.len()).collect();
        let heights: Vec<_> =
            all.iter().map(|&row| self.height(row, Window::FromStep(0))).collect();
        Some(self.together(&all, &heights)?.deviation * self.critical)
    }

    /// Rows that are not `flagged` but belong to a group above the band, with the steps that show it.
    pub fn members_above(&self, flagged: &[bool]) -> BTreeMap<usize, Range<usize>> {
        let mut found = BTreeMap::new();
        let peak = |signal: &Vec<Option<f32>>| signal.iter().flatten().copied().fold(0.0, f32::max);
        let peaks: Vec<f32> = self.band.signals.iter().map(peak).collect();
        for &window in &self.windows {
            let heights: Vec<_> =
                (0..self.rows.len()).map(|row| self.height(row, window)).collect();
            let is_above = |members: &[usize]| {
                self.together(members, &heights)
                    .is_some_and(|h| h.mean > self.critical * h.deviation)
            };
            for group in &self.groups {
                let rest: Vec<usize> = group.iter().copied().filter(|&row| !flagged[row]).collect();
                // A group can hold clean rows, so each needs evidence of its own, and more of it
                // where the group owes its height to rows that are flagged already.
                let (needed, least_peak) = match is_above(&rest) {
                    true => (1.0, f32::MIN),
                    // A gross fault is no reason to suspect a row that was a little unlucky.
                    false if is_above(group) => {
                        let theirs =
                            group.iter().filter(|&&row| flagged[row]).map(|&row| peaks[row]);
                        (3.0, median(theirs).unwrap_or(0.0) - SPREAD_OF_A_FAULT)
                    }
                    false => continue,
                };
                for row in rest.into_iter().filter(|&row| peaks[row] >= least_peak) {
                    let needed = if matches!(window, Window::Prefill) { 3.0 } else { needed };
                    if heights[row].is_some_and(|height| height.mean > needed * height.deviation) {
                        found.entry(row).or_insert(window.steps(&self.rows[row]));
                    }
                }
            }
        }
        found
    }
}

fn prompt_ranks(rows: &[Measured]) -> Vec<usize> {
    let prompts = || rows.iter().map(|it| it.row.prompt_tokens.as_slice());
    let distinct: Vec<&[u32]> = prompts().collect::<BTreeSet<_>>().into_iter().collect();
    prompts().map(|prompt| distinct.partition_point(|&other| other < prompt)).collect()
}

/// The sets of rows that faults tend to hit together.
fn groups(rows: &[Measured]) -> BTreeSet<Vec<usize>> {
    let mut groups: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    for (index, Measured { row, .. }) in rows.iter().enumerate() {
        let keys = [
            Some("all".to_owned()),
            Some(format!("batch {}", row.batch)),
            Some(format!("workload {}", row.workload)),
            Some(format!("pass {}", row.pass)),
            row.slot_known.then(|| format!("slot {}", row.slot)),
            (row.slot > 0).then(|| "later slots".to_owned()),
            (row.slot >= row.batch.div_ceil(2)).then(|| format!("upper half of {}", row.batch)),
            row.is_padded().then(|| "padded".to_owned()),
            row.reused_slot.then(|| "reused".to_owned()),
        ];
        keys.into_iter().flatten().for_each(|key| groups.entry(key).or_default().push(index));
    }
    groups.into_values().filter(|group| group.len() >= FEWEST_PROMPTS).collect()
}
