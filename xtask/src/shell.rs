//! Running other programs from the workspace's root, and copying what they write.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn target_dir() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    let status =
        command.current_dir(root()).status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}

/// Copies a file or a folder, but no file with one of the `skipped` extensions.
pub fn copy(from: &Path, to: &Path, skipped: &[&str]) -> Result<()> {
    if from.is_dir() {
        for entry in std::fs::read_dir(from)? {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(&name), skipped)?;
        }
    } else if !from.extension().is_some_and(|own| skipped.iter().any(|other| own == *other)) {
        to.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::copy(from, to)?;
    }
    Ok(())
}

/// The binary that `LOGITDIFF_BIN` names, or else a fresh release build.
pub fn logitdiff() -> Result<PathBuf> {
    if let Some(path) = std::env::var_os("LOGITDIFF_BIN") {
        return Ok(std::path::absolute(path)?);
    }
    run(Command::new(env!("CARGO")).args(["build", "--release", "--package", "logitdiff"]))?;
    Ok(target_dir().join("release/logitdiff"))
}
