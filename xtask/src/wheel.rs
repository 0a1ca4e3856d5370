//! The wheel, with the binary and the Python package. `pyproject.toml` describes it.

use std::path::PathBuf;

use anyhow::Result;

use crate::{setup, shell};

#[derive(clap::Args)]
pub struct Args {
    /// Where to put the wheel [default: target/wheels]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let out = args.out.clone().unwrap_or_else(|| shell::target_dir().join("wheels"));
    let mut uv = setup::uv()?;
    uv.args(["tool", "run", "maturin", "build", "--release", "--out"]);
    shell::run(uv.arg(std::path::absolute(out)?))
}
