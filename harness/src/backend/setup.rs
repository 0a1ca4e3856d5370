//! Everything that a backend is built from, and the choice of one.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::precision::Recipe;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A simulated device, for trying the tool
    Sim,
    /// AWS Neuron, through the installed stack
    Neuron,
    /// Hugging Face transformers, on any torch device
    Transformers,
    /// An OpenAI-compatible server
    Openai,
    /// Any program that speaks the worker protocol
    Exec,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug)]
pub struct Setup {
    /// The Hub id or folder, as the user gave it.
    pub model: String,
    pub revision: Option<String>,
    /// A local folder with the config, tokenizer and weights.
    pub model_dir: PathBuf,
    pub vocabulary: usize,
    /// The most positions that the model takes.
    pub context: usize,
    pub weight_bytes: u64,
    pub recipe: Recipe,
    /// Logs go in `logs/` under this folder.
    pub run_dir: PathBuf,
    pub options: super::Options,
}

#[cfg(test)]
impl Setup {
    /// `dir` holds both the model and the run.
    pub fn for_tests(dir: &std::path::Path, vocabulary: usize, options: super::Options) -> Self {
        Self {
            model: "org/model".into(),
            revision: None,
            model_dir: dir.into(),
            vocabulary,
            context: 128,
            weight_bytes: 0,
            recipe: Recipe::EXACT,
            run_dir: dir.into(),
            options,
        }
    }
}
