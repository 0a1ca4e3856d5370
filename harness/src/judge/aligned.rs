//! The test of an error's direction: rounding points anywhere, and a fault points one way.

use std::collections::BTreeMap;

use super::band::{critical_value, median};
use crate::stats::Measured;

/// The standard deviation of a healthy step's cosine with a fault's direction,
const STEP_SCATTER: f32 = 0.2;
/// of the part that one prompt's steps share through its cache,
const PROMPT_SCATTER: f32 = 0.15;
/// and the most that every step of a healthy run shares, as through rounded weights.
const ALLOWED: f32 = 0.1;

/// How one row's error lines up with a replayed fault, step by step.
#[derive(Clone, Debug)]
pub struct Alignment {
    pub row: usize,
    pub cosines: Vec<f32>,
    /// The multiple of the replayed fault that each step's error holds.
    pub shares: Vec<f32>,
}

impl Alignment {
    fn mean(&self) -> f32 {
        self.cosines.iter().sum::<f32>() / self.cosines.len().max(1) as f32
    }

    /// The error is mostly the replayed fault, at its full size.
    pub fn holds_all_of_it(&self) -> bool {
        self.mean() > 0.6 && (0.65..1.5).contains(&share([self]))
    }

    fn variance(&self) -> f32 {
        PROMPT_SCATTER.powi(2) + STEP_SCATTER.powi(2) / self.cosines.len() as f32
    }
}

/// The mean cosine and its standard deviation. The rows of one group share their luck.
fn together<'a>(groups: impl IntoIterator<Item = Vec<&'a Alignment>>) -> (f32, f32) {
    let (mut weights, mut sum) = (0.0, 0.0);
    for group in groups {
        for row in &group {
            let weight = row.variance().recip() / group.len() as f32;
            (weights, sum) = (weights + weight, sum + weight * row.mean());
        }
    }
    (sum / weights, weights.powf(-0.5))
}

fn share<'a>(rows: impl IntoIterator<Item = &'a Alignment>) -> f32 {
    median(rows.into_iter().flat_map(|row| row.shares.iter().copied())).unwrap_or(0.0)
}

pub fn summary(rows: &[Alignment]) -> (f32, f32, Vec<f32>) {
    (
        together(rows.iter().map(|row| vec![row])).0,
        share(rows),
        rows.iter().take(6).map(|r| (r.mean() * 100.0).round()).collect(),
    )
}

/// How strongly a few rows suggest the fault, if enough to be worth replaying it on all.
pub fn nomination(rows: &[Alignment], least_share: f32) -> Option<f32> {
    let (mean, deviation) = together(rows.iter().map(|row| vec![row]));
    let is_worth_it = mean.abs() > ALLOWED + 1.6 * deviation && share(rows).abs() > least_share;
    is_worth_it.then_some(mean.abs())
}

/// The mean cosine, if it is more than a healthy device shows.
pub fn shown(
    rows: &[Measured],
    alignments: &[Alignment],
    least_share: f32,
    budget: f64,
) -> Option<f32> {
    let sets: [fn(&Measured) -> bool; 2] = [|_| true, |row| row.row.slot > 0];
    let critical = critical_value(budget, 2 * sets.len());
    let shown_by = |is_in: fn(&Measured) -> bool| {
        let members = || alignments.iter().filter(|alignment| is_in(&rows[alignment.row]));
        let mut by_prompt: BTreeMap<&[u32], Vec<&Alignment>> = BTreeMap::new();
        for member in members() {
            by_prompt.entry(&rows[member.row].row.prompt_tokens).or_default().push(member);
        }
        let (mean, deviation) = together(by_prompt.into_values());
        let is_wrong =
            mean.abs() > ALLOWED + critical * deviation && share(members()).abs() > least_share;
        is_wrong.then_some(mean)
    };
    sets.into_iter().filter_map(shown_by).max_by(|a, b| a.abs().total_cmp(&b.abs()))
}

/// The rows that carry a fault [`shown`] at `cosine`, and its size as a multiple of the replay's.
pub fn carriers(alignments: &[Alignment], cosine: f32) -> (Vec<usize>, f32) {
    // A set can hold clean rows, so each needs evidence of its own.
    let carries = |row: &&Alignment| {
        let needed = (2.5 * row.variance().sqrt()).clamp(0.6 * cosine.abs(), cosine.abs());
        row.mean() * cosine.signum() >= needed
    };
    let carriers = || alignments.iter().filter(carries);
    (carriers().map(|alignment| alignment.row).collect(), share(carriers()))
}
