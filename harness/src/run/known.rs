//! Known failures: findings that are listed with a reason, and so do not fail the job.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Manifest;
use crate::error::{Error, Result};
use crate::fault::KINDS;
use crate::precision::Dtype;
use crate::report::{BatchSummary, words};
use crate::verdict::{Finding, Verdict};

const SCHEMA: u32 = 1;
const LARGEST_FILE: u64 = 16 << 20;
/// Stands for a finding whose `cause` is null.
const NO_CAUSE: &str = "unconfirmed";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default, rename = "schema")]
    _schema: u32,
    #[serde(default)]
    known: Vec<Known>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Known {
    /// A Hub id, or the end of a folder's path.
    model: String,
    scenario: String,
    dtype: Option<Dtype>,
    batch: Vec<usize>,
    /// With none, any slot.
    slots: Option<Vec<usize>>,
    cause: String,
    reason: String,
}

pub fn read(path: &Path) -> Result<Vec<Known>> {
    let (text, name) = (crate::input::read_text(path, LARGEST_FILE)?, path.to_string_lossy());
    let remedy = "give each [[known]] table a model, scenario, batch list, cause and reason";
    let File { known, .. } = crate::files::parse_toml(&text, SCHEMA, &name, remedy)?;
    for entry in &known {
        if entry.cause != NO_CAUSE && !KINDS.iter().any(|k| k.name.to_string() == entry.cause) {
            return Err(Error::input(
                format!("{name} lists the cause {:?}, which is no kind of fault", entry.cause),
                format!("use a name from `logitdiff faults`, or {NO_CAUSE:?}"),
            ));
        }
        if entry.reason.trim().is_empty() || entry.batch.is_empty() {
            return Err(Error::input(format!("{name} has an empty reason or batch list"), remedy));
        }
    }
    Ok(known)
}

impl Known {
    pub fn applies_to(&self, run: &Manifest) -> bool {
        let model = Path::new(&self.model);
        let is_folder = run.model.fingerprint.is_some();
        (self.model == run.model.name
            || is_folder
                && Path::new(&run.model.name).ends_with(model.strip_prefix(".").unwrap_or(model)))
            && self.scenario == run.scenario
            && self.dtype.is_none_or(|dtype| dtype == run.precision.dtype)
    }

    fn has_cause_of(&self, finding: &Finding) -> bool {
        finding.cause.as_deref().unwrap_or(NO_CAUSE) == self.cause
    }

    fn covers(&self, batch: usize, slot: usize) -> bool {
        self.batch.contains(&batch) && self.slots.as_ref().is_none_or(|s| s.contains(&slot))
    }
}

/// A finding that has spread to any row outside the list is news again.
pub fn mark(findings: &mut [Finding], list: &[Known]) {
    for finding in findings {
        let entry_for = |batch, slot| {
            list.iter().find(|entry| entry.has_cause_of(finding) && entry.covers(batch, slot))
        };
        let entries: Option<Vec<&Known>> =
            finding.rows.iter().map(|row| entry_for(row.batch, row.slot)).collect();
        finding.known = entries.and_then(|entries| Some(entries.first()?.reason.clone()));
    }
}

/// Shows why no entry matched, by giving one that would.
pub fn entry_needed(finding: &Finding, run: &Manifest) -> String {
    let batches: BTreeSet<usize> = finding.rows.iter().map(|row| row.batch).collect();
    format!(
        "No known failure covers all of a finding with model = {:?}, scenario = {:?}, batch = {:?} and cause = {:?}",
        run.model.name,
        run.scenario,
        Vec::from_iter(batches),
        finding.cause.as_deref().unwrap_or(NO_CAUSE)
    )
}

/// A complaint for each entry that names a batch size which ran and did not show it.
pub fn now_passing(list: &[Known], findings: &[Finding], batches: &[BatchSummary]) -> Vec<String> {
    let complaint = |entry: &Known| {
        let shows = |batch: usize| {
            let mut rows = findings.iter().filter(|f| entry.has_cause_of(f)).flat_map(|f| &f.rows);
            rows.any(|row| row.batch == batch)
        };
        let passed = batches.iter().filter(|batch| batch.verdict == Verdict::Pass);
        let fixed =
            passed.map(|batch| batch.batch).filter(|b| entry.batch.contains(b) && !shows(*b));
        let fixed = words::list(fixed);
        (!fixed.is_empty()).then(|| {
            format!(
                "The known failure {} ({}) now passes at batch {fixed}: remove it from the list",
                entry.cause, entry.reason
            )
        })
    };
    list.iter().filter_map(complaint).collect()
}
