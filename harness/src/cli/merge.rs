//! `merge`: joins shards, and judges them as one run.

use std::path::PathBuf;

use super::console::Console;
use super::exit::Exit;
use super::judge;
use crate::pipeline;
use crate::support::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The folders that `run --shard` or `record --shard` wrote
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,

    /// Where the recorded model is on this machine
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: Option<String>,

    /// Where to save the whole run [default: a new folder under logitdiff-runs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    flags: judge::Flags,
}

pub fn run(args: &Args) -> Result<Exit> {
    let options = args.flags.options(args.model.as_ref())?;
    let done = pipeline::merge(&args.runs, args.out.as_deref(), &options, &Console::default())?;
    args.flags.show(done, &options)
}
