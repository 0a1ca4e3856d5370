//! A model on disk, of any architecture: its configuration, its tokenizer and any weights.

mod chat;
mod checkpoint;
mod common;
mod config;
mod edited;
mod family;
mod fields;
mod fingerprint;
mod gguf;
mod hub;
mod matrix;
mod modelopt;
mod prompts;
mod purpose;
mod quantised;
mod rewrite;
mod rope;
#[cfg(test)]
mod tests;
pub mod tiny;
mod tokenizer;
pub mod weights;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use common::CommonConfig;
pub use config::{Activation, Config, Experts, NormKind, RouterScores};
pub use matrix::Matrix;
pub use rope::{Frequencies, Rope, Scaling};
pub use tokenizer::{LOSE_THEIR_SPACE, Tokenizer, fragment_bytes};

use crate::data::{Declared, Edges, Edit, LongRope, ModelId, Recipe, Scenario, Setup, Tokenised};
use crate::support::{Error, Progress, Result};
use checkpoint::Checkpoint;
use fields::Fields;
use hub::Wanted;
use weights::Weights;

pub struct Model {
    /// The Hub id or folder, as given.
    pub name: String,
    /// The Hub commit.
    pub revision: Option<String>,
    /// A folder, or a GGUF file.
    pub dir: PathBuf,
    pub config: CommonConfig,
    pub tokenizer: Option<Tokenizer>,
    fields: Fields,
    checkpoint: Checkpoint,
    /// By [`LongRope`].
    networks: [OnceLock<Network>; 3],
    fingerprint: OnceLock<String>,
}

/// A model as our own decoder runs it.
pub struct Network {
    pub config: Config,
    pub weights: Weights,
}

/// Where models from the Hub are kept.
pub fn hub_cache() -> PathBuf {
    hub::Hub::from_environment().cache
}

/// The `config.json` of a Hub id or a folder, or that file itself. Downloads no weights.
pub fn published_config(
    source: &str,
    progress: &dyn Progress,
) -> Result<serde_json::Map<String, serde_json::Value>> {
    let (path, _) = locate(source, None, Wanted::ConfigAndTokenizer, progress)?;
    let config = Fields::read(&if path.is_dir() { path.join("config.json") } else { path })?;
    purpose::require_generator(&config, source).map(|()| config.values)
}

impl Model {
    /// Opens a folder or a Hub id, downloading what the cache lacks. Weights are mapped, not read.
    pub fn load(source: &str, revision: Option<&str>, progress: &dyn Progress) -> Result<Self> {
        Self::fetch(source, revision, Wanted::Everything, progress)
    }

    /// As [`Self::load`], but downloads no weights.
    pub fn open(source: &str, revision: Option<&str>, progress: &dyn Progress) -> Result<Self> {
        Self::fetch(source, revision, Wanted::ConfigAndTokenizer, progress)
    }

    /// Downloads what [`Self::open`] left out. Given the `revision` that it had, that then works offline.
    pub fn with_weights(self, revision: Option<&str>, progress: &dyn Progress) -> Result<Self> {
        if self.revision.is_none() || self.has_weights() {
            return Ok(self);
        }
        Self::load(&self.name, revision.or(self.revision.as_deref()), progress)
    }

    fn fetch(
        source: &str,
        revision: Option<&str>,
        wanted: Wanted,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (dir, revision) = locate(source, revision, wanted, progress)?;
        let (fields, checkpoint, tokenizer) =
            if dir.is_file() { gguf::read(&dir)? } else { read_folder(&dir, revision.is_some())? };
        let generation = Fields::read_if_present(&dir.join("generation_config.json"))?;
        purpose::require_generator(&fields, source)?;
        Ok(Self {
            name: source.to_owned(),
            revision,
            config: CommonConfig::parse(&fields, generation.as_ref())?,
            checkpoint,
            tokenizer,
            dir,
            fields,
            networks: Default::default(),
            fingerprint: OnceLock::new(),
        })
    }

    pub fn has_weights(&self) -> bool {
        !self.checkpoint.files.is_empty()
    }

    pub fn require_weights(&self) -> Result<()> {
        if self.has_weights() {
            return Ok(());
        }
        Err(Error::input(
            format!("the model folder {} has no weights", self.dir.display()),
            "add model.safetensors or pytorch_model.bin, or their shards and index; \
             `record` and `judge --against` need none",
        ))
    }

    /// The switches of our decoder, or why it cannot run this model. Needs no weights.
    pub fn architecture(&self) -> Result<Config> {
        let CommonConfig { eos, pad, .. } = self.config.clone();
        let mut config = Config::parse(modelopt::with_separate_settings(&self.fields, &self.dir)?)?;
        (config.eos, config.pad) = (eos, pad);
        Ok(config)
    }

    /// What a quantised checkpoint says that a device rounds, besides its weights.
    pub fn numerics(&self) -> Option<Declared> {
        Some(self.architecture().ok()?.scheme?.numerics).filter(|it| *it != Declared::default())
    }

    /// `declared`, with what the checkpoint adds.
    pub fn recipe(&self, declared: Recipe) -> Recipe {
        Declared::from(declared).over(self.numerics().unwrap_or_default().over(Recipe::EXACT))
    }

    pub fn network(&self) -> Result<&Network> {
        self.network_with(None)
    }

    pub fn network_with(&self, long_rope: Option<LongRope>) -> Result<&Network> {
        let built = &self.networks[long_rope.unwrap_or(LongRope::ByRow) as usize];
        if let Some(network) = built.get() {
            return Ok(network);
        }
        let config = self.architecture()?;
        self.require_weights()?;
        let network = self.network_of(config, &Edit::default(), long_rope)?;
        Ok(built.get_or_init(|| network))
    }

