//! `run.json`: what was asked, of what, and which parts could not run.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Shard;
use crate::backend::{Description, Failure};
use crate::drive::CellId;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::precision::Recipe;
use crate::progress::Progress;

pub const SCHEMA: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub schema: u32,
    pub logitdiff: String,
    /// RFC 3339, in UTC.
    pub started: String,
    /// Repeats the run.
    pub command: String,
    pub scenario: String,
    pub model: ModelId,
    pub precision: Recipe,
    pub false_alarm_rate: f64,
    pub backend: Description,
    /// Every cell that was planned.
    pub cells: Vec<CellId>,
    /// Cells that the backend cannot run, and why.
    pub skipped: Vec<(CellId, String)>,
    pub failures: Vec<BatchFailure>,
    /// What was assumed, such as in reading a capture.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Set where `cells` are only one job's share.
    #[serde(default)]
    pub shard: Option<Shard>,
    /// In a merged run.
    #[serde(default)]
    pub missing_shards: Vec<Shard>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ModelId {
    /// A Hub id or a folder.
    pub name: String,
    /// The Hub's commit.
    pub revision: Option<String>,
    /// A hash of the weights and config, for a model without a revision.
    pub fingerprint: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BatchFailure {
    /// Null where the backend could not start at all.
    pub batch: Option<usize>,
    #[serde(flatten)]
    pub failure: Failure,
}

impl Manifest {
    pub fn new(
        command: String,
        scenario: String,
        model: ModelId,
        precision: Recipe,
        rate: f64,
    ) -> Self {
        Self {
            schema: SCHEMA,
            logitdiff: env!("CARGO_PKG_VERSION").into(),
            started: format!("{:.0}", jiff::Timestamp::now()),
            command,
            scenario,
            model,
            precision,
            false_alarm_rate: rate,
            backend: Description::default(),
            cells: Vec::new(),
            skipped: Vec::new(),
            failures: Vec::new(),
            notes: Vec::new(),
            shard: None,
            missing_shards: Vec::new(),
        }
    }

    pub fn is_skipped(&self, cell: &CellId) -> bool {
        self.skipped.iter().any(|(skipped, _)| skipped == cell)
    }
}

impl ModelId {
    pub fn of(model: &Model) -> Result<Self> {
        let revision = model.revision.clone();
        if revision.is_some() {
            return Ok(Self { name: model.name.clone(), revision, fingerprint: None });
        }
        let folder = std::path::absolute(&model.dir).unwrap_or_else(|_| model.dir.clone());
        let name = folder.to_string_lossy().into_owned();
        Ok(Self { name, revision, fingerprint: Some(model.fingerprint()?) })
    }

    /// The recorded model, from `elsewhere` if it has moved.
    pub fn load(&self, elsewhere: Option<&str>, progress: &dyn Progress) -> Result<Model> {
        let source = elsewhere.unwrap_or(&self.name);
        let is_folder = Path::new(source).is_dir();
        if elsewhere.is_none() && self.fingerprint.is_some() && !is_folder {
            return Err(Error::input(
                format!("the run's model was in {source}, which is not a folder here"),
                "give --model the folder that holds it now",
            ));
        }
        let model = Model::load(source, self.revision.as_deref().filter(|_| !is_folder), progress)?;
        self.check(&model).map(|()| model)
    }

    /// Judging against other weights would blame the device for the difference.
    fn check(&self, model: &Model) -> Result<()> {
        let differs = match (&self.fingerprint, &self.revision, &model.revision) {
            (Some(fingerprint), ..) => *fingerprint != model.fingerprint()?,
            (None, Some(recorded), Some(loaded)) => recorded != loaded,
            _ => false,
        };
        if !differs {
            return Ok(());
        }
        Err(Error::input(
            format!(
                "{} does not hold the weights and config that the run was recorded with",
                model.name
            ),
            format!("give --model a copy of {} as it was then", self.name),
        ))
    }
}
