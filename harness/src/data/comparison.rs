//! How a run differs from an earlier recording.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{Change, Pass, plan};
use crate::support::words;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    /// The folder of the run that was judged: the new side.
    #[serde(default)]
    pub run: String,
    /// The folder that was given to `--against`: the old side.
    pub against: String,
    /// The versions and settings in which the two recordings differ.
    #[serde(default)]
    pub changes: Vec<Change>,
    /// Every token and score that was compared is the same, bit for bit.
    pub identical: bool,
    pub batches: Vec<BatchDifference>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BatchDifference {
    pub batch: usize,
    /// The earliest step that differs at all. Null where the two are bit-identical.
    pub first: Option<FirstDifference>,
    /// The mean KL divergence from the old distribution, in nats a step. Null without scores.
    pub kl: Option<f32>,
    /// The share of steps at which both have the same best token.
    pub top1_agreement: f32,
    /// Rows whose tokens part, so that their later steps cannot be compared.
    pub parted_rows: usize,
    /// The rows differ, and without the weights or `--max-kl` nothing says whether that is rounding.
    #[serde(default)]
    pub unsettled: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FirstDifference {
    pub workload: String,
    pub pass: Pass,
    pub slot: usize,
    pub step: usize,
}

impl std::fmt::Display for BatchDifference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some(FirstDifference { workload, pass, slot, step }) = &self.first else {
            return write!(f, "Batch {} is bit-identical", self.batch);
        };
        write!(f, "Batch {} first differs at step {step} of slot {slot}", self.batch)?;
        write!(f, ", in {} {}: ", plan::workload_in_words(workload), pass.in_words())?;
        self.kl.map_or(Ok(()), |kl| write!(f, "KL {} nats a step, ", words::small(kl)))?;
        write!(f, "top-1 agreement {:.1}%", 100.0 * self.top1_agreement)
    }
}
