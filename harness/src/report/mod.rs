//! `report.json` and its renderings. All of them come from a saved run alone.

pub mod diff;
pub mod history;
mod html;
mod junit;
pub mod markdown;
mod packing;
mod page;
pub mod phrases;
mod setup;
pub mod suite;
pub mod terminal;
pub mod words;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::Description;
use crate::error::Result;
use crate::files;
use crate::judge::Sensitivity;
use crate::layers::Layers;
use crate::measure::store::Pieces;
use crate::precision::Recipe;
use crate::run::{BatchFailure, Folder, ModelId};
use crate::stats::Measured;
use crate::verdict::{Finding, Verdict};

pub const SCHEMA: u32 = 1;
pub const HTML: &str = "report.html";
const MARKDOWN: &str = "report.md";
const JUNIT: &str = "junit.xml";

/// Fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    pub verdict: Verdict,
    pub summary: String,
    pub findings: Vec<Finding>,
    /// Where the backend was missing, failed to compile, crashed or hung.
    pub errors: Vec<BatchFailure>,
    pub not_checked: Vec<String>,
    /// What was assumed, and what deserves attention without changing the verdict.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Given with a pass that compared logits.
    pub sensitivity: Option<Sensitivity>,
    /// The accepted run's `level`, where the run was held to one.
    #[serde(default)]
    pub baseline: Option<f32>,
    pub false_alarm_rate: f64,
    pub batches: Vec<BatchSummary>,
    pub examples: Vec<Example>,
    /// For each finding that `logitdiff layers` has looked into.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<Layers>,
    pub scenario: String,
    /// As given to `--label`.
    #[serde(default)]
    pub label: Option<String>,
    pub model: ModelId,
    /// What the device claims.
    pub precision: Recipe,
    pub backend: Description,
    /// Repeats the run.
    pub command: String,
    /// The version that recorded the run.
    pub logitdiff: String,
    pub started: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BatchSummary {
    pub batch: usize,
    pub verdict: Verdict,
    pub rows: usize,
    pub steps: usize,
    /// The typical error, as a multiple of what rounding alone costs. Null without logits.
    pub level: Option<f32>,
    /// Greedy tokens that differ from the reference's by a near-tie.
    pub harmless_flips: usize,
    pub slots: Vec<SlotSummary>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SlotSummary {
    pub rows: usize,
    pub flagged: usize,
    /// The earliest among the flagged rows.
    pub onset: Option<usize>,
}

/// A flagged row's text, split at its onset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Example {
    /// An index into `findings`.
    pub finding: usize,
    /// Matches `row` in one of that finding's rows.
    pub row: usize,
    /// The prompt and what followed it, up to the onset.
    pub before: String,
    /// From the onset on. In a forced row these are each side's picks on the forced text.
    pub device: String,
    pub reference: String,
}

impl Report {
    /// The run passes only because its findings are listed.
    pub fn passes_as_known(&self) -> bool {
        self.verdict == Verdict::Pass && !self.findings.is_empty()
    }

    pub fn layers_of(&self, finding: usize) -> Option<&Layers> {
        self.layers.iter().find(|layers| layers.finding == finding)
    }
}

/// Writes `report.json` and every rendering of it.
pub fn save(report: &Report, folder: &Folder) -> Result<()> {
    files::write_json(&folder.report(), report)?;
    write_renderings(report, folder, measured(report, folder)?)
}

/// Writes the renderings of a saved report, and leaves `report.json` as it is.
pub fn render_again(report: &Report, folder: &Folder) -> Result<()> {
    let Some(measured) = measured(report, folder)? else {
        return Err(crate::error::Error::input(
            format!("the statistics in {} are not those of its report", folder.path().display()),
            "copy the whole folder again, or run `logitdiff judge` on it",
        ));
    };
    write_renderings(report, folder, Some(measured))
}

fn write_renderings(
    report: &Report,
    folder: &Folder,
    measured: Option<(Vec<Measured>, Pieces)>,
) -> Result<()> {
    let setup = setup::read(report, Some(folder));
    let (rows, pieces) = measured.unwrap_or_default();
    let write = |name: &str, text: String| files::write(&folder.path().join(name), text.as_bytes());
    write(MARKDOWN, markdown::render(report))?;
    write(JUNIT, junit::render(&[(&phrases::subject(report), Some(report))]))?;
    write(HTML, html::render(report, &setup, &rows, &pieces))
}

/// None where the folder's rows are not the ones that the report counts and points to.
fn measured(report: &Report, folder: &Folder) -> Result<Option<(Vec<Measured>, Pieces)>> {
    let (rows, pieces) = folder.rows(&folder.manifest()?)?;
    let counted: usize = report.batches.iter().map(|batch| batch.rows).sum();
    let is_there = |flagged: &crate::verdict::FlaggedRow| {
        let row = flagged.row.and_then(|index| rows.get(index));
        row.is_some_and(|own| (own.row.batch, own.row.slot) == (flagged.batch, flagged.slot))
    };
    let mut flagged = report.findings.iter().flat_map(|f| &f.rows).filter(|row| row.row.is_some());
    Ok((rows.len() == counted && flagged.all(is_there)).then_some((rows, pieces)))
}

pub fn load(folder: &Folder) -> Result<Report> {
    if !folder.report().exists() {
        return Err(crate::error::Error::input(
            format!("{} has not been judged", folder.path().display()),
            "run `logitdiff judge` on it first",
        ));
    }
    files::read_versioned(&folder.report(), SCHEMA)
}

#[cfg(test)]
mod samples;
#[cfg(test)]
mod tests;
