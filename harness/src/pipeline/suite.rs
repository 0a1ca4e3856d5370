//! A suite's folder: `suite.json`, and an ordinary run for each member under `runs/`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Folder;
use super::folder::SUITE_MANIFEST;
use crate::data::{Shard, new_id, upgrade};
use crate::report::RUNS;
use crate::support::{Result, files};

const SCHEMA: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SuiteManifest {
    pub schema: u32,
    /// Ties the members' runs to this suite.
    pub id: String,
    pub name: String,
    /// Every member, whichever shard runs it.
    pub members: Vec<String>,
    /// The members that this job was to run.
    pub own_members: Vec<String>,
    pub shard: Option<Shard>,
}

impl SuiteManifest {
    pub fn new(name: &str, members: Vec<String>, own: Vec<String>, shard: Option<Shard>) -> Self {
        let (id, name) = (new_id(), name.to_owned());
        Self { schema: SCHEMA, id, name, members, own_members: own, shard }
    }

    pub fn read(suite: &Path) -> Result<Self> {
        let mut manifest: Self = files::read_upgraded(&suite.join(SUITE_MANIFEST), SCHEMA, |it| {
            upgrade::suite(it, suite)
        })?;
        // Names become folders, and must stay inside the suite's.
        for name in manifest.members.iter_mut().chain(&mut manifest.own_members) {
            *name = files::safe_name(name);
        }
        Ok(manifest)
    }

    pub fn save(&self, suite: &Path) -> Result<()> {
        files::write_json(&suite.join(SUITE_MANIFEST), self)
    }

    /// The id that a member's run has.
    pub fn run_id(&self, name: &str) -> String {
        format!("{}/{name}", self.id)
    }

    /// None where the member never started, or its folder holds some other run.
    pub fn open(&self, suite: &Path, name: &str) -> Result<Option<Folder>> {
        let Ok(folder) = Folder::open(&member(suite, name)) else { return Ok(None) };
        Ok((folder.manifest()?.id == self.run_id(name)).then_some(folder))
    }
}

pub fn member(suite: &Path, name: &str) -> PathBuf {
    suite.join(RUNS).join(name)
}

/// The folder, if `path` is a suite's folder or a file in it.
pub fn folder(path: &Path) -> Option<&Path> {
    let folder = if path.is_file() { path.parent()? } else { path };
    folder.join(SUITE_MANIFEST).is_file().then_some(folder)
}

/// The name of the suite's folder, if `run` is a member's.
pub fn around(run: &Path) -> Option<String> {
    let run = run.canonicalize().ok()?;
    let runs = run.parent().filter(|dir| dir.ends_with(RUNS))?;
    Some(folder(runs.parent()?)?.file_name()?.to_string_lossy().into_owned())
}
