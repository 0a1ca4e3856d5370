//! How far a run reached, and what its repeats showed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The shapes that were compared. A fault that needs another shape cannot have been seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Covered {
    pub summary: String,
    pub batches: Vec<CoveredBatch>,
    /// The model's and the backend's edges, shortest first.
    pub edges: Vec<CoveredEdge>,
}

/// Each list holds ranges, as their first and last values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CoveredBatch {
    pub batch: usize,
    pub prompt_lengths: Vec<[usize; 2]>,
    pub positions: Vec<[usize; 2]>,
    /// How many rows decoded at once.
    pub live_rows: Vec<[usize; 2]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CoveredEdge {
    pub name: String,
    /// In tokens.
    pub length: usize,
    /// The batch sizes at which a prompt was longer.
    pub in_prefill: Vec<usize>,
    /// The batch sizes at which a row decoded across it.
    pub in_decode: Vec<usize>,
}

/// Neither property is needed for a pass. Null where the run cannot tell.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Repeatability {
    /// The same batch gave the same logits each time.
    pub deterministic: Option<bool>,
    /// A row gave the same logits in every slot and batch size.
    pub batch_invariant: Option<bool>,
}
