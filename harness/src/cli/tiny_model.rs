//! `logitdiff tiny-model`: a seeded random model for tests and first tries.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::Exit;
use super::console::Console;
use crate::model::tiny;
use crate::pipeline::stand_ins::Builder;
use crate::support::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write
    dir: PathBuf,
    /// One of the architectures that need no Python
    #[arg(long, default_value = "llama", value_parser = tiny::FAMILIES)]
    family: String,
    /// Write a stand-in for any model: a Hub id, a folder with config.json, or a family's name
    #[arg(long, value_name = "MODEL", conflicts_with = "family")]
    like: Option<String>,
    /// With --like: the Python that has transformers [default: python3]
    #[arg(long, value_name = "PATH", requires = "like", alias = "reference-python")]
    python: Option<PathBuf>,
    /// Draws the weights
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// A JSON object whose values replace those of config.json
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = object)]
    config: Map<String, Value>,
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

pub fn run(args: Args) -> Result<Exit> {
    let Args { dir, family, like, python, seed, config } = args;
    match like {
        Some(like) => {
            let builder = Builder::new(python.as_deref(), "--python")?;
            builder.write(&dir, &like, seed, config, &Console::default())?;
        }
        None => tiny::write_with(&dir, &family, seed, config)?,
    }
    Ok(Exit::Pass)
}
