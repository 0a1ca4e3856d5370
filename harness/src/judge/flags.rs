//! Statistics in, flagged rows out.

use super::accepted::{self, Held};
use super::{logits, tokens, uniform};
use crate::data::{Accepted, Flag, Known, Level, Measured, Scope, Sensitivity, Sign};

/// With fewer tokens than this and no logits, even salad could go unnoticed.
pub const FEWEST_TOKENS_ALONE: usize = 8;

/// What a team has settled beforehand.
#[derive(Clone, Default)]
pub struct Policy {
    /// The chance that a whole healthy run fails.
    pub false_alarm_rate: f64,
    /// The level of the last accepted run, which can tighten the band.
    pub accepted_level: Option<f32>,
    pub accepted: Option<Accepted>,
    /// Any change in the accepted run's forced pass is a finding.
    pub requires_identical: bool,
    /// The rows were measured against a recording, and say where they differ from it.
    pub is_paired: bool,
    pub known: Vec<Known>,
    /// Each of these keeps the run from being a pass.
    pub doubts: Vec<String>,
}

impl Policy {
    pub fn new(false_alarm_rate: f64, accepted_level: Option<f32>) -> Self {
        Self { false_alarm_rate, accepted_level, ..Self::default() }
    }
}

pub struct Judgement {
    /// By row. A row has at most one flag of each sign and scope.
    pub flags: Vec<Flag>,
    /// By row: the highest healthy level.
    pub limits: Vec<f32>,
    pub(super) held: Option<Held>,
    /// Where the error is uniform: the rows with that error as their noise.
    own: Option<Vec<Measured>>,
    /// Enough was compared for the lack of flags to mean something.
    pub conclusive: bool,
    /// None without logits.
    pub sensitivity: Option<Sensitivity>,
}

impl Judgement {
    /// The rows whose noise flags of `scope` are measured by. `rows` are those that were judged.
    pub fn rows<'r>(&'r self, rows: &'r [Measured], scope: Scope) -> &'r [Measured] {
        let own = self.own.as_deref().filter(|_| scope == Scope::Local);
        own.or(self.held.as_ref().map(|held| &held.rows[..])).unwrap_or(rows)
    }
}

pub fn flag(measured: &[Measured], policy: &Policy) -> Judgement {
    let held = policy.accepted.as_ref().map(|accepted| accepted::hold(measured, accepted));
    let rows = held.as_ref().map_or(measured, |held| &held.rows);
    let logits::Outcome { mut flags, sensitivity, mut limits } =
        above_noise(rows, policy.false_alarm_rate, policy.accepted_level);
    let own: Option<Vec<Measured>> = uniform::own_level(rows, &flags)
        .map(|level| rows.iter().map(|row| level.as_noise(row)).collect());
    if let Some(own) = &own {
        let local = above_noise(own, policy.false_alarm_rate, None).flags;
        flags = uniform::set_apart(rows, flags, &local);
        flags.extend(local.into_iter().map(|flag| Flag { scope: Scope::Local, ..flag }));
    }
    flags.extend(held.iter().filter(|_| policy.requires_identical).flat_map(|held| &held.changed));
    for (row, measured) in measured.iter().enumerate().filter(|_| policy.requires_identical) {
        let onset = measured.steps.iter().position(|step| step.differs);
        flags.extend(onset.map(|onset| Flag::new(row, Sign::Changed, onset)));
    }
    flags.sort_by_key(|flag| (flag.row, flag.sign));
    for (limit, row) in limits.iter_mut().zip(measured) {
        let accepted = policy.accepted.as_ref().and_then(|it| it.baseline.level_at(row.row.batch));
        *limit *= accepted.map_or(1.0, |level| level.decode[0]);
    }
    let steps: usize = rows.iter().map(|row| row.steps.len()).sum();
    let conclusive = sensitivity.is_some() || steps >= FEWEST_TOKENS_ALONE;
    Judgement { flags, limits, held, own, conclusive, sensitivity }
}

/// The budget is shared out, so that the whole run stays within it however many rows it has.
fn above_noise(rows: &[Measured], budget: f64, accepted_level: Option<f32>) -> logits::Outcome {
    let mut found = logits::judge(rows, budget * 0.6, accepted_level);
    let mut by_row = vec![None; rows.len()];
    found.flags.iter().for_each(|flag| by_row[flag.row] = Some(*flag));
    // Wrong logits give wrong tokens, which are then no news.
    let is_news = |flag: &Flag| match by_row[flag.row] {
        Some(other) if other.sign == Sign::NonFinite && other.onset <= flag.onset + 1 => false,
        other => other.is_none() || flag.sign == Sign::Picks,
    };
    found.flags.extend(tokens::judge(rows, budget * 0.3).into_iter().filter(is_news));
    for (row, measured) in rows.iter().enumerate() {
        found
            .flags
            .extend(measured.text_damage.map(|damage| Flag::new(row, Sign::Text, damage.step)));
    }
    found
}

/// Whether no row stands out from the others, whatever their level.
pub fn is_uniform(rows: &[Measured], policy: &Policy) -> bool {
    let flags = flag(rows, policy).flags;
    let level = Level::of(&Vec::from_iter(rows), usize::MAX);
    // An error that is barely above the limit flags only some of its rows.
    let is_faint = level.is_some_and(|level| {
        let rows: Vec<Measured> = rows.iter().map(|row| level.as_noise(row)).collect();
        level.decode[0] < 2.0 && above_noise(&rows, policy.false_alarm_rate, None).flags.is_empty()
    });
    is_faint || flags.iter().all(|flag| flag.scope == Scope::Uniform)
}
