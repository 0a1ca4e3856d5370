//! A wheel that holds the binary. `xtask/build_wheel.py` packs it.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// Where to put the wheel [default: target/wheels]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let out = args.out.clone().unwrap_or_else(|| shell::target_dir().join("wheels"));
    let mut python = Command::new("python3");
    python.arg("xtask/build_wheel.py").arg(shell::logitdiff()?).arg(std::path::absolute(out)?);
    shell::run(&mut python)
}
