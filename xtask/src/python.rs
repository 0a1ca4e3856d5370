//! Chores that are Python packages beside the end-to-end tests, because they need torch.

use anyhow::Result;

use crate::{setup, shell};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

pub fn run(package: &str, args: &Args) -> Result<()> {
    let mut python = setup::python()?;
    let xtask = shell::root().join("xtask");
    python.env(
        "PYTHONPATH",
        std::env::join_paths([xtask.join("e2e"), xtask, shell::root().join("harness/workers")])?,
    );
    // Without bytecode, which some machines turn off, importing torch takes several times longer.
    python.env_remove("PYTHONDONTWRITEBYTECODE");
    python.env("PYTHONPYCACHEPREFIX", shell::target_dir().join("e2e/bytecode"));
    python.env("LOGITDIFF_BIN", shell::logitdiff()?).args(["-m", package]);
    shell::run(python.args(&args.flags))
}
