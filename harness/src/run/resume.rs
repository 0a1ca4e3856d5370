//! `--resume`: takes up a run that was stopped, if it is the same job.

use std::path::Path;

use super::{Folder, Manifest};
use crate::error::{Error, Result};
use crate::files;
use crate::scenario::Scenario;

pub fn refusal(folder: &Path, how: impl std::fmt::Display) -> Error {
    Error::input(
        format!("cannot resume {}: {how}", folder.display()),
        "repeat the command that started it, or leave --resume out to start afresh",
    )
}

/// The manifest to go on with in `folder`. What failed there is tried again.
pub fn take_up(folder: &Folder, scenario: &Scenario, fresh: Manifest) -> Result<Manifest> {
    let saved = folder.manifest()?;
    for dir in ["", "traces", "stats"] {
        files::remove_partial(&folder.path().join(dir));
    }
    if !folder.has_rows(&saved) {
        return Ok(fresh);
    }
    // A backend that is missing now was found so before the model was fetched.
    let is_comparable = fresh.failures.is_empty();
    let as_saved = Scenario::parse(&scenario.to_toml()?, &scenario.name)?;
    let how = if saved.backend.name != fresh.backend.name {
        "it ran on another backend"
    } else if saved.shard != fresh.shard {
        "it is another shard"
    } else if is_comparable && saved.model != fresh.model {
        "it ran other weights"
    } else if is_comparable && folder.saved_scenario()? != as_saved {
        "it ran another scenario, or with other flags"
    } else {
        return Ok(Manifest { failures: fresh.failures, ..saved });
    };
    Err(refusal(folder.path(), how))
}
