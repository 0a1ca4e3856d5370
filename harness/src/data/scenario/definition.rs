//! A scenario, and its TOML.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{builtin, prompt};
use crate::data::{Declared, Dtype, Modules, Options, Pass, Prompt, Quant, Recipe, Sampling};
use crate::support::{Error, Result, files, input};

const SCHEMA: u32 = 1;
pub const LARGEST_FILE: u64 = 64 << 20;
pub const MOST_PROMPTS: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Scenario {
    pub(crate) schema: u32,
    pub name: String,
    pub(crate) description: String,
    /// Names the set-up, for baselines, history and known failures.
    pub label: Option<String>,
    /// A Hub id or a folder.
    pub model: String,
    pub revision: Option<String>,
    /// Runs on a stand-in for each of these families in place of `model`; if empty, for all.
    pub(crate) families: Option<Vec<String>>,
    /// The precision that the device claims.
    pub dtype: Dtype,
    /// A preset or file of numerics. The keys that follow override it.
    pub(crate) numerics: Option<String>,
    pub(crate) weights: Option<Quant>,
    pub(crate) activations: Option<Quant>,
    pub(crate) kv_cache: Option<Quant>,
    pub(crate) modules: Option<Modules>,
    pub(crate) tp: Option<usize>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) stochastic_rounding: bool,
    pub(crate) long_rope: Option<crate::data::LongRope>,
    pub batch: Vec<usize>,
    /// Adds the batch size that equals the model's number of KV heads, if a larger one is listed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) kv_heads_batch: bool,
    pub steps: usize,
    /// Moves prompts between slots, and picks the forced text and sampling seeds.
    pub seed: u64,
    /// The chance that a whole healthy run fails.
    pub false_alarm_rate: f64,
    /// For the free pass.
    pub sampling: Sampling,
    pub(crate) backend: Options,
    /// Makes this a sweep, whose workloads and prompts are generated unless it already has them.
    pub(crate) sweep: Option<Sweep>,
    /// With none, every prompt runs in one `ragged` workload.
    pub(crate) workloads: Vec<Workload>,
    pub(crate) prompts: Vec<Prompt>,
}

/// Edges of the backend that the user knows and that the backend does not report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sweep {
    pub edges: Vec<usize>,
    pub cache_tokens: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    pub schedule: Schedule,
    /// Names of prompts; with none, all of them.
    pub prompts: Vec<String>,
    pub steps: Option<usize>,
    pub passes: Vec<Pass>,
    /// The free pass runs only on a backend that cannot run the forced one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub free_as_fallback: bool,
    /// The most rows that are live at once, if not as the schedule has it.
    pub live: Option<usize>,
    /// The workload runs at the scenario's batch sizes within these bounds, or else at the nearest.
    pub min_batch: Option<usize>,
    pub max_batch: Option<usize>,
    /// Settings that the free pass's rows take in turn.
    pub sampling: Vec<Sampling>,
    /// A backend whose prompt cache is otherwise turned off uses it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub prompt_cache: bool,
    /// The backend is told to prefill so many tokens at a time.
    pub chunk: Option<usize>,
    /// A few of the rows, through the library's own generation call.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub library: bool,
    #[serde(skip_serializing_if = "Endpoint::is_completions")]
    pub endpoint: Endpoint,
    /// On the chat endpoint: strings at which a reply must end.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stop: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Endpoint {
    /// The backend is given token ids.
    #[default]
    Completions,
    /// A server is sent messages, and makes the prompt itself.
    Chat,
}

