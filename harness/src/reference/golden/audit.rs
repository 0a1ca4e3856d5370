//! What a folder of goldens holds, and whether it can be trusted.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::{Header, Owner};
use crate::data::{REFERENCE_VERSION, baseline};
use crate::reference::decoder::Sequence;
use crate::reference::measure::Reference;
use crate::support::{Error, Progress, Result, Silent};

/// Another CPU may round f32 sums differently, by far less than this share of the states' size.
const TOLERANCE: f32 = 1e-3;

#[derive(Serialize)]
pub struct Entry {
    key: String,
    /// `golden` or `baseline`.
    kind: &'static str,
    about: String,
    bytes: u64,
    pub problem: Option<String>,
    #[serde(skip)]
    path: PathBuf,
    #[serde(skip)]
    header: Option<Header>,
}

impl Entry {
    fn new(path: PathBuf, kind: &'static str, about: Result<String>) -> Self {
        let bytes = path.metadata().map_or(0, |metadata| metadata.len());
        let problem = about.as_ref().err().map(ToString::to_string);
        let about = about.unwrap_or_default();
        Self { key: super::key(&path), kind, about, bytes, problem, path, header: None }
    }

    pub fn line(&self) -> String {
        let problem = self.problem.as_ref().map(|problem| format!("  UNUSABLE: {problem}"));
        format!("{}  {}  {}{}", self.key, self.kind, self.about, problem.unwrap_or_default())
    }
}

pub fn entries(dir: &Path) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for path in super::list(dir)? {
        let read = super::read(&path).map(|(header, _)| header);
        let header = read.as_ref().ok().cloned();
        let about = read.map(|header| {
            let Header { model, precision, prompt_length, .. } = &header;
            format!(
                "{model}, {}, {prompt_length} tokens and {} steps",
                precision.dtype,
                header.steps()
            )
        });
        let mut entry = Entry { header, ..Entry::new(path, "golden", about) };
        if entry.header.as_ref().is_some_and(|header| header.reference < REFERENCE_VERSION) {
            entry.problem = Some("it is stale: an earlier reference computed it".into());
        }
        entries.push(entry);
    }
    for path in baseline::list(dir)? {
        let about = baseline::read(&path).map(|baseline::Baseline { owner, level, .. }| {
            let baseline::Owner { model, scenario, backend, precision, label, address, .. } = owner;
            let device = label.or(address).map_or_else(String::new, |it| format!(" ({it})"));
            format!(
                "{model}, {}, {scenario} on {backend}{device}: {level:.2} times rounding",
                precision.dtype
            )
        });
        entries.push(Entry::new(path, "baseline", about));
    }
    Ok(entries)
}

/// Computes this model's goldens again, and marks the ones that now differ.
pub fn recompute(
    entries: &mut [Entry],
    reference: &Reference,
    progress: &dyn Progress,
) -> Result<()> {
    let Owner { name, fingerprint } = reference.golden_owner()?;
    progress.begin("Computing goldens again", entries.len() as u64);
    for entry in entries {
        progress.advance(1);
        let Some(header) = &entry.header else { continue };
        if header.fingerprint == fingerprint {
            let row = Sequence { tokens: &header.tokens, prompt_len: header.prompt_length };
            let fresh = reference.source().states(&[row], &Silent)?.remove(0).exact.hidden;
            let stored = super::read(&entry.path)?.1.exact.hidden;
            let allowed = TOLERANCE * TOLERANCE * fresh.pow2().sum();
            if stored.dim() != fresh.dim() || (stored - fresh).pow2().sum() > allowed {
                entry.problem = Some("it is stale: the reference now gives other states".into());
            }
        } else if header.model == name {
            entry.problem = Some("it is stale: the weights or the config have changed".into());
        }
    }
    progress.end();
    Ok(())
}

/// Gives what was removed.
pub fn prune(dir: &Path, older_than: Option<Duration>, dry_run: bool) -> Result<Vec<Entry>> {
    let is_old = |path: &Path| {
        let age = path.metadata().and_then(|m| m.modified()).ok().and_then(|at| at.elapsed().ok());
        older_than.is_some_and(|limit| age >= Some(limit))
    };
    let is_newer = |entry: &Entry| entry.problem.as_ref().is_some_and(|p| p.contains("has format"));
    let mut doomed = entries(dir)?;
    doomed
        .retain(|e| e.kind == "golden" && !is_newer(e) && (e.problem.is_some() || is_old(&e.path)));
    for Entry { path, .. } in doomed.iter().filter(|_| !dry_run) {
        std::fs::remove_file(path).map_err(|e| Error::file("remove", path, &e))?;
    }
    Ok(doomed)
}
