//! `logitdiff tiny-model`: a seeded random model for tests and first tries.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::Exit;
use crate::model::tiny;
use crate::support::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write
    dir: PathBuf,
    /// The architecture
    #[arg(long, default_value = "llama", value_parser = tiny::FAMILIES)]
    family: String,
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
    tiny::write_with(&args.dir, &args.family, args.seed, args.config)?;
    Ok(Exit::Pass)
}
