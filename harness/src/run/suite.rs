//! A suite's folder: `suite.json`, and an ordinary run for each member under `runs/`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Shard;
use crate::error::Result;
use crate::files;

const SCHEMA: u32 = 1;
pub const MANIFEST: &str = "suite.json";
pub const RUNS: &str = "runs";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SuiteManifest {
    pub schema: u32,
    pub name: String,
    /// Every member, whichever shard runs it.
    pub members: Vec<String>,
    pub shard: Option<Shard>,
}

impl SuiteManifest {
    pub fn new(name: &str, members: Vec<String>, shard: Option<Shard>) -> Self {
        Self { schema: SCHEMA, name: name.to_owned(), members, shard }
    }

    pub fn read(suite: &Path) -> Result<Self> {
        let mut manifest: Self = files::read_versioned(&suite.join(MANIFEST), SCHEMA)?;
        // Names become folders, and must stay inside the suite's.
        manifest.members.iter_mut().for_each(|name| *name = files::safe_name(name));
        Ok(manifest)
    }

    /// Also makes a folder for each of `own`, so that a member which never starts is missed.
    pub fn save<'n>(&self, suite: &Path, own: impl IntoIterator<Item = &'n String>) -> Result<()> {
        files::write_json(&suite.join(MANIFEST), self)?;
        own.into_iter().try_for_each(|name| files::create_dir(&member(suite, name)))
    }
}

pub fn member(suite: &Path, name: &str) -> PathBuf {
    suite.join(RUNS).join(name)
}
