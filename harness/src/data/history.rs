//! What a run learns from the history that it is added to.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::Verdict;
use crate::support::{escape, words};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct History {
    /// The folders that lead from the run's to the history's.
    pub path: Vec<String>,
    /// Null where this run passed, or no earlier one did.
    pub last_pass: Option<LastPass>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LastPass {
    pub started: String,
    /// That run had findings, and passed only because all were known failures.
    #[serde(default)]
    pub known: bool,
    /// The start of the first run that failed after it. Null if that is this run, or none has.
    pub first_failure: Option<String>,
    /// From the last pass to the first failure, or else to this run.
    pub changes: Vec<Change>,
    /// The later runs, up to this one, whose verdict or set-up differed from the run before.
    pub since: Vec<LaterRun>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LaterRun {
    pub started: String,
    pub verdict: Verdict,
    pub summary: String,
    /// Since the run before.
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    pub kind: ChangeKind,
    pub name: String,
    /// Null where that run did not have it.
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Version,
    Setting,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let side = |value: &Option<String>| {
            let value = value.as_deref().map(escape::terminal_line);
            value.map_or_else(|| "(none)".into(), |value| words::beginning(&value, 200))
        };
        write!(f, "{}: {} -> {}", self.name, side(&self.old), side(&self.new))
    }
}
