//! `--resume`: takes up a run that was stopped, if it is the same job.

use std::path::Path;
use std::time::Duration;

use super::Folder;
use super::suite::{self, SuiteManifest};
use crate::data::{Manifest, Scenario};
use crate::support::{Error, Result, files, interrupt};

/// Within this time after a job ended in an error, `--resume` retries it. Later, it starts the next
/// night's job.
const RETRY_WINDOW: Duration = Duration::from_hours(12);

pub fn refusal(folder: &Path, how: impl std::fmt::Display) -> Error {
    Error::input(
        format!("cannot resume {}: {how}", folder.display()),
        "repeat the command that started it, or leave --resume out to start afresh",
    )
}

/// Whether the job in `dir` has work left. If not, `--resume` starts a new one.
pub fn is_unfinished(dir: &Path, needs_verdict: bool) -> bool {
    let runs: Vec<Option<Folder>> = match suite::folder(dir).map(SuiteManifest::read) {
        Some(Ok(suite)) => {
            suite.own_members.iter().map(|name| suite.open(dir, name).ok().flatten()).collect()
        }
        Some(Err(_)) => return true,
        None => vec![Folder::open(dir).ok()],
    };
    let is_recorded = |run: &Folder| {
        run.manifest().is_ok_and(|it| {
            it.failures.is_empty()
                && it.cells.iter().all(|cell| run.has(cell) || it.is_skipped(cell))
        })
    };
    let has_broken = |run: &Folder| run.manifest().is_ok_and(|it| !it.failures.is_empty());
    let has_verdict = dir.join("report.json").exists();
    let saved = runs.iter().flatten().map(|run| run.path().join(Manifest::FILE));
    let age = saved.filter_map(|path| path.metadata().ok()?.modified().ok()?.elapsed().ok()).min();
    // A batch size that breaks every night must not keep the others from running again.
    let was_given_up =
        (has_verdict || runs.iter().flatten().any(has_broken)) && age > Some(RETRY_WINDOW);
    let is_whole = runs.iter().all(|run| run.as_ref().is_some_and(is_recorded));
    !was_given_up && (!is_whole || needs_verdict && !has_verdict)
}

/// The manifest with which to continue in `folder`. Failed batch sizes are tried again.
pub fn take_up(folder: &Folder, scenario: &Scenario, fresh: Manifest) -> Result<Manifest> {
    let saved = folder.manifest()?;
    for dir in ["", "traces", "stats"] {
        files::remove_partial(&folder.path().join(dir));
    }
    if !folder.has_rows(&saved) {
        set_aside_unusable(folder, &fresh)?;
        return Ok(fresh);
    }
    // If the backend is missing now, the model was never fetched, so it cannot be compared.
    let is_comparable = fresh.failures.is_empty();
    let as_saved = Scenario::parse(&scenario.to_toml()?, &scenario.name)?;
    let how = if saved.logitdiff != fresh.logitdiff {
        format!("logitdiff {} started it, and this is {}", saved.logitdiff, fresh.logitdiff)
    } else if saved.backend.name != fresh.backend.name {
        format!("--backend was {}, not {}", saved.backend.name, fresh.backend.name)
    } else if saved.shard != fresh.shard {
        format!("--shard was {}", saved.shard.map_or("not given".into(), |it| it.to_string()))
    } else if is_comparable && !saved.model.has_weights_of(&fresh.model) {
        format!("--model or --revision gave other weights, those of {}", saved.model.name)
    } else if is_comparable && let Some(how) = folder.saved_scenario()?.difference(&as_saved) {
        how
    } else if saved.plan != fresh.plan || saved.cells != fresh.cells {
        "it planned other rows".into()
    } else {
        set_aside_unusable(folder, &saved)?;
        let model = if is_comparable { fresh.model } else { saved.model };
        return Ok(Manifest { failures: fresh.failures, model, ..saved });
    };
    Err(refusal(folder.path(), how))
}

/// A cell whose files are damaged, or another run's, must run again.
fn set_aside_unusable(folder: &Folder, manifest: &Manifest) -> Result<()> {
    let mut unusable = Vec::new();
    for cell in &manifest.cells {
        if !matches!(folder.own_stats(manifest, cell), Ok(Some(_))) {
            unusable.push(folder.stats(cell));
        }
        let trace = folder.own_trace(manifest, cell).ok().flatten();
        if trace.is_none_or(|trace| trace.verify().is_err()) {
            unusable.push(folder.trace(cell));
        }
        interrupt::check()?;
    }
    let inside = unusable.iter().filter_map(|path| path.strip_prefix(folder.path()).ok());
    super::set_aside(folder.path(), &inside.collect::<Vec<_>>())
}
