//! Makes the built-in table of Neuron SDK releases again.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::shell;

const TABLE: &str = "harness/src/device/releases/table.txt";

#[derive(clap::Args)]
pub struct Args {
    /// src/helperscripts/n2-manifest.json from github.com/aws-neuron/aws-neuron-sdk
    manifest: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let mut command = Command::new(shell::logitdiff()?);
    command.args(["releases", "--manifest"]).arg(&args.manifest).stderr(Stdio::inherit());
    let output = command.output()?;
    ensure!(output.status.success(), "{TABLE} is unchanged");
    Ok(std::fs::write(shell::root().join(TABLE), output.stdout)?)
}
