//! A history of runs: a folder for each series, a small file for each run, and a trend page.
//!
//! Runs share no file except the page, so concurrent jobs lose nothing.

mod changes;
mod chart;
mod entry;
mod links;
mod trend;

use std::path::{Component, Path, PathBuf};

use serde::Serialize;

use self::entry::{Entry, SCHEMA, Series};
use super::Loaded;
use super::page::TREND;
use crate::data::History;
use crate::support::{Error, Result, files};

const SERIES: &str = "series";
const LOCK: &str = ".lock";

/// Adds a judged run and writes the trend page again. Adding a run twice replaces its entry.
pub fn add(dir: &Path, run: &Loaded, run_dir: &Path) -> Result<History> {
    files::create_dir(&dir.join(SERIES))?;
    let mut entry = Entry::new(&run.report, run.setup.clone(), route(dir, run_dir));
    entry.suite.clone_from(&run.suite);
    let (mut runs, _) = read(dir)?;
    if let Some(earlier) = runs.iter().rfind(|earlier| entry.has_moved_from(earlier)) {
        entry.series = earlier.series.clone();
    }
    store(dir, &entry)?;
    write_page(dir)?;
    runs.retain(|other| {
        let is_itself = (&other.started, &other.run) == (&entry.started, &entry.run);
        other.series == entry.series && other.started <= entry.started && !is_itself
    });
    runs.push(entry);
    Ok(History { path: route(run_dir, dir), last_pass: changes::last_pass(&runs) })
}

pub fn is_history(dir: &Path) -> bool {
    dir.join(SERIES).is_dir()
}

/// Writes the trend page from the entries, and gives its path.
pub fn write_page(dir: &Path) -> Result<PathBuf> {
    // The last job to hold the lock sees every entry. Where the file system has no locks, the
    // page can lag by a run until it is next written.
    let lock = std::fs::File::options().create(true).append(true).open(dir.join(LOCK));
    let _held = lock.and_then(|file| file.lock().map(|()| file));
    let (entries, unreadable) = read(dir)?;
    files::write(&dir.join(TREND), trend::render(dir, &entries, &unreadable).as_bytes())?;
    Ok(dir.join(TREND))
}

fn store(dir: &Path, entry: &Entry) -> Result<()> {
    let Series { model, dtype, scenario, backend, .. } = &entry.series;
    let model = model.rsplit('/').next().unwrap_or_default();
    let series = file_name(&format!("{model}-{dtype}-{scenario}-{backend}"), &entry.series)?;
    let name = file_name(&entry.started, &(&entry.started, &entry.run, &entry.setup))?;
    files::write_json(&dir.join(SERIES).join(series).join(name + ".json"), entry)
}

/// Readable, safe on any file system, and different for each `identity`.
fn file_name(label: &str, identity: &impl Serialize) -> Result<String> {
    let plain = label.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(80);
    let hash = blake3::hash(files::to_json(identity)?.as_bytes()).to_hex();
    Ok(format!("{}-{}", plain.collect::<String>().trim_start_matches('-'), &hash[..12]))
}

/// Entries by series and then by age, and the files that could not be read. One bad file must
/// not fail every later night.
fn read(dir: &Path) -> Result<(Vec<Entry>, Vec<String>)> {
    let list = |folder: &Path| -> Result<Vec<PathBuf>> {
        let found = std::fs::read_dir(folder).map_err(|e| Error::file("read", folder, &e))?;
        let shown = found.flatten().filter(|e| !e.file_name().to_string_lossy().starts_with('.'));
        Ok(shown.map(|entry| entry.path()).collect())
    };
    let (mut entries, mut unreadable) = (Vec::<Entry>::new(), Vec::new());
    for series in list(&dir.join(SERIES))?.iter().filter(|path| path.is_dir()) {
        for path in list(series)?.iter().filter(|p| p.extension().is_some_and(|e| e == "json")) {
            match files::read_versioned(path, SCHEMA) {
                Ok(entry) => entries.push(entry),
                Err(error) => unreadable.push(error.to_string()),
            }
        }
    }
    entries
        .sort_by(|a, b| (&a.series, &a.started, &a.added).cmp(&(&b.series, &b.started, &b.added)));
    unreadable.sort();
    Ok((entries, unreadable))
}

/// The relative path from one folder to another, so that the two can be published together.
pub fn route(from: &Path, to: &Path) -> Vec<String> {
    let [from, to] = [from, to].map(|path| Path::new(".").join(path).canonicalize());
    let (Ok(from), Ok(to)) = (from, to) else { return Vec::new() };
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    let parts = up.chain(to.components().skip(shared));
    parts.map(|part| part.as_os_str().to_string_lossy().into_owned()).collect()
}

#[cfg(test)]
mod tests;
