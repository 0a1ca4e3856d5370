//! The Python environment that tests, linters and the scorecard share.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

/// A command for the environment's Python, which is installed or updated first.
pub fn python() -> Result<Command> {
    let tools = shell::target_dir().join("e2e");
    let venv = tools.join("venv");
    let python = venv.join("bin/python");
    if !python.exists() {
        eprintln!("Installing torch, transformers and pytest in {}", venv.display());
        shell::run(uv()?.args(["venv", "--clear", "--python", ">=3.11"]).arg(&venv))?;
    }
    let install = ["pip", "install", "--requirement", "xtask/e2e/requirements.txt", "--python"];
    shell::run(uv()?.args(install).arg(&python))?;
    let mut command = Command::new(python);
    command.env("UV", uv_path()?).env("LOGITDIFF_E2E_DIR", tools);
    Ok(command)
}

/// A command for uv, which is installed first if it is missing.
pub fn uv() -> Result<Command> {
    let mut command = Command::new(uv_path()?);
    // Trust the system's certificates, as pip and cargo do behind a proxy.
    command.env("UV_NATIVE_TLS", "1").arg("--quiet");
    Ok(command)
}

fn uv_path() -> Result<PathBuf> {
    let works = |uv: &Path| {
        Command::new(uv).arg("--version").output().is_ok_and(|output| output.status.success())
    };
    let home = shell::target_dir().join("e2e/uv");
    let own = home.join("bin/uv");
    if let Some(found) = [PathBuf::from("uv"), own.clone()].into_iter().find(|uv| works(uv)) {
        return Ok(found);
    }
    shell::run(Command::new("python3").args(["-m", "venv"]).arg(&home))
        .context("install uv, or Python 3 with its venv module")?;
    shell::run(Command::new(home.join("bin/pip")).args(["install", "--quiet", "uv"]))?;
    Ok(own)
}
