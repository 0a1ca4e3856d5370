//! A scenario, and the flags that override it.

use std::path::PathBuf;

use super::judging::{Precision, SamplingFlags};
use crate::data::{Scenario, read_prompts};
use crate::support::Result;

#[derive(clap::Args)]
#[group(id = "scenario-flags")]
pub struct Flags {
    /// A built-in scenario (see `logitdiff scenarios`) or a scenario or suite in TOML. Flags override it
    #[arg(default_value = "quick", help_heading = "Arguments")]
    scenario: String,

    /// A Hub id or a folder
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: Option<String>,

    /// Run on a stand-in for each of these families of transformers, such as qwen3,gemma2
    #[arg(long, value_delimiter = ',', value_name = "NAMES", conflicts_with = "model")]
    families: Option<Vec<String>>,

    /// The model's branch, tag or commit on the Hub
    #[arg(long)]
    revision: Option<String>,

    #[command(flatten)]
    precision: Precision,

    /// Batch sizes, such as 1,4,32
    #[arg(long, value_delimiter = ',', value_name = "SIZES")]
    batch: Option<Vec<usize>>,

    /// Steps in each row, the prefill included
    #[arg(long, value_name = "N")]
    steps: Option<usize>,

    /// One prompt a line, JSON, JSON Lines, CSV or TSV
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,

    /// Moves prompts between slots, and picks the forced text and sampling seeds
    #[arg(long, value_name = "N")]
    seed: Option<u32>,

    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Flags {
    pub fn source(&self) -> &str {
        &self.scenario
    }

    /// The scenario before any flag overrides it.
    pub fn load(&self) -> Result<Scenario> {
        Scenario::load(&self.scenario)
    }

    pub fn over(&self, mut scenario: Scenario) -> Result<Scenario> {
        if let Some(model) = &self.model {
            (scenario.model, scenario.revision, scenario.families) = (model.clone(), None, None);
        }
        scenario.families = self.families.clone().or(scenario.families);
        scenario.revision = self.revision.clone().or(scenario.revision);
        scenario.set_recipe(self.precision.declared()?.over(scenario.recipe()));
        // `--tp` also sets the Neuron backend's option of that name.
        self.precision.flags.tp.into_iter().for_each(|tp| scenario.backend.set("tp", tp));
        scenario.kv_heads_batch &= self.batch.is_none();
        scenario.batch = self.batch.clone().unwrap_or(scenario.batch);
        scenario.seed = self.seed.map_or(scenario.seed, u64::from);
        scenario.sampling = self.sampling.over(scenario.sampling);
        if let Some(steps) = self.steps {
            scenario.replace_steps(steps);
        }
        if let Some(path) = &self.prompts {
            scenario.replace_prompts(read_prompts(path)?);
        }
        scenario.validate()?;
        Ok(scenario)
    }
}
