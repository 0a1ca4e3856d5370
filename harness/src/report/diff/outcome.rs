//! What `diff` finds.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;

use crate::data::{BatchFailure, Change, Finding, Verdict};
use crate::report::phrases;

/// What `diff --json` prints. Fields are only ever added.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Diff {
    pub schema: u32,
    /// NEW has a new finding that is not a known failure, one that has worsened, a new error, or less coverage.
    pub worse: bool,
    pub old_verdict: Verdict,
    pub new_verdict: Verdict,
    /// Whether OLD and NEW each have a known failure.
    #[serde(skip)]
    pub known: [bool; 2],
    /// One for two runs; for two suites, one for each member of either.
    pub runs: Vec<RunDiff>,
}

#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct RunDiff {
    /// The member's name in its suite.
    pub member: Option<String>,
    /// Findings and errors that OLD did not have, or that have spread.
    pub broke: Vec<Trouble>,
    /// What OLD checked and NEW did not.
    pub lost_coverage: Vec<String>,
    /// OLD's findings and errors that NEW checked for and did not have.
    pub fixed: Vec<Trouble>,
    /// Findings and errors that both have.
    pub remaining: Vec<Trouble>,
    /// Batch sizes that pass in both, but whose error moved.
    pub drifted: Vec<Drift>,
    pub changed: Vec<Change>,
    /// Of the forced pass. Null where the two runs forced other tokens, or none.
    pub bit_identical: Option<bool>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Trouble {
    pub kind: TroubleKind,
    pub summary: String,
    pub cause: Option<String>,
    /// Empty where the backend could not start at all.
    pub batches: BTreeSet<usize>,
    /// The reason, where this is a listed known failure.
    pub known: Option<String>,
    /// OLD was wrong there too, but far less, or without NaN. A known failure does not excuse that.
    pub worsened: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TroubleKind {
    Finding,
    Error,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Drift {
    pub batch: usize,
    /// The typical error, as a multiple of what rounding alone costs.
    pub old: f32,
    pub new: f32,
}

impl From<&Finding> for Trouble {
    fn from(finding: &Finding) -> Self {
        Self {
            kind: TroubleKind::Finding,
            summary: finding.summary.clone(),
            cause: finding.cause.clone(),
            batches: finding.rows.iter().map(|row| row.batch).collect(),
            known: finding.known.clone(),
            worsened: false,
        }
    }
}

impl From<&BatchFailure> for Trouble {
    fn from(error: &BatchFailure) -> Self {
        let batches: BTreeSet<usize> = error.batch.into_iter().collect();
        let place = match error.batch {
            Some(_) => format!("The backend broke at {}", phrases::batches(&batches)),
            None => "The backend could not start".into(),
        };
        let summary = format!("{place}: {}", error.failure.message.lines().next().unwrap_or(""));
        Self {
            kind: TroubleKind::Error,
            summary,
            cause: None,
            batches,
            known: None,
            worsened: false,
        }
    }
}
