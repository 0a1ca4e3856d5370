//! The answer, in the shape that users script against. Add fields; never rename one.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{Feature, Pass, Region, layers::Location};

/// The cause of an error that coarser numerics explain. It is no kind of fault.
pub const ROUNDING: &str = "rounding";

/// Ordered so that the larger of two verdicts is the verdict of both together.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Inconclusive,
    Error,
    Fail,
}

/// One fault, with all the rows that it hit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Finding {
    pub summary: String,
    /// The steps that are wrong. Each term is there because clean steps lie outside it.
    #[serde(default)]
    pub region: Region,
    /// A kind from `logitdiff faults`, or `rounding`, or null where none was confirmed.
    pub cause: Option<String>,
    /// Where in the model the fault lies. Null unless that was confirmed.
    #[serde(default)]
    pub location: Option<Location>,
    /// With no cause: the kind that the evidence points to without confirming it.
    #[serde(default)]
    pub suspected: Option<String>,
    /// Whether the fault came and went when one batch was repeated. Null if none that shows it was.
    #[serde(default)]
    pub flaky: Option<bool>,
    /// What that kind of fault is, in a sentence.
    #[serde(default)]
    pub meaning: Option<String>,
    /// Every row is off alike, from step 0 or step 1.
    #[serde(default)]
    pub uniform: bool,
    /// The flags that declare the numerics which were confirmed as the cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub declare: Vec<String>,
    /// Always null. Numerics that only match the error's size could excuse a bug, so none are offered.
    #[serde(default)]
    pub guess: Option<Vec<String>>,
    /// The measurements behind the finding and its cause, in sentences.
    #[serde(default)]
    pub evidence: Vec<String>,
    /// What to try next.
    #[serde(default)]
    pub advice: Option<String>,
    /// The reason, where this is a listed known failure. It then does not fail the job.
    #[serde(default)]
    pub known: Option<String>,
    /// The size of the fault: the median `ratio` of its rows.
    #[serde(default)]
    pub level: Option<f32>,
    /// The TOML that would list it as a known failure, where it is not one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) known_failure_entry: Option<String>,
    pub rows: Vec<FlaggedRow>,
}

impl Finding {
    pub(crate) fn has_nan(&self) -> bool {
        self.rows.iter().any(|row| row.symptom == Some(Symptom::NonFinite))
    }

    pub(crate) fn worst_ratio(&self) -> Option<f32> {
        self.rows.iter().filter_map(|row| row.ratio).reduce(f32::max)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FlaggedRow {
    pub batch: usize,
    pub slot: usize,
    pub prompt: String,
    /// The onset. Step 0 is the prefill's logits.
    pub step: usize,
    /// The unpadded prompt length plus `step`.
    pub position: usize,
    pub symptom: Option<Symptom>,
    #[serde(default)]
    pub workload: Option<String>,
    #[serde(default)]
    pub(crate) pass: Option<Pass>,
    /// The index of the row among the run's measured rows.
    #[serde(default)]
    pub(crate) row: Option<usize>,
    /// In a log: where the request starts, from 1,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    /// and the id that it was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// The median error from the onset on, as a multiple of what rounding alone costs. Where the row
    /// recovers, the median is over its wrong steps.
    #[serde(default)]
    pub ratio: Option<f32>,
    /// At the onset, the features that the other fields do not give, unless they are 0.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) features: BTreeMap<Feature, usize>,
}

impl FlaggedRow {
    /// False if only the row's tokens or text are wrong.
    pub(crate) fn has_wrong_logits(&self) -> bool {
        self.ratio.is_some() || self.symptom == Some(Symptom::NonFinite)
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Symptom {
    Repetition,
    Gibberish,
    NonFinite,
    EarlyStop,
    Empty,
}
