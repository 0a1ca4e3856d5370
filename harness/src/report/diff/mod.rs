//! Two saved runs, or two suites: what broke, was fixed, drifted and changed.

mod coverage;
mod matching;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use schemars::JsonSchema;
use serde::Serialize;

use super::setup::{self, Change, Setup};
use super::{Report, phrases, suite};
use crate::error::{Error, Result};
use crate::files;
use crate::run::{BatchFailure, Folder};
use crate::verdict::{Finding, Verdict};

use coverage::Coverage;
pub use text::render;

const SCHEMA: u32 = 1;
/// A batch size's typical error must move by this factor to count as more than chance.
const DRIFT: f32 = 1.2;
/// Errors this far below the noise are all equally good.
const NEGLIGIBLE: f32 = 0.1;

/// What `diff --json` prints. Fields are only ever added.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Diff {
    pub schema: u32,
    /// NEW has a new finding that is not a known failure, one that has worsened, a new error, or less coverage.
    pub worse: bool,
    pub old_verdict: Verdict,
    pub new_verdict: Verdict,
    /// One for two runs; for two suites, one for each member of either.
    pub runs: Vec<RunDiff>,
}

#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct RunDiff {
    /// The member's name in its suite.
    pub member: Option<String>,
    /// Findings and errors that OLD did not have, or that have spread.
    pub broke: Vec<Trouble>,
    /// What OLD checked and NEW did not.
    pub lost_coverage: Vec<String>,
    /// OLD's findings and errors that NEW checked for and did not have.
    pub fixed: Vec<Trouble>,
    /// Findings and errors that both have.
    pub remaining: Vec<Trouble>,
    /// Batch sizes that pass in both, but whose error moved.
    pub drifted: Vec<Drift>,
    pub changed: Vec<Change>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Trouble {
    pub kind: TroubleKind,
    pub summary: String,
    pub cause: Option<String>,
    /// Empty where the backend could not start at all.
    pub batches: BTreeSet<usize>,
    /// The reason, where this is a listed known failure.
    pub known: Option<String>,
    /// OLD was wrong there too, but far less, or without NaN. A known failure does not excuse that.
    pub worsened: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TroubleKind {
    Finding,
    Error,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Drift {
    pub batch: usize,
    /// The typical error, as a multiple of what rounding alone costs.
    pub old: f32,
    pub new: f32,
}

/// One run, as far as a comparison needs it.
struct Side {
    report: Report,
    setup: Setup,
    /// None for a report without its run's statistics.
    coverage: Option<Coverage>,
}

impl Side {
    fn new(report: Report, folder: Option<&Folder>) -> Result<Self> {
        let measured = folder.map(|folder| super::measured(&report, folder)).transpose()?;
        let coverage = measured.flatten().map(|(rows, _)| Coverage::of(&rows));
        Ok(Self { setup: setup::read(&report, folder), coverage, report })
    }

    /// Takes a run's folder, or a `report.json` that was kept by itself under any name.
    fn open(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { path.join("report.json") } else { path.to_owned() };
        let folder = Folder::open(path);
        let is_report = file.is_file() && (folder.is_err() || is_stray_json(&file));
        if is_report {
            return Self::new(files::read_versioned(&file, super::SCHEMA)?, None);
        }
        let folder = folder?;
        Self::new(super::load(&folder)?, Some(&folder))
    }
}

/// A copy that only happens to lie in some run's folder.
fn is_stray_json(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "json")
        && !file.ends_with("report.json")
        && !file.ends_with("run.json")
}

pub fn between(old: &Path, new: &Path) -> Result<Diff> {
    match (suite::folder(old), suite::folder(new)) {
        (Some(old), Some(new)) => between_suites(old, new),
        (None, None) => Ok(between_runs(&Side::open(old)?, &Side::open(new)?)),
        (suite, _) => {
            let (suite, other) = if suite.is_some() { (old, new) } else { (new, old) };
            Side::open(other)?;
            Err(Error::input(
                format!("{} is a suite, but {} is one run", suite.display(), other.display()),
                "give two suites, or one of the folders under the suite's runs/",
            ))
        }
    }
}

fn between_runs(old: &Side, new: &Side) -> Diff {
    Diff::new(old.report.verdict, new.report.verdict, vec![compare(Some(old), Some(new))])
}

fn between_suites(old: &Path, new: &Path) -> Result<Diff> {
    let (old, new) = (suite::load(old)?, suite::load(new)?);
    let (old_verdict, new_verdict) = (old.verdict(), new.verdict());
    let mut pairs: BTreeMap<String, [Option<(Folder, Report)>; 2]> = BTreeMap::new();
    for (side, members) in [old.members, new.members].into_iter().enumerate() {
        members.into_iter().for_each(|m| pairs.entry(m.name).or_default()[side] = m.judged);
    }
    let mut runs = Vec::new();
    for (name, pair) in pairs {
        let [old, new] = pair
            .map(|judged| judged.map(|(run, report)| Side::new(report, Some(&run))).transpose());
        runs.push(RunDiff { member: Some(name), ..compare(old?.as_ref(), new?.as_ref()) });
    }
    Ok(Diff::new(old_verdict, new_verdict, runs))
}

impl Diff {
    fn new(old_verdict: Verdict, new_verdict: Verdict, runs: Vec<RunDiff>) -> Self {
        let is_worse = |run: &RunDiff| {
            !run.lost_coverage.is_empty()
                || run.broke.iter().any(|new| new.known.is_none() || new.worsened)
        };
        Self { schema: SCHEMA, worse: runs.iter().any(is_worse), old_verdict, new_verdict, runs }
    }
}

fn compare(old: Option<&Side>, new: Option<&Side>) -> RunDiff {
    let mut diff = RunDiff::default();
    match (old, new) {
        (Some(old), Some(new)) => {
            let lost = coverage::lost(old, new);
            diff.compare_findings(&old.report, &new.report, &lost);
            diff.compare_errors(&old.report, &new.report);
            diff.lost_coverage = lost.sentences();
            diff.drifted = drift(&old.report, &new.report);
            diff.changed = setup::changes(&old.setup, &new.setup);
        }
        (Some(_), None) => diff.lost_coverage.push("The whole run is missing or not judged".into()),
        (None, Some(Side { report, .. })) => {
            diff.broke.extend(report.findings.iter().map(Trouble::from));
            diff.broke.extend(report.errors.iter().map(Trouble::from));
        }
        (None, None) => {}
    }
    diff
}

impl RunDiff {
    fn compare_findings(&mut self, old: &Report, new: &Report, lost: &coverage::Lost) {
        for finding in &new.findings {
            let same = |earlier: &&Finding| matching::is_same(earlier, finding);
            let earlier: Vec<&Finding> = old.findings.iter().filter(same).collect();
            let mut trouble = Trouble::from(finding);
            if let Some(how) = matching::worsening(&old.findings, finding) {
                trouble.summary += &format!(". It has worsened {how}");
                self.broke.push(Trouble { worsened: true, ..trouble });
            } else if earlier.is_empty() {
                self.broke.push(trouble);
            } else if let Some(spread) = matching::spread(&earlier, finding) {
                trouble.summary += &format!(". It has spread {spread}");
                self.broke.push(trouble);
            } else {
                self.remaining.push(trouble);
            }
        }
        // A finding that NEW could not have seen, or that a worse one hides, is not known to be gone.
        let is_fixed = |earlier: &&Finding| {
            let follows = |finding: &Finding| {
                matching::is_same(earlier, finding)
                    || matching::worsening(std::slice::from_ref(*earlier), finding).is_some()
            };
            !new.findings.iter().any(follows)
                && !matching::is_hidden(earlier, &new.findings)
                && !earlier.rows.iter().all(|row| lost.touches(row.batch))
        };
        self.fixed.extend(old.findings.iter().filter(is_fixed).map(Trouble::from));
    }

    fn compare_errors(&mut self, old: &Report, new: &Report) {
        for error in &new.errors {
            // After a backend that never started, a failure at one batch size is progress.
            let is_same = |earlier: &BatchFailure| match (earlier.batch, error.batch) {
                (None, Some(_)) => true,
                (a, b) => a == b && earlier.failure.kind == error.failure.kind,
            };
            match old.errors.iter().any(is_same) {
                true => self.remaining.push(error.into()),
                false => self.broke.push(error.into()),
            }
        }
        let is_fixed = |earlier: &&BatchFailure| {
            let finished = [Verdict::Pass, Verdict::Fail];
            let there = |size: usize| earlier.batch.is_none_or(|own| own == size);
            new.batches.iter().any(|batch| there(batch.batch) && finished.contains(&batch.verdict))
                && !new.errors.iter().any(|error| error.batch == earlier.batch)
        };
        self.fixed.extend(old.errors.iter().filter(is_fixed).map(Trouble::from));
    }
}

/// Whether two typical errors differ by more than chance.
pub fn has_moved(a: f32, b: f32) -> bool {
    a.max(b) > DRIFT * a.min(b).max(NEGLIGIBLE)
}

fn drift(old: &Report, new: &Report) -> Vec<Drift> {
    let passing = |report: &Report| -> BTreeMap<usize, f32> {
        let passed = report.batches.iter().filter(|batch| batch.verdict == Verdict::Pass);
        passed.filter_map(|batch| Some((batch.batch, batch.level?))).collect()
    };
    let before = passing(old);
    let pair = |(batch, new)| Some(Drift { batch, old: *before.get(&batch)?, new });
    let moved = |drift: &Drift| has_moved(drift.old, drift.new);
    passing(new).into_iter().filter_map(pair).filter(moved).collect()
}

impl From<&Finding> for Trouble {
    fn from(finding: &Finding) -> Self {
        Self {
            kind: TroubleKind::Finding,
            summary: finding.summary.clone(),
            cause: finding.cause.clone(),
            batches: finding.rows.iter().map(|row| row.batch).collect(),
            known: finding.known.clone(),
            worsened: false,
        }
    }
}

impl From<&BatchFailure> for Trouble {
    fn from(error: &BatchFailure) -> Self {
        let batches: BTreeSet<usize> = error.batch.into_iter().collect();
        let place = match error.batch {
            Some(_) => format!("The backend broke at {}", phrases::batches(&batches)),
            None => "The backend could not start".into(),
        };
        let summary = format!("{place}: {}", error.failure.message.lines().next().unwrap_or(""));
        Self {
            kind: TroubleKind::Error,
            summary,
            cause: None,
            batches,
            known: None,
            worsened: false,
        }
    }
}

#[cfg(test)]
mod tests;
