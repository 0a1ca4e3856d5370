//! Finds each run's report, also after a later run in the same `--out` has moved it aside.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::entry::Entry;
use crate::data::Manifest;
use crate::report::page::{self, EARLIER, HTML};

/// By a run's first folder and its start: the folders that lead to it now.
pub struct Links(HashMap<(Vec<String>, String), Vec<String>>);

impl Links {
    /// `dir` is the history's folder.
    pub fn new(dir: &Path, runs: &[Entry]) -> Self {
        let path = |folders: &[String]| dir.join(PathBuf::from_iter(folders));
        let mut found = HashMap::new();
        // A member lies two folders below its suite's, and it is the suite that moves.
        let places = runs.iter().map(|it| (&it.run, if it.suite.is_some() { 2 } else { 0 }));
        for (run, depth) in BTreeSet::from_iter(places) {
            let (out, member) = run.split_at(run.len().saturating_sub(depth));
            let aside = std::fs::read_dir(path(out).join(EARLIER)).into_iter().flatten().flatten();
            let aside = aside.map(|entry| entry.file_name().to_string_lossy().into_owned());
            let moved = aside.map(|number| [out, &[EARLIER.into(), number], member].concat());
            for folders in moved.chain([run.clone()]) {
                let manifest = Manifest::read(&path(&folders)).ok();
                let judged = manifest.filter(|_| path(&folders).join(HTML).exists());
                found.extend(judged.map(|it| ((run.clone(), it.started), folders)));
            }
        }
        Self(found)
    }

    /// None if the run's folder is gone.
    pub fn to(&self, entry: &Entry) -> Option<String> {
        let folders = self.0.get(&(entry.run.clone(), entry.started.clone()))?;
        Some(page::link(folders.iter().map(String::as_str).chain([HTML])))
    }
}
