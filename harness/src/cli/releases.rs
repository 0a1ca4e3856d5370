//! `logitdiff releases`: the Neuron SDK releases that `bisect` and `doctor` know.

use std::path::PathBuf;

use super::{Exit, console};
use crate::device::releases;
use crate::support::Result;

#[derive(clap::Args)]
pub struct Args {
    /// List the releases in this copy of AWS's n2-manifest.json, not the built-in ones
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<Exit> {
    console::print(&releases::to_text(&releases::load(args.manifest.as_deref())?));
    Ok(Exit::Pass)
}