impl Endpoint {
    pub fn is_completions(&self) -> bool {
        *self == Self::Completions
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    /// Full batches of different prompts, rotated between batch sizes and passes.
    #[default]
    Ragged,
    /// Full batches with the prompts in the order given, the first in slot 0.
    Ordered,
    /// Each prompt in every slot at once.
    Same,
    /// Just over half of the slots are used.
    Partial,
    /// Rows stop at different steps, and waiting rows take their slots.
    Staggered,
    /// In the order given, and the rows stop one by one, from the last slot down.
    Draining,
    /// Each batch is followed by a second turn: its prompts, their output, and one more prompt.
    Turns,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            schema: SCHEMA,
            name: String::new(),
            description: String::new(),
            label: None,
            model: "HuggingFaceTB/SmolLM2-135M".into(),
            revision: None,
            families: None,
            dtype: Dtype::Bf16,
            numerics: None,
            weights: None,
            activations: None,
            kv_cache: None,
            modules: None,
            tp: None,
            stochastic_rounding: false,
            long_rope: None,
            batch: vec![1, 4, 32],
            kv_heads_batch: false,
            steps: 32,
            seed: 0,
            false_alarm_rate: 0.01,
            sampling: Sampling::GREEDY,
            backend: Options::default(),
            sweep: None,
            workloads: Vec::new(),
            prompts: Vec::new(),
        }
    }
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            name: "ragged".into(),
            schedule: Schedule::Ragged,
            prompts: Vec::new(),
            steps: None,
            passes: vec![Pass::Forced, Pass::Free],
            free_as_fallback: false,
            live: None,
            min_batch: None,
            max_batch: None,
            sampling: Vec::new(),
            prompt_cache: false,
            chunk: None,
            library: false,
            endpoint: Endpoint::Completions,
            stop: Vec::new(),
        }
    }
}

impl Scenario {
    /// How the name ends of a scenario that runs on a family's stand-in.
    pub(crate) const OF_FAMILY: &str = "families";

    /// A built-in name or the path of a TOML file.
    pub fn load(source: &str) -> Result<Self> {
        if let Some(toml) = builtin::find(source) {
            return Self::parse(toml, source);
        }
        let path = Path::new(source);
        if !path.exists() {
            return Err(Error::input(
                format!("there is no scenario or file named {source:?}"),
                format!("give the path of a TOML file, or one of: {}", builtin::names().join(", ")),
            ));
        }
        let mut scenario = Self::parse(&input::read_text(path, LARGEST_FILE)?, source)?;
        if scenario.name.is_empty() {
            scenario.name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        }
        let beside = path.with_file_name("").join(&scenario.model);
        if beside.is_dir() {
            scenario.model = beside.to_string_lossy().into_owned();
        }
        Ok(scenario)
    }

    /// `source` names the text in errors.
    pub fn parse(toml: &str, source: &str) -> Result<Self> {
        let remedy = "correct that line; `logitdiff scenarios quick` prints a scenario to copy";
        let name = format!("the scenario {source}");
        let mut scenario: Self = files::parse_toml(toml, SCHEMA, &name, remedy)?;
        prompt::name_the_unnamed(&mut scenario.prompts);
        if let Some(name) = scenario.numerics.take() {
            let beside = Path::new(source).with_file_name(&name);
            let preset =
                Declared::load(beside.to_str().filter(|_| beside.is_file()).unwrap_or(&name))?;
            let keys: toml::Table = files::parse_toml(toml, SCHEMA, &name, remedy)?;
            let own = Declared {
                dtype: keys.contains_key("dtype").then_some(scenario.dtype),
                ..scenario.recipe().into()
            };
            scenario.set_recipe(own.or(preset).over(Recipe::plain(scenario.dtype)));
        }
        Ok(scenario)
    }

    /// With placeholders for secrets.
    pub(crate) fn to_toml(&self) -> Result<String> {
        toml::to_string(&Self { backend: self.backend.without_secrets(), ..self.clone() }).map_err(
            |error| {
                Error::input(
                    format!("the scenario cannot be written as TOML: {error}"),
                    "use UTF-8 paths, and seeds below 2^63",
                )
            },
        )
    }

