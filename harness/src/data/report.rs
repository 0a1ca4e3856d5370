//! `report.json`: the verdict on one run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{BatchFailure, Description, Finding, Layers, ModelId, Recipe, Verdict};

/// Fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Report {
    pub(crate) schema: u32,
    pub verdict: Verdict,
    pub summary: String,
    pub findings: Vec<Finding>,
    /// Where the backend was missing, failed to compile, crashed or hung.
    pub(crate) errors: Vec<BatchFailure>,
    pub not_checked: Vec<String>,
    /// What was assumed, and what deserves attention without changing the verdict.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Given with a pass that compared logits.
    pub(crate) sensitivity: Option<Sensitivity>,
    /// The accepted run's `level`, where the run was held to one.
    #[serde(default)]
    pub(crate) baseline: Option<f32>,
    pub(crate) false_alarm_rate: f64,
    pub(crate) batches: Vec<BatchSummary>,
    pub(crate) examples: Vec<Example>,
    /// For each finding that `logitdiff layers` has looked into.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) layers: Vec<Layers>,
    pub(crate) scenario: String,
    /// As given to `--label`.
    #[serde(default)]
    pub(crate) label: Option<String>,
    pub(crate) model: ModelId,
    /// What the device claims.
    pub(crate) precision: Recipe,
    pub(crate) backend: Description,
    /// What gave the right logits: `candle`, `transformers`, `exec`, or `recording` for `--against`.
    #[serde(default = "Description::of_candle")]
    pub(crate) reference: Description,
    /// Repeats the run.
    pub(crate) command: String,
    /// The version that recorded the run.
    pub(crate) logitdiff: String,
    pub(crate) started: String,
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

impl Report {
    pub(crate) const SCHEMA: u32 = 1;

    /// The run passes only because its findings are listed.
    pub(crate) fn passes_as_known(&self) -> bool {
        self.verdict == Verdict::Pass && !self.findings.is_empty()
    }

    pub(crate) fn layers_of(&self, finding: usize) -> Option<&Layers> {
        self.layers.iter().find(|layers| layers.finding == finding)
    }
}

/// How large a fault could have gone unseen, as multiples of what rounding alone costs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sensitivity {
    pub in_every_row: f32,
    pub in_one_row: f32,
    pub in_one_step: f32,
    /// What rounding alone typically costs, in logits (root mean square).
    pub noise: f32,
}
