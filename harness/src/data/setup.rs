//! Everything that a backend is built from.

use std::path::PathBuf;

use crate::data::{Options, Recipe};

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
    /// The limit of `--max-memory`.
    pub memory: Option<u64>,
    pub options: Options,
}

#[cfg(test)]
impl Setup {
    /// `dir` holds both the model and the run.
    pub fn for_tests(dir: &std::path::Path, vocabulary: usize, options: Options) -> Self {
        Self {
            model: "org/model".into(),
            revision: None,
            model_dir: dir.into(),
            vocabulary,
            context: 128,
            weight_bytes: 0,
            recipe: Recipe::EXACT,
            run_dir: dir.into(),
            memory: None,
            options,
        }
    }
}
