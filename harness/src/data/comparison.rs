//! How a run differs from an earlier recording.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::Pass;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    /// The folder that was given to `--against`.
    pub against: String,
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
        write!(f, " in {workload} ({pass}): ")?;
        self.kl.map_or(Ok(()), |kl| write!(f, "KL {kl:.1e} nats a step, "))?;
        write!(f, "top-1 agreement {:.1}%", 100.0 * self.top1_agreement)
    }
}
