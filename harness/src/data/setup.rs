//! Everything that a backend is built from.

use std::path::{Path, PathBuf};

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
    /// Some workload calls the chat endpoint.
    pub has_chat: bool,
}

impl Setup {
    pub fn without_model(run_dir: &Path) -> Self {
        Self {
            model: String::new(),
            revision: None,
            model_dir: run_dir.into(),
            vocabulary: 0,
            context: 0,
            weight_bytes: 0,
            recipe: Recipe::EXACT,
            run_dir: run_dir.into(),
            memory: None,
            options: Options::default(),
            has_chat: false,
        }
    }

    /// `dir` holds both the model and the run.
    #[cfg(test)]
    pub fn for_tests(dir: &Path, vocabulary: usize, options: Options) -> Self {
        let model = "org/model".into();
        Self { model, vocabulary, context: 128, options, ..Self::without_model(dir) }
    }
}
