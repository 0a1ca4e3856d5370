//! The error and the outputs of a reviewed run, which later runs of the same set-up are held to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::data::{
    Description, Level, Manifest, Measured, Origin, Pieces, Quality, REFERENCE_VERSION, Recipe,
    Scores, Statistics, Trace, level, stats_file, upgrade,
};
use crate::support::{Error, Result, files, vectors};

const SCHEMA: u32 = 2;
const BASELINES: &str = "baselines";

/// The set-up that a baseline belongs to. It has no versions, so a baseline survives upgrades.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// The Hub id, or a folder's fingerprint.
    pub model: String,
    pub scenario: String,
    pub backend: String,
    pub precision: Recipe,
    pub facts: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// The URL or the command. Without a label, a baseline that loosens the limit applies only to
    /// this address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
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
    /// Why an error above the limit is accepted.
    pub reason: Option<String>,
    /// By batch size, where there is a reason.
    pub levels: BTreeMap<usize, Level>,
    /// What the twin followed, where that is known.
    pub numerics: Option<Recipe>,
    /// The run's statistics lie beside this file.
    pub has_outputs: bool,
    pub quality: Option<Quality>,
    /// The model's commit on the Hub.
    pub revision: Option<String>,
}

/// A baseline, ready to hold a run to.
#[derive(Clone)]
pub struct Accepted {
    pub baseline: Baseline,
    pub rows: Vec<Measured>,
    /// The part of the twin's error that is not the weights', which are the same in every run.
    pub varying_share: f32,
    /// The twin is the one that the rows were measured with.
    pub has_same_twin: bool,
}

impl Accepted {
    /// The accepted statistics of a cell whose rows and logits are all as they were then.
    pub fn statistics_of(&self, trace: &Trace, manifest: &Manifest) -> Result<Option<&[Measured]>> {
        let is_measured_alike = self.baseline.numerics == Some(manifest.numerics())
            && self.baseline.revision == manifest.model.revision;
        let mut cells = self.rows.chunk_by(|a, b| a.row.shares_cell_with(&b.row));
        let Some(cell) =
            cells.find(|cell| is_measured_alike && cell.iter().map(|it| &it.row).eq(&trace.rows))
        else {
            return Ok(None);
        };
        for (row, old) in cell.iter().enumerate() {
            for (step, old) in old.steps.iter().enumerate() {
                match trace.scores.read(row, step)? {
                    Scores::Full(logits) if old.digest == Some(vectors::digest(&logits)) => {}
                    _ => return Ok(None),
                }
            }
        }
        Ok(Some(cell))
    }
}

impl Owner {
    pub fn of(manifest: &Manifest) -> Self {
        let model = &manifest.model;
        Self {
            model: model.fingerprint.clone().unwrap_or_else(|| model.name.clone()),
            // A capture is named after its file, which says nothing of the set-up.
            scenario: if manifest.backend.name == "capture" { "check" } else { &manifest.scenario }
                .into(),
            backend: manifest.backend.name.clone(),
            // The tensor-parallel degree is already among the backend's facts.
            precision: Recipe { tp: None, ..manifest.precision },
            facts: manifest.backend.hardware(),
            label: manifest.label.clone(),
            // The command of an in-process engine changes each time, so its name is the address.
            address: (manifest.backend.facts.get("in_process").or(manifest.address.as_ref()))
                .filter(|_| manifest.label.is_none())
                .cloned(),
        }
    }

    /// Whether this owner identifies a single device. A capture, a server or a worker could be any
    /// device, so it needs a label or an address.
    pub fn names_one_device(&self) -> bool {
        let is_open_ended = ["capture", "openai", "exec"].contains(&&*self.backend);
        !is_open_ended || self.label.is_some() || self.address.is_some()
    }

    fn anywhere(&self) -> Self {
        Self { address: None, ..self.clone() }
    }

    pub fn path(&self, dir: &Path) -> PathBuf {
        dir.join(BASELINES).join(files::short_hash(self) + ".json")
    }

    pub fn find(&self, dir: &Path) -> Result<Option<Baseline>> {
        for path in [self.path(dir), self.anywhere().path(dir)].iter().filter(|it| it.exists()) {
            let baseline = read(path)?;
            if baseline.reason.is_none() || baseline.owner.names_one_device() {
                return Ok(Some(baseline));
            }
        }
        Ok(None)
    }

