//! `logitdiff shrink`.

use std::path::PathBuf;

use super::console::{self, Console};
use super::{Exit, rerun};
use crate::support::{Progress, Result, files};
use crate::tools::shrink::{self, Limits};

pub const EXIT_CODES: &str = "Exit codes: 0 a case is written, 2 bad usage or input, \
    3 the backend is missing or broke, 4 the finding did not show again";

#[derive(clap::Args)]
#[group(id = "shrink")]
pub struct Args {
    /// Where to save the case, its run and the bug report [default: RUN/shrunk]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Try at most this many batch sizes that the run did not have. Each needs a compile
    #[arg(long, value_name = "N", default_value_t = 6)]
    max_compiles: u16,

    /// Try at most this many smaller cases. Each loads the model again
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u16).range(1..))]
    max_trials: u16,

    #[command(flatten)]
    rerun: rerun::Args,
}

pub fn run(args: &Args) -> Result<Exit> {
    let progress = Console::default();
    let failed = args.rerun.open()?;
    let model = failed.model(args.rerun.model.as_deref(), &progress)?;
    let out = args.out.clone().unwrap_or_else(|| failed.folder.path().join("shrunk"));
    let limits = Limits {
        compiles: args.max_compiles.into(),
        trials: args.max_trials.into(),
        memory: args.rerun.max_memory,
    };
    let answer = shrink::run(&failed, &model, &out, limits, &progress)?;
    progress.end();
    console::print(&if args.rerun.json { files::to_json(&answer)? } else { answer.to_text() });
    Ok(Exit::Pass)
}
