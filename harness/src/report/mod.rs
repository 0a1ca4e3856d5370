//! `report.json` and its renderings. All of them come from a saved run alone.

pub mod terminal;
pub mod words;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::Description;
use crate::error::Result;
use crate::files;
use crate::judge::Sensitivity;
use crate::precision::Recipe;
use crate::run::{BatchFailure, Folder, ModelId};
use crate::verdict::{Finding, Verdict};

pub const SCHEMA: u32 = 1;

/// Fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    pub verdict: Verdict,
    pub summary: String,
    pub findings: Vec<Finding>,
    /// Where the backend was missing, failed to compile, crashed or hung.
    pub errors: Vec<BatchFailure>,
    pub not_checked: Vec<String>,
    /// What was assumed, and what deserves attention without changing the verdict.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Given with a pass that compared logits.
    pub sensitivity: Option<Sensitivity>,
    pub false_alarm_rate: f64,
    pub batches: Vec<BatchSummary>,
    pub examples: Vec<Example>,
    pub scenario: String,
    pub model: ModelId,
    /// What the device claims.
    pub precision: Recipe,
    pub backend: Description,
    /// Repeats the run.
    pub command: String,
    /// The version that recorded the run.
    pub logitdiff: String,
    pub started: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BatchSummary {
    pub batch: usize,
    pub verdict: Verdict,
    pub rows: usize,
    pub steps: usize,
    /// The typical error, as a multiple of what rounding alone costs. Null without logits.
    pub level: Option<f32>,
    /// Greedy tokens that differ from the reference's by a near-tie.
    pub harmless_flips: usize,
    pub slots: Vec<SlotSummary>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SlotSummary {
    pub rows: usize,
    pub flagged: usize,
    /// The earliest among the flagged rows.
    pub onset: Option<usize>,
}

/// A flagged row's text, split at its onset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Example {
    /// An index into `findings`.
    pub finding: usize,
    /// Matches `row` in one of that finding's rows.
    pub row: usize,
    /// The prompt and what followed it, up to the onset.
    pub before: String,
    /// From the onset on. In a forced row these are each side's picks on the forced text.
    pub device: String,
    pub reference: String,
}

pub fn save(report: &Report, folder: &Folder) -> Result<()> {
    files::write_json(&folder.report(), report)
}

pub fn load(folder: &Folder) -> Result<Report> {
    if !folder.report().exists() {
        return Err(crate::error::Error::input(
            format!("{} has not been judged", folder.path().display()),
            "run `logitdiff judge` on it first",
        ));
    }
    files::read_versioned(&folder.report(), SCHEMA)
}
