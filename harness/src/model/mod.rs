//! A model on disk: its configuration, its mapped weights and its tokenizer.

mod chat;
mod checkpoint;
mod config;
mod fields;
mod fingerprint;
mod hub;
mod matrix;
mod pytorch;
mod rope;
#[cfg(test)]
mod tests;
pub mod tiny;
mod tokenizer;
pub mod weights;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use chat::Message;
pub use config::{Activation, Config, Experts, NormKind};
pub use matrix::Matrix;
pub use rope::{Frequencies, Rope, Scaling};
pub use tokenizer::{LOSE_THEIR_SPACE, Tokenizer};

use crate::error::{Error, Result};
use crate::progress::Progress;
use checkpoint::Checkpoint;
use weights::Weights;

pub struct Model {
    /// The Hub id or folder, as given.
    pub name: String,
    /// The Hub commit.
    pub revision: Option<String>,
    pub dir: PathBuf,
    pub config: Config,
    pub tokenizer: Option<Tokenizer>,
    pub weights: Weights,
    checkpoint: Checkpoint,
    fingerprint: OnceLock<String>,
}

/// Where models from the Hub are kept.
pub fn hub_cache() -> PathBuf {
    hub::Hub::from_environment().cache
}

impl Model {
    /// Opens a folder or a Hub id, downloading what the cache lacks. Weights are mapped, not read.
    pub fn load(source: &str, revision: Option<&str>, progress: &dyn Progress) -> Result<Self> {
        let (dir, revision) = locate(source, revision, progress)?;
        let config = Config::read(&dir)?;
        let checkpoint = Checkpoint::open(&dir)?;
        Ok(Self {
            name: source.to_owned(),
            revision,
            weights: Weights::find(&checkpoint, &config)?,
            tokenizer: Tokenizer::read(&dir)?,
            dir,
            config,
            checkpoint,
            fingerprint: OnceLock::new(),
        })
    }

    pub fn weight_bytes(&self) -> u64 {
        self.checkpoint.files.iter().map(|(_, map)| map.len() as u64).sum()
    }

    /// A hash of the weights and the configuration, the same wherever the files lie.
    pub fn fingerprint(&self) -> Result<String> {
        if let Some(known) = self.fingerprint.get() {
            return Ok(known.clone());
        }
        let hash = fingerprint::of(&self.dir, &self.checkpoint)?;
        Ok(self.fingerprint.get_or_init(|| hash).clone())
    }
}

fn locate(
    source: &str,
    revision: Option<&str>,
    progress: &dyn Progress,
) -> Result<(PathBuf, Option<String>)> {
    let path = Path::new(source);
    if path.is_dir() {
        Ok((path.to_owned(), None))
    } else if path.is_file() {
        Err(Error::input(
            format!("the model {source} is a file"),
            "give the folder that holds config.json and the weights",
        ))
    } else if hub::is_id(source) {
        let snapshot = hub::Hub::from_environment().fetch(source, revision, progress)?;
        Ok((snapshot.dir, Some(snapshot.commit)))
    } else {
        Err(Error::input(
            format!("the model \"{source}\" is neither a folder nor a Hub id"),
            "check the path, or give an id such as HuggingFaceTB/SmolLM2-135M",
        ))
    }
}
