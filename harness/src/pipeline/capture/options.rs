//! What the user and the model say about a capture.

use crate::data::{Dtype, Sampling};
use crate::model::Tokenizer;
use crate::support::Error;

/// What reading a capture needs to know of the model.
#[derive(Clone, Default)]
pub struct Vocabulary<'m> {
    /// As given to `--model`.
    pub model: String,
    pub size: usize,
    /// The most tokens in a row.
    pub context: usize,
    pub end_of_text: Vec<u32>,
    pub padding: Option<u32>,
    /// The token that the tokenizer puts before every text.
    pub start_of_text: Option<u32>,
    /// Other tokens that people stop on: special tokens, a full stop and a line break.
    pub usual_stops: Vec<u32>,
    pub media_placeholders: Vec<u32>,
    /// `generation_config.json`, from which servers take the settings that a request leaves out.
    pub sampling_defaults: serde_json::Value,
    pub tokenizer: Option<&'m Tokenizer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Axes {
    /// Batch, step, vocabulary
    Bsv,
    /// Step, batch, vocabulary
    Sbv,
}

/// What the user says about a capture.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub sampling: Sampling,
    /// The user gave a temperature, so `sampling` is not just the default.
    pub states_sampling: bool,
    pub dtype: Option<Dtype>,
    pub axes: Option<Axes>,
    /// The name of the logits.
    pub logits: Option<String>,
    /// For a file of logits alone.
    pub prompts: Option<Vec<Vec<u32>>>,
    /// For a file of whole sequences alone.
    pub prompt_length: Option<usize>,
    pub stop_tokens: Vec<u32>,
    /// The tokens were fed to the device, whatever it would have picked.
    pub forced: bool,
}

pub fn another_vocabulary(evidence: impl std::fmt::Display, vocabulary: &Vocabulary) -> Error {
    Error::input(
        format!(
            "it comes from a model with another vocabulary: {evidence}, and --model has {} tokens",
            vocabulary.size
        ),
        "give --model the model that the device ran",
    )
}
