//! The corpus on which `scan` is measured, in `xtask/texts`.

use anyhow::Result;

use crate::{setup, shell};

#[derive(clap::Args)]
pub struct Args {
    /// `--half tuning`, `--seeds N...` or `--model HUB_ID`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut python = setup::python()?;
    python.env("LOGITDIFF_BIN", shell::logitdiff()?).arg("xtask/texts/main.py");
    shell::run(python.args(&args.flags))
}