    /// The output head and what its logits are multiplied by, if it can be found.
    pub fn head(&self) -> Option<(Matrix, f32)> {
        match self.network() {
            Ok(Network { config, weights }) => Some((weights.head.clone(), config.logit_scale)),
            Err(_) => {
                let shape = [self.config.vocabulary, self.config.hidden];
                weights::any_head(&self.checkpoint, shape).map(|head| (head, 1.0))
            }
        }
    }

    /// The model of a saved run, from `elsewhere` if it has moved. Downloads no weights.
    pub fn recorded(
        id: &ModelId,
        elsewhere: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let source = elsewhere.unwrap_or(&id.name);
        let is_folder = Path::new(source).exists();
        if elsewhere.is_none() && id.fingerprint.is_some() && !is_folder {
            return Err(Error::input(
                format!("the run's model was in {source}, which is not a folder here"),
                "give --model the folder that holds it now",
            ));
        }
        let model = Self::open(source, id.revision.as_deref().filter(|_| !is_folder), progress)?;
        // Judging against other weights would blame the device for the difference.
        let differs = match (&id.fingerprint, &id.revision, &model.revision) {
            (Some(recorded), ..) if model.has_weights() => {
                // It may have been recorded from a folder without them.
                let of_config = fingerprint::of(&model.fields, &Checkpoint::empty(&model.dir))?;
                *recorded != of_config && *recorded != model.fingerprint()?
            }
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
            has_chat: scenario.has_chat(),
        }
    }

    /// The tokens whose embeddings a multimodal model replaces with those of an image or a sound.
    pub fn media_placeholders(&self) -> Vec<u32> {
        let keys = ["image", "video", "audio"]
            .map(|kind| ["id", "index"].map(|it| format!("{kind}_token_{it}")));
        keys.as_flattened().iter().flat_map(|key| self.fields.token_ids(key)).collect()
    }

    pub fn tokenise(&self, scenario: &Scenario) -> Result<Vec<Tokenised>> {
        prompts::tokenise(scenario, &self.name, &self.config, self.tokenizer.as_ref())
    }

    pub fn edges(&self) -> Edges {
        let Ok(config) = self.architecture() else {
            let text = self.fields.text_model().ok();
            let size = |key: &str| text.as_ref()?.size(key).ok();
            let is_off =
                text.iter().any(|it| it.values.get("use_sliding_window") == Some(&false.into()));
            let window =
                size("sliding_window").or(size("attention_chunk_size")).filter(|_| !is_off);
            return Edges::of_model(
                self.config.context,
                window,
                size("original_max_position_embeddings"),
            );
        };
        Edges::of_model(config.context, config.any_window(), self.rope_switch())
    }

    /// The length past which a row takes long RoPE's other frequencies.
    pub fn rope_switch(&self) -> Option<usize> {
        if let Ok(config) = self.architecture() {
            let Scaling::Long { trained, .. } = config.any_rope()?.scaling else { return None };
            return Some(trained);
        }
        const TRAINED: &str = "original_max_position_embeddings";
        let text = self.fields.text_model().ok()?;
        let mut ropes = ["rope_scaling", "rope_parameters"]
            .into_iter()
            .filter_map(|key| text.object(key).ok()?);
        let rope = ropes.find(|rope| rope.values.contains_key("long_factor"))?;
        text.size(TRAINED).or(rope.size(TRAINED)).ok()
    }

    /// The parts of the model that no text reaches, in a sentence each.
    pub fn unused_parts(&self) -> Vec<String> {
        purpose::unused_parts(&self.fields)
    }

    pub fn weight_bytes(&self) -> u64 {
        self.checkpoint.files.iter().map(|(_, map)| map.len() as u64).sum()
    }

    /// A hash of the weights and the configuration, the same wherever the files lie.
    pub fn fingerprint(&self) -> Result<String> {
        if let Some(known) = self.fingerprint.get() {
            return Ok(known.clone());
        }
        let hash = fingerprint::of(&self.fields, &self.checkpoint)?;
        Ok(self.fingerprint.get_or_init(|| hash).clone())
    }
}

fn read_folder(dir: &Path, is_on_hub: bool) -> Result<(Fields, Checkpoint, Option<Tokenizer>)> {
    let Some(fields) = Fields::read_if_present(&dir.join("config.json"))? else {
        return Err(Error::input(
            format!("the model folder {} has no config.json", dir.display()),
            "give a folder in the Hugging Face layout, as save_pretrained writes it, or a GGUF file",
        ));
    };
    let is_half_fetched = is_on_hub && !checkpoint::has_all_weights(dir);
    let checkpoint = if is_half_fetched { Checkpoint::empty(dir) } else { Checkpoint::open(dir)? };
    Ok((fields, checkpoint, Tokenizer::read(dir)?))
}

fn locate(
    source: &str,
    revision: Option<&str>,
    wanted: Wanted,
    progress: &dyn Progress,
) -> Result<(PathBuf, Option<String>)> {
    let path = Path::new(source);
    if path.is_dir() || path.is_file() {
        Ok((path.to_owned(), None))
    } else if hub::is_id(source) {
        let snapshot = hub::Hub::from_environment().fetch(source, revision, wanted, progress)?;
        Ok((snapshot.dir, Some(snapshot.commit)))
    } else {
        Err(Error::input(
            format!("the model \"{source}\" is neither a folder nor a Hub id"),
            "check the path, or give an id such as HuggingFaceTB/SmolLM2-135M",
        ))
    }
}
