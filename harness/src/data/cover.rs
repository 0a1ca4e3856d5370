//! Whether one finding covers another, for known failures, `diff`, the history, `bisect` and `shrink`.

use crate::data::{Feature, FeatureValue, Finding, FlaggedRow, Region, Symptom};

/// With other prompts and seeds, a fault's typical level changes by less than this factor, and its
/// worst row's by less than twice this.
const LEVEL_HEADROOM: f32 = 2.5;
/// A faint fault hits other rows with other seeds, so one row in this many may lie outside its
/// region.
const STRAYS_ONE_IN: usize = 4;
/// A faint fault's onset may move by this many steps, or by a quarter.
const ONSET_SLACK: usize = 2;

/// All that a finding or a known failure accounts for.
pub struct Reach {
    pub region: Region,
    /// The most that any row may err, as a multiple of the twin.
    pub max_level: Option<f32>,
    pub nan: bool,
    /// Rows that have no level, since only their tokens or text are wrong.
    pub tokens: bool,
}

/// The ways in which a row can exceed a [`Reach`], the most serious last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Excess {
    Place,
    Tokens,
    Level,
    Nan,
}

impl Reach {
    pub fn excess(&self, row: &FlaggedRow) -> Option<Excess> {
        let excesses = [
            (Excess::Nan, row.symptom == Some(Symptom::NonFinite) && !self.nan),
            (Excess::Level, self.max_level.is_some_and(|most| row.ratio > Some(most))),
            (Excess::Tokens, !row.has_wrong_logits() && !self.tokens),
            (Excess::Place, !row.is_in(&self.region)),
        ];
        excesses.into_iter().find_map(|(excess, is_there)| is_there.then_some(excess))
    }
}

impl FlaggedRow {
    /// Whether the row goes wrong in `region`, or just before it gets there.
    pub(crate) fn is_in(&self, region: &Region) -> bool {
        let value = |feature: Feature, later: usize| {
            Some(FeatureValue::Number(match feature {
                Feature::Batch => self.batch,
                Feature::Slot => self.slot,
                Feature::Step => self.step.saturating_add(later),
                Feature::Position => self.position.saturating_add(later),
                Feature::PromptLength => self.position.saturating_sub(self.step),
                Feature::Pass => return Some(FeatureValue::Name(self.pass?.to_string())),
                Feature::Workload => return self.workload.clone().map(FeatureValue::Name),
                other => self.features.get(&other).copied().unwrap_or(0),
            }))
        };
        // An onset at step 0 gets no slack: a prefill fault is never a decode fault that showed
        // early.
        let slack = if self.step == 0 { 0 } else { ONSET_SLACK.max(self.step / 4).min(64) };
        (0..=slack).any(|later| {
            region
                .iter()
                .all(|(&feature, term)| value(feature, later).is_none_or(|it| term.holds(&it)))
        })
    }
}

impl Finding {
    fn rows_in(&self, region: &Region) -> usize {
        self.rows.iter().filter(|row| row.is_in(region)).count()
    }

    /// How `other` goes beyond this finding, whatever their causes. None if it is covered.
    pub(crate) fn excess(&self, other: &Self) -> Option<Excess> {
        let reach = Reach {
            region: self.region.clone(),
            max_level: self.worst_ratio().map(|worst| 2.0 * LEVEL_HEADROOM * worst),
            nan: self.has_nan(),
            tokens: true,
        };
        let gravest = other.rows.iter().filter_map(|row| reach.excess(row)).max();
        let inside = other.rows_in(&self.region);
        let has_grown = self.level.is_some_and(|own| other.level > Some(LEVEL_HEADROOM * own));
        let batches = self.region.clone().into_iter().filter(|term| term.0 == Feature::Batch);
        let has_spread = other.rows_in(&batches.collect()) < other.rows.len()
            || STRAYS_ONE_IN * (other.rows.len() - inside) > other.rows.len();
        gravest
            .filter(|&excess| excess != Excess::Place || has_spread)
            .max(has_grown.then_some(Excess::Level))
    }

    /// Whether the two have the same cause. If either cause is unknown, whether each lies mostly in
    /// the other's region.
    pub(crate) fn is_same_fault(&self, other: &Self) -> bool {
        if let Some((own, theirs)) = self.cause.as_ref().zip(other.cause.as_ref()) {
            return own == theirs;
        }
        let mostly = |finding: &Self, count: usize| 2 * count >= finding.rows.len();
        let manner = |it: &Self| {
            let in_logits = it.rows.iter().filter(|row| row.has_wrong_logits()).count();
            (!it.rows.is_empty()).then(|| mostly(it, in_logits))
        };
        mostly(self, self.rows_in(&other.region))
            && mostly(other, other.rows_in(&self.region))
            && manner(self).zip(manner(other)).is_none_or(|(own, theirs)| own == theirs)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        other.rows_in(&self.region) + self.rows_in(&other.region) > 0
    }

    /// Whether `others` already make each of this finding's rows wrong by its onset, so that it
    /// could be there unseen. Wrong tokens or text never hide wrong logits.
    pub(crate) fn is_hidden_by(&self, others: &[Self]) -> bool {
        let hides = |other: &Self, row: &FlaggedRow| {
            row.is_in(&other.region)
                && (!row.has_wrong_logits() || other.rows.iter().any(FlaggedRow::has_wrong_logits))
        };
        self.rows.iter().all(|row| others.iter().any(|other| hides(other, row)))
    }

    /// Whether `other` is the same fault, no worse and no more widespread.
    pub fn covers(&self, other: &Self) -> bool {
        self.is_same_fault(other) && self.excess(other).is_none()
    }
}
