//! `run.json`: what was asked, of what, and which parts could not run.

use std::hash::BuildHasher;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{
    CellId, Declared, Description, Failure, Origin, PlannedCell, REFERENCE_VERSION, Recipe, Row,
    Scenario, Shard, plan, upgrade,
};
use crate::support::{Error, Result, files};

/// An upper bound that no valid scenario or capture reaches.
const MOST_ROWS: usize = 1 << 27;
const LARGEST_BATCH: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub schema: u32,
    pub logitdiff: String,
    /// Ties traces and statistics to this run.
    pub id: String,
    /// In a merged run: the ids of its shards.
    pub merged_from: Vec<String>,
    /// Tells this set-up from others with the same model, scenario and backend.
    #[serde(default)]
    pub label: Option<String>,
    /// The URL or the command that reached the device.
    pub address: Option<String>,
    /// RFC 3339, in UTC.
    pub started: String,
    /// Repeats the run.
    pub command: String,
    pub scenario: String,
    pub model: ModelId,
    pub precision: Recipe,
    /// What a quantised checkpoint adds to `precision`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint_numerics: Option<Declared>,
    pub false_alarm_rate: f64,
    pub backend: Description,
    /// Every cell that this job was to run.
    pub cells: Vec<CellId>,
    /// The size of every cell of the scenario, whichever shard runs it.
    pub plan: Vec<PlannedCell>,
    /// Cells that the backend cannot run, and why.
    pub skipped: Vec<(CellId, String)>,
    pub failures: Vec<BatchFailure>,
    /// What was assumed, such as in reading a capture.
    #[serde(default)]
    pub notes: Vec<String>,
    /// What is missing from a capture. Each keeps the run from being a pass.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub doubts: Vec<String>,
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
    pub const SCHEMA: u32 = 2;
    pub const FILE: &str = "run.json";

    pub fn new(
        command: String,
        scenario: String,
        model: ModelId,
        precision: Recipe,
        rate: f64,
    ) -> Self {
        Self {
            schema: Self::SCHEMA,
            logitdiff: env!("CARGO_PKG_VERSION").into(),
            id: new_id(),
            merged_from: Vec::new(),
            label: None,
            address: None,
            started: format!("{:.0}", jiff::Timestamp::now()),
            command,
            scenario,
            model,
            precision,
            checkpoint_numerics: None,
            false_alarm_rate: rate,
            backend: Description::default(),
            cells: Vec::new(),
            plan: Vec::new(),
            skipped: Vec::new(),
            failures: Vec::new(),
            notes: Vec::new(),
            doubts: Vec::new(),
            shard: None,
            missing_shards: Vec::new(),
        }
    }

    /// For a run of `scenario` in which nothing has happened yet.
    pub fn of(scenario: &Scenario, backend: &str, command: String) -> Self {
        let (name, revision) = (scenario.model.clone(), scenario.revision.clone());
        let (model, rate) =
            (ModelId { name, revision, fingerprint: None }, scenario.false_alarm_rate);
        let mut manifest =
            Self::new(command, scenario.name.clone(), model, scenario.recipe(), rate);
        (manifest.backend.name, manifest.label) = (backend.to_owned(), scenario.label.clone());
        manifest.address = scenario.backend.address();
        manifest.set_plan(plan::outline(scenario));
        manifest
    }

    /// `dir` is the run's folder.
    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(Self::FILE);
        let manifest: Self =
            files::read_upgraded(&path, Self::SCHEMA, |json| upgrade::manifest(json, dir))?;
        match manifest.flaw() {
            None => Ok(manifest),
            Some(flaw) => Err(Error::input(
                format!("{} is damaged: it names {flaw}", path.display()),
                "copy the run's folder again, or repeat the run",
            )),
        }
    }

    /// What the twin follows: what was declared, over what the backend states, over the checkpoint's.
    pub fn numerics(&self) -> Recipe {
        let stated = self.backend.numerics.unwrap_or_default();
        let stated = stated.or(self.checkpoint_numerics.unwrap_or_default());
        Declared::from(self.precision).over(stated.over(Recipe::EXACT))
    }

    pub fn set_plan(&mut self, plan: Vec<PlannedCell>) {
        self.cells = plan.iter().map(|cell| cell.id.clone()).collect();
        self.plan = plan;
    }

    pub fn planned(&self, cell: &CellId) -> Option<&PlannedCell> {
        self.plan.iter().find(|planned| planned.id == *cell)
    }

    /// The origin to record in this run's new traces and statistics.
    pub fn origin(&self) -> Origin {
        Origin { run: self.id.clone(), reference: REFERENCE_VERSION }
    }

    /// Whether a file with these rows is this run's own file of `cell`.
    pub fn owns<'r>(
        &self,
        cell: &CellId,
        origin: &Origin,
        mut rows: impl ExactSizeIterator<Item = &'r Row>,
    ) -> bool {
        (origin.run == self.id || self.merged_from.contains(&origin.run))
            && self.planned(cell).is_some_and(|planned| planned.rows == rows.len())
            && rows.all(|row| CellId::of(row) == *cell)
    }

    /// Describes a value that no run could have written, if the manifest has one.
    fn flaw(&self) -> Option<String> {
        let mut cells = self.cells.iter().chain(self.plan.iter().map(|planned| &planned.id));
        let of_cell = |cell: &CellId| match cell.batch {
            _ if cell.workload.contains(['/', '\\']) => {
                Some(format!("the workload {:?}, which is a path", cell.workload))
            }
            1..=LARGEST_BATCH => None,
            batch => Some(format!("a batch size of {batch}")),
        };
        let rows = self.plan.iter().map(|planned| planned.rows).find(|&rows| rows > MOST_ROWS);
        let unplanned = self.cells.iter().find(|cell| self.planned(cell).is_none());
        let unplanned =
            unplanned.map(|cell| format!("{}, which is not in its plan", cell.file_stem()));
        cells.find_map(of_cell).or(unplanned).or(rows.map(|rows| format!("a cell of {rows} rows")))
    }

    pub fn is_skipped(&self, cell: &CellId) -> bool {
        self.skipped.iter().any(|(skipped, _)| skipped == cell)
    }
}

pub fn new_id() -> String {
    let key = (std::hash::RandomState::new().hash_one(0), jiff::Timestamp::now());
    blake3::hash(format!("{key:?}").as_bytes()).to_hex()[..16].to_owned()
}

impl ModelId {
    /// Whether the two have the same weights, wherever each is stored.
    pub fn has_weights_of(&self, other: &Self) -> bool {
        (&self.fingerprint, &self.revision) == (&other.fingerprint, &other.revision)
    }
}
