//! A model on disk: its configuration, its mapped weights and its tokenizer.

mod chat;
mod checkpoint;
mod config;
mod family;
mod fields;
mod fingerprint;
mod hub;
mod matrix;
mod prompts;
mod rope;
#[cfg(test)]
mod tests;
pub mod tiny;
mod tokenizer;
pub mod weights;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use config::{Activation, Config, Experts, NormKind};
pub use matrix::Matrix;
pub use rope::{Frequencies, Rope, Scaling};
pub use tokenizer::{LOSE_THEIR_SPACE, Tokenizer};

use crate::data::{ModelId, Scenario, Setup, Tokenised};
use crate::support::{Error, Progress, Result};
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

    /// The model of a saved run, from `elsewhere` if it has moved.
    pub fn recorded(
        id: &ModelId,
        elsewhere: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let source = elsewhere.unwrap_or(&id.name);
        let is_folder = Path::new(source).is_dir();
        if elsewhere.is_none() && id.fingerprint.is_some() && !is_folder {
            return Err(Error::input(
                format!("the run's model was in {source}, which is not a folder here"),
                "give --model the folder that holds it now",
            ));
        }
        let model = Self::load(source, id.revision.as_deref().filter(|_| !is_folder), progress)?;
        // Judging against other weights would blame the device for the difference.
        let differs = match (&id.fingerprint, &id.revision, &model.revision) {
            (Some(fingerprint), ..) => *fingerprint != model.fingerprint()?,
            (None, Some(recorded), Some(loaded)) => recorded != loaded,
            _ => false,
        };
        if differs {
            return Err(Error::input(
                format!(
                    "{source} does not hold the weights and config that the run was recorded with"
                ),
                format!("give --model a copy of {} as it was then", id.name),
            ));
        }
        Ok(model)
    }

    pub fn id(&self) -> Result<ModelId> {
        let revision = self.revision.clone();
        if revision.is_some() {
            return Ok(ModelId { name: self.name.clone(), revision, fingerprint: None });
        }
        let folder = std::path::absolute(&self.dir).unwrap_or_else(|_| self.dir.clone());
        let name = folder.to_string_lossy().into_owned();
        Ok(ModelId { name, revision, fingerprint: Some(self.fingerprint()?) })
    }

    /// What a backend needs to run `scenario` on this model, with its logs under `run_dir`.
    pub fn setup(&self, scenario: &Scenario, run_dir: &Path, memory: Option<u64>) -> Setup {
        Setup {
            model: self.name.clone(),
            revision: self.revision.clone(),
            model_dir: self.dir.clone(),
            vocabulary: self.config.vocabulary,
            context: self.config.context,
            weight_bytes: self.weight_bytes(),
            recipe: scenario.recipe(),
            run_dir: run_dir.to_owned(),
            memory,
            options: scenario.backend.clone(),
        }
    }

    pub fn tokenise(&self, scenario: &Scenario) -> Result<Vec<Tokenised>> {
        prompts::tokenise(scenario, &self.name, &self.config, self.tokenizer.as_ref())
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