    pub(crate) fn built_in() -> &'static [(&'static str, &'static str)] {
        builtin::ALL
    }

    pub(crate) fn recipe(&self) -> Recipe {
        let Self {
            dtype, weights, activations, kv_cache, modules, tp, stochastic_rounding, ..
        } = *self;
        let stated = Declared {
            weights,
            activations,
            kv_cache,
            modules,
            tp,
            stochastic_rounding,
            long_rope: self.long_rope,
            ..Declared::default()
        };
        stated.over(Recipe::plain(dtype))
    }

    pub(crate) fn set_recipe(&mut self, recipe: Recipe) {
        (self.dtype, self.weights, self.activations) =
            (recipe.dtype, recipe.weights, recipe.activations);
        (self.kv_cache, self.tp, self.stochastic_rounding) =
            (recipe.cache, recipe.tp, recipe.stochastic_rounding);
        self.long_rope = recipe.long_rope;
        self.modules = Some(recipe.modules).filter(|modules| !modules.is_empty());
    }

    pub(crate) fn workloads(&self) -> Vec<Workload> {
        if self.workloads.is_empty() { vec![Workload::default()] } else { self.workloads.clone() }
    }

    pub(crate) fn has_chat(&self) -> bool {
        self.workloads.iter().any(|workload| workload.endpoint == Endpoint::Chat)
    }

    /// Whether this is a sweep whose workloads have not been generated yet.
    pub(crate) fn awaits_sweep(&self) -> bool {
        self.sweep.is_some() && self.workloads.is_empty()
    }

    /// A missing axis broadcasts in silence where the batch is as large as another axis. Gives
    /// the batch size if it is new.
    pub(crate) fn add_kv_heads_batch(&mut self, kv_heads: usize) -> Option<usize> {
        let is_new = kv_heads > 0 && !self.batch.contains(&kv_heads);
        let is_wanted = std::mem::take(&mut self.kv_heads_batch) && is_new;
        let place = self.batch.iter().position(|&batch| batch > kv_heads).filter(|_| is_wanted)?;
        self.batch.insert(place, kv_heads);
        Some(kv_heads)
    }

    /// Repeats each batch size's first workload of whole batches through the library's own call.
    /// These come last, so that a call which breaks takes no other rows with it.
    pub(crate) fn add_library_workloads(&mut self) {
        let mut all = self.workloads();
        let is_whole = |it: &&Workload| {
            matches!(it.schedule, Schedule::Ragged | Schedule::Ordered | Schedule::Same)
                && it.live.is_none()
        };
        let mut mirrors: Vec<Workload> = Vec::new();
        for &batch in self.batch.iter().filter(|_| !all.iter().any(|it| it.library)) {
            let runs = |it: &&Workload| it.batches(&self.batch).contains(&batch);
            mirrors.extend(all.iter().filter(is_whole).find(runs).map(|own| Workload {
                name: format!("{}{batch}", Workload::LIBRARY_PREFIX),
                passes: vec![Pass::Forced],
                min_batch: Some(batch),
                max_batch: Some(batch),
                library: true,
                ..own.clone()
            }));
        }
        all.extend(mirrors);
        self.workloads = all;
    }

    /// Puts `prompts` in every workload, in place of the scenario's own.
    pub(crate) fn replace_prompts(&mut self, prompts: Vec<Prompt>) {
        self.prompts = prompts;
        self.workloads.iter_mut().for_each(|workload| workload.prompts.clear());
    }

    pub(crate) fn replace_steps(&mut self, steps: usize) {
        self.steps = steps;
        self.workloads.iter_mut().for_each(|workload| workload.steps = None);
    }
}

impl Workload {
    pub(crate) const LIBRARY_PREFIX: &str = "library-call-at";

    /// Which of the scenario's batch sizes this workload runs at.
    pub(crate) fn batches(&self, all: &[usize]) -> Vec<usize> {
        let large_enough = all.iter().copied().filter(|&b| b >= self.min_batch.unwrap_or(1));
        let smallest = large_enough.clone().min();
        let largest = self.max_batch.unwrap_or(usize::MAX);
        large_enough.filter(|&batch| batch <= largest || Some(batch) == smallest).collect()
    }
}
