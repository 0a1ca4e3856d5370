//! The pytest suite in `xtask/e2e`.

use anyhow::Result;

use crate::{setup, shell};

#[derive(clap::Args)]
pub struct Args {
    /// Also run the tests marked slow
    #[arg(long)]
    pub all: bool,

    /// Passed to pytest, such as `-k openai`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pub pytest: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut python = setup::python()?;
    python.env("LOGITDIFF_BIN", shell::logitdiff()?).args([
        "-m",
        "pytest",
        "--numprocesses",
        "2",
        "--dist",
        "loadfile",
    ]);
    if !args.all {
        python.args(["-m", "not slow"]);
    }
    shell::run(python.args(&args.pytest))
}
