//! Joins the shards of one scenario into the run that they are parts of.

use std::collections::BTreeSet;
use std::path::Path;

use super::Folder;
use crate::data::{Manifest, Scenario, Shard};
use crate::support::{Error, Result, files};

pub struct Part {
    folder: Folder,
    pub manifest: Manifest,
    scenario: Scenario,
}

pub fn foreign(path: &Path, first: &Path, how: impl std::fmt::Display) -> Error {
    Error::input(
        format!("{} is not a shard of the same run as {}: {how}", path.display(), first.display()),
        "merge only shards that were started by one command, with the same software",
    )
}

/// The shards that are not among `given`, which must be distinct parts of one whole.
pub fn missing(given: &[(&Path, Option<Shard>)]) -> Result<Vec<Shard>> {
    let whole = |shard: Option<Shard>| shard.unwrap_or(Shard::WHOLE);
    let Some(&(first, shard)) = given.first() else { return Ok(Vec::new()) };
    let (count, mut seen) = (whole(shard).count, BTreeSet::new());
    for &(path, shard) in given {
        let shard = whole(shard);
        if shard.count != count {
            return Err(foreign(
                path,
                first,
                format!("it is one of {}, not of {count}", shard.count),
            ));
        }
        if !seen.insert(shard.index) {
            return Err(Error::input(
                format!("{} is shard {shard}, which was given already", path.display()),
                "give each shard once; whole runs need no merging",
            ));
        }
    }
    Ok((1..=count).filter(|i| !seen.contains(i)).map(|index| Shard { index, count }).collect())
}

impl Part {
    pub fn open(path: &Path) -> Result<Self> {
        let folder = Folder::open(path)?;
        Ok(Self { manifest: folder.manifest()?, scenario: folder.saved_scenario()?, folder })
    }

    /// The scenario, without the options that differ from host to host.
    fn job(&self) -> Scenario {
        let mut job = self.scenario.clone();
        ["python", "device", "command", "url", "compiled"]
            .iter()
            .for_each(|key| job.backend.set(key, false));
        job
    }

    fn difference(&self, other: &Self) -> Option<String> {
        let (own, theirs) = (&self.manifest, &other.manifest);
        let both_ran = self.folder.has_rows(own) && other.folder.has_rows(theirs);
        if own.logitdiff != theirs.logitdiff {
            Some(format!("logitdiff {} recorded it, not {}", own.logitdiff, theirs.logitdiff))
        } else if let Some(how) = self.job().difference(&other.job()) {
            Some(format!("its scenario or flags differ: {how}"))
        } else if own.plan != theirs.plan {
            Some("it planned other rows".into())
        } else if both_ran && !own.model.has_weights_of(&theirs.model) {
            Some("its model differs".into())
        } else {
            own.backend.difference(&theirs.backend)
        }
    }
}

pub fn check(parts: &[Part]) -> Result<()> {
    for (index, part) in parts.iter().enumerate() {
        for earlier in &parts[..index] {
            if let Some(how) = part.difference(earlier) {
                return Err(foreign(part.folder.path(), earlier.folder.path(), how));
            }
        }
    }
    Ok(())
}

/// Fills `merged`, which then needs judging. Cells that no part has stay unfinished.
pub fn join(parts: &[Part], merged: &Folder, id: String) -> Result<Manifest> {
    let lead = parts.iter().find(|part| part.folder.has_rows(&part.manifest)).unwrap_or(&parts[0]);
    let mut manifest = Manifest {
        shard: None,
        false_alarm_rate: lead.scenario.false_alarm_rate,
        id,
        merged_from: Vec::new(),
        skipped: Vec::new(),
        failures: Vec::new(),
        ..lead.manifest.clone()
    };
    manifest.set_plan(lead.manifest.plan.clone());
    files::copy(&lead.folder.scenario(), &merged.scenario())?;
    for Part { folder, manifest: own, .. } in parts {
        if let Some(cell) = own.cells.iter().find(|cell| !manifest.cells.contains(cell)) {
            let how = format!("{} is not in its scenario", cell.file_stem());
            return Err(foreign(folder.path(), lead.folder.path(), how));
        }
        for cell in &own.cells {
            let stored = folder.own_stats(own, cell);
            let is_current =
                matches!(&stored, Ok(Some(it)) if it.origin.reference == own.origin().reference);
            if !is_current && folder.own_trace(own, cell)?.is_some() {
                files::copy(&folder.trace(cell), &merged.trace(cell))?;
            } else if stored?.is_some() {
                files::copy(&folder.stats(cell), &merged.stats(cell))?;
            }
        }
        manifest.merged_from.extend(own.merged_from.iter().chain([&own.id]).cloned());
        for log in files::list(&folder.logs(), "log")? {
            files::copy(&log, &merged.logs().join(log.file_name().unwrap_or_default()))?;
        }
        manifest.skipped.extend(own.skipped.iter().cloned());
        manifest.failures.extend(own.failures.iter().cloned());
        manifest.backend.versions.extend(own.backend.versions.clone());
        manifest.backend.not_checked.extend(own.backend.not_checked.clone());
        manifest.started = manifest.started.min(own.started.clone());
    }
    manifest.failures.sort_by_key(|failed| failed.batch);
    manifest.failures.dedup();
    Ok(manifest)
}
