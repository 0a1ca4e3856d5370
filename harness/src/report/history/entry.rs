//! What the history keeps of one run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::data::{Finding, FlaggedRow, Recipe, Region, Report, Symptom, Verdict};
use crate::report::phrases;
use crate::report::setup::{self, Setup};
use crate::support::median;

pub const SCHEMA: u32 = 1;
const ROWS_KEPT: usize = 8;

/// Runs are compared only within a series.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Series {
    pub model: String,
    pub dtype: String,
    pub scenario: String,
    pub backend: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

/// One run. Fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub schema: u32,
    pub series: Series,
    pub started: String,
    /// Orders runs that started within one second.
    pub added: String,
    pub verdict: Verdict,
    pub summary: String,
    /// By batch size: the typical error, as a multiple of what rounding alone costs.
    pub levels: BTreeMap<usize, f32>,
    /// By batch size: the same, over the wrong rows alone.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub wrong_levels: BTreeMap<usize, f32>,
    /// The batch sizes that gave NaN or infinite logits.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub nan: BTreeSet<usize>,
    pub findings: Vec<Found>,
    pub setup: Setup,
    /// The path from the history's folder to the run's.
    pub run: Vec<String>,
    /// The name of the suite's folder, for a member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suite: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub summary: String,
    pub cause: Option<String>,
    pub known: Option<String>,
    #[serde(default)]
    pub size: Option<String>,
    /// Enough of the finding to tell it from another.
    #[serde(default)]
    region: Region,
    #[serde(default)]
    level: Option<f32>,
    #[serde(default)]
    some_rows: Vec<FlaggedRow>,
}

impl Found {
    pub fn outline(&self) -> Finding {
        let Self { cause, region, level, some_rows: rows, .. } = self.clone();
        Finding { cause, region, level, rows, ..Finding::default() }
    }
}

impl Entry {
    pub fn has_result(&self) -> bool {
        matches!(self.verdict, Verdict::Pass | Verdict::Fail)
    }

    pub fn passes_as_known(&self) -> bool {
        self.verdict == Verdict::Pass && !self.findings.is_empty()
    }

    /// The verdict as a page names it.
    pub fn outcome(&self) -> String {
        phrases::outcome(self.verdict, self.passes_as_known()).to_lowercase()
    }

    /// The error to show for each batch size, which is infinite for NaN. A few wrong rows would not
    /// move the median of all rows, so their own level takes its place.
    pub fn worst_levels(&self) -> BTreeMap<usize, f32> {
        let mut levels = self.levels.clone();
        levels.extend(&self.wrong_levels);
        levels.extend(self.nan.iter().map(|&batch| (batch, f32::INFINITY)));
        levels
    }

    /// "monday (2026-03-02 02:00 UTC)".
    pub fn title(&self) -> String {
        let started = phrases::moment(&self.started);
        match self.suite.as_ref().or(self.run.last()).filter(|name| *name != "..") {
            Some(name) => format!("{name} ({started})"),
            None => started,
        }
    }

    /// Whether `earlier` is of the same series, but for the folder that held the model.
    pub fn has_moved_from(&self, earlier: &Self) -> bool {
        let [own, theirs] = [self, earlier].map(|it| it.setup.versions.get(setup::FINGERPRINT));
        let moved = Series { model: earlier.series.model.clone(), ..self.series.clone() };
        own.is_some() && own == theirs && moved == earlier.series
    }

    pub fn new(report: &Report, setup: Setup, run: Vec<String>) -> Self {
        let found = report.findings.iter().map(|finding| Found {
            summary: finding.summary.clone(),
            cause: finding.cause.clone(),
            known: finding.known.clone(),
            size: phrases::multiple(finding),
            region: finding.region.clone(),
            level: finding.level,
            some_rows: finding
                .rows
                .iter()
                .step_by(finding.rows.len() / ROWS_KEPT + 1)
                .cloned()
                .collect(),
        });
        let levels = report.batches.iter().filter_map(|batch| Some((batch.batch, batch.level?)));
        let wrong = || report.findings.iter().flat_map(|finding| &finding.rows);
        let wrong_levels = report.batches.iter().filter_map(|it| {
            let ratios = wrong().filter(|row| row.batch == it.batch).filter_map(|row| row.ratio);
            Some((it.batch, median(ratios)?))
        });
        let nan = wrong().filter(|row| row.symptom == Some(Symptom::NonFinite));
        Self {
            schema: SCHEMA,
            series: Series {
                model: report.model.name.clone(),
                dtype: Recipe { tp: None, ..report.precision }.to_string(),
                scenario: report.scenario.clone(),
                backend: report.backend.name.clone(),
                label: report.label.clone(),
            },
            started: report.started.clone(),
            added: format!("{:.6}", jiff::Timestamp::now()),
            verdict: report.verdict,
            summary: report.summary.clone(),
            levels: levels.filter(|(_, level)| level.is_finite()).collect(),
            wrong_levels: wrong_levels.filter(|(_, level)| level.is_finite()).collect(),
            nan: nan.map(|row| row.batch).collect(),
            findings: found.collect(),
            setup,
            run,
            suite: None,
        }
    }
}
