//! The error level of a reviewed run, which later runs of the same set-up are held to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::data::{Manifest, Recipe};
use crate::support::{Result, files};

const SCHEMA: u32 = 1;
const BASELINES: &str = "baselines";

/// What a baseline belongs to. Versions are no part of it, so it outlives upgrades.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// The Hub id, or a folder's fingerprint.
    pub model: String,
    pub scenario: String,
    pub backend: String,
    pub precision: Recipe,
    pub facts: BTreeMap<String, String>,
    /// Left out where there is none, so that the key is the one that logitdiff 0.1 made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub schema: u32,
    pub owner: Owner,
    /// The typical error, as a multiple of what rounding alone costs.
    pub level: f32,
    /// Of the accepted run.
    pub started: String,
    pub versions: BTreeMap<String, String>,
}

impl Owner {
    pub fn of(manifest: &Manifest) -> Self {
        let model = &manifest.model;
        Self {
            model: model.fingerprint.clone().unwrap_or_else(|| model.name.clone()),
            scenario: manifest.scenario.clone(),
            backend: manifest.backend.name.clone(),
            precision: manifest.precision,
            facts: manifest.backend.hardware(),
            label: manifest.label.clone(),
        }
    }

    pub fn path(&self, dir: &Path) -> PathBuf {
        dir.join(BASELINES).join(files::short_hash(self) + ".json")
    }

    pub fn find(&self, dir: &Path) -> Result<Option<Baseline>> {
        let path = self.path(dir);
        path.exists().then(|| read(&path)).transpose()
    }
}

impl Baseline {
    pub fn new(manifest: &Manifest, level: f32) -> Self {
        Self {
            schema: SCHEMA,
            owner: Owner::of(manifest),
            level,
            started: manifest.started.clone(),
            versions: manifest.backend.versions.clone(),
        }
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        files::write_json(&self.owner.path(dir), self)
    }
}

pub fn read(path: &Path) -> Result<Baseline> {
    files::read_versioned(path, SCHEMA)
}

pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    files::list(&dir.join(BASELINES), "json")
}