    /// The acceptances that would loosen this set-up's limit, if they were tied to its device.
    pub fn of_other_devices(&self, dir: &Path) -> Vec<Baseline> {
        let all = list(dir).unwrap_or_default().into_iter().filter_map(|path| read(&path).ok());
        let unlabelled = Self { label: None, ..self.anywhere() };
        all.filter(|it| it.reason.is_some() && it.owner.anywhere() == unlabelled).collect()
    }
}

impl Baseline {
    /// None without logits.
    pub fn new(manifest: &Manifest, rows: &[Measured], reason: Option<&str>) -> Option<Self> {
        let mut by_batch: BTreeMap<usize, Vec<&Measured>> = BTreeMap::new();
        rows.iter()
            .filter(|_| reason.is_some())
            .for_each(|row| by_batch.entry(row.row.batch).or_default().push(row));
        Some(Self {
            schema: SCHEMA,
            owner: if reason.is_some() {
                Owner::of(manifest)
            } else {
                Owner::of(manifest).anywhere()
            },
            level: level(rows)?,
            started: manifest.started.clone(),
            versions: manifest.backend.versions.clone(),
            reason: reason.map(Into::into),
            levels: by_batch
                .iter()
                .filter_map(|(&batch, rows)| Some((batch, Level::of(rows, usize::MAX)?)))
                .collect(),
            numerics: Some(manifest.numerics()),
            has_outputs: true,
            quality: Quality::of(rows, |step| step.harm),
            revision: manifest.model.revision.clone(),
        })
    }

    /// The level of the nearest accepted batch size.
    pub fn level_at(&self, batch: usize) -> Option<&Level> {
        self.levels
            .iter()
            .min_by_key(|(size, _)| (**size).max(batch) * 1024 / (**size).min(batch).max(1))
            .map(|it| it.1)
    }

    fn outputs_path(&self, dir: &Path) -> PathBuf {
        self.owner.path(dir).with_extension("safetensors")
    }

    pub fn save(&self, dir: &Path, rows: Vec<Measured>, measured_by: Description) -> Result<()> {
        let origin = Origin { run: self.started.clone(), reference: REFERENCE_VERSION };
        stats_file::write(
            &self.outputs_path(dir),
            &Statistics::new(rows, origin, measured_by, Pieces::new()),
        )?;
        files::write_json(&self.owner.path(dir), self)
    }

    /// Saves a copy for `owner`.
    pub fn copy_to(&self, owner: Owner, dir: &Path) -> Result<Self> {
        let copy = Self { owner, ..self.clone() };
        if self.has_outputs {
            files::copy(&self.outputs_path(dir), &copy.outputs_path(dir))?;
        }
        files::write_json(&copy.owner.path(dir), &copy).map(|()| copy)
    }

    pub fn remove(&self, dir: &Path) -> Result<()> {
        let path = self.owner.path(dir);
        std::fs::remove_file(&path).map_err(|e| Error::file("remove", &path, &e))?;
        // An error is ignored, since leftover outputs only waste disk.
        _ = std::fs::remove_file(self.outputs_path(dir));
        Ok(())
    }

    /// The accepted rows. Errors that were measured with another reference, or another version of
    /// it, cannot be compared.
    pub fn outputs(&self, dir: &Path, reference: Option<&str>) -> Result<Vec<Measured>> {
        if !self.has_outputs {
            return Ok(Vec::new());
        }
        let stored = stats_file::read(&self.outputs_path(dir))?;
        if stored.origin.run != self.started {
            let cause = format!("{} is not of the accepted run", self.outputs_path(dir).display());
            return Err(Error::input(cause, "accept the run again, with --replace"));
        }
        let is_same = reference.is_none_or(|name| name == stored.measured_by.name);
        Ok(if is_same && stored.origin.reference == REFERENCE_VERSION {
            stored.rows
        } else {
            Vec::new()
        })
    }
}

pub fn read(path: &Path) -> Result<Baseline> {
    files::read_upgraded(path, SCHEMA, upgrade::baseline)
}

pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    files::list(&dir.join(BASELINES), "json")
}
