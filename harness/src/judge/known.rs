//! Known failures: findings that are listed with a reason, and so do not fail the job.
//!
//! An entry covers that failure and nothing worse.

use std::collections::BTreeSet;
use std::path::Path;

use jiff::civil::Date;

use crate::data::{BatchSummary, Finding, FlaggedRow, Known, Manifest, NO_CAUSE, Symptom, Verdict};
use crate::support::words;

/// To list one of these is to say that there is NaN.
const NAN_CAUSES: [&str; 2] = ["masked-row-nan", "fp16-overflow"];
/// Other prompts and seeds move a fault's worst row by less than this factor.
const HEADROOM: f32 = 2.0;

impl Known {
    fn applies_to(&self, run: &Manifest) -> bool {
        let model = Path::new(&self.model);
        let is_folder = run.model.fingerprint.is_some();
        (self.model == run.model.name
            || is_folder
                && Path::new(&run.model.name).ends_with(model.strip_prefix(".").unwrap_or(model)))
            && self.scenario == run.scenario
            && self.dtype.is_none_or(|dtype| dtype == run.precision.dtype)
            && (self.label.is_none() || self.label == run.label)
    }

    fn has_cause_of(&self, finding: &Finding) -> bool {
        self.cause == finding.cause.as_deref().unwrap_or(NO_CAUSE)
    }

    fn is_about(&self, finding: &Finding, row: &FlaggedRow) -> bool {
        self.has_cause_of(finding)
            && self.batch.contains(&row.batch)
            && self.slots.as_ref().is_none_or(|slots| slots.contains(&row.slot))
    }

    /// Why the entry does not cover a row that it is about.
    fn objection(&self, row: &FlaggedRow, run: &Manifest) -> Option<String> {
        let day = run.started.get(..10).and_then(|day| day.parse::<Date>().ok());
        let allows_nan = self.nan || NAN_CAUSES.contains(&self.cause.as_str());
        if let Some(last) = self.expires.filter(|&last| day.is_none_or(|day| day > last)) {
            Some(format!("expired on {last}"))
        } else if row.symptom == Some(Symptom::NonFinite) && !allows_nan {
            Some("does not cover NaN without `nan = true`".into())
        } else if !row.has_wrong_logits() && self.max_level.is_some() && !self.tokens {
            Some("has a max_level, so it does not cover wrong tokens, which have no level, without `tokens = true`".into())
        } else {
            let bound = self.max_level.filter(|&bound| row.ratio > Some(bound))?;
            Some(format!("covers an error of at most {bound} times the rounding noise"))
        }
    }

    fn remark(&self, what: &str) -> String {
        format!("The known failure {} ({}) {what}", self.cause, self.reason)
    }
}

/// Marks the findings of which `list` covers every row, and gives remarks on its entries.
pub fn mark(findings: &mut [Finding], list: &[Known], run: &Manifest) -> Vec<String> {
    let list: Vec<&Known> = list.iter().filter(|entry| entry.applies_to(run)).collect();
    let mut remarks = BTreeSet::new();
    for finding in findings {
        let mut covering = Vec::new();
        for row in &finding.rows {
            let about = || list.iter().filter(|entry| entry.is_about(finding, row));
            let entry = about().find(|entry| entry.objection(row, run).is_none());
            let objections = about().filter_map(|it| Some(it.remark(&it.objection(row, run)?)));
            remarks.extend(objections.filter(|_| entry.is_none()));
            let unbounded = entry.filter(|it| it.max_level.is_none() && row.ratio.is_some());
            remarks.extend(unbounded.map(|entry| {
                let bound = bound(finding).unwrap_or_default();
                entry.remark(&format!("covers an error of any size: add `max_level = {bound}`"))
            }));
            covering.push(entry);
        }
        let covering: Option<Vec<_>> = covering.into_iter().collect();
        finding.known = covering.and_then(|entries| Some(entries.first()?.reason.clone()));
        finding.known_failure_entry = finding.known.is_none().then(|| entry_for(finding, run));
    }
    remarks.into_iter().collect()
}

fn bound(finding: &Finding) -> Option<f32> {
    finding.worst_ratio().map(|worst| (worst * HEADROOM).ceil())
}

fn entry_for(finding: &Finding, run: &Manifest) -> String {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let folder = Path::new(&run.model.name).file_name().filter(|_| run.model.fingerprint.is_some());
    let model = folder.and_then(|name| name.to_str()).unwrap_or(&run.model.name);
    let batches: BTreeSet<usize> = finding.rows.iter().map(|row| row.batch).collect();
    let lines = [
        Some("[[known]]".to_owned()),
        Some(format!("model = {}", quoted(model))),
        Some(format!("scenario = {}", quoted(&run.scenario))),
        Some(format!("dtype = \"{}\"", run.precision.dtype)),
        run.label.as_deref().map(|label| format!("label = {}", quoted(label))),
        Some(format!("batch = {:?}", Vec::from_iter(batches))),
        Some(format!("cause = {}", quoted(finding.cause.as_deref().unwrap_or(NO_CAUSE)))),
        bound(finding).map(|bound| format!("max_level = {bound}")),
        finding.has_nan().then(|| "nan = true".to_owned()),
        (bound(finding).is_some() && !finding.rows.iter().all(FlaggedRow::has_wrong_logits))
            .then(|| "tokens = true".to_owned()),
        Some("reason = \"Why this may pass, and where it is tracked\"".to_owned()),
        Some("# expires = YYYY-MM-DD".to_owned()),
    ];
    lines.into_iter().flatten().map(|line| line + "\n").collect()
}

/// A complaint for each entry that names a batch size which ran and did not show it.
pub fn now_passing(
    list: &[Known],
    run: &Manifest,
    findings: &[Finding],
    batches: &[BatchSummary],
) -> Vec<String> {
    let complaint = |entry: &Known| {
        let shows = |batch: usize| {
            let mut rows = findings.iter().filter(|f| entry.has_cause_of(f)).flat_map(|f| &f.rows);
            rows.any(|row| row.batch == batch)
        };
        let passed = batches.iter().filter(|batch| batch.verdict == Verdict::Pass);
        let fixed =
            passed.map(|batch| batch.batch).filter(|b| entry.batch.contains(b) && !shows(*b));
        let fixed = words::list(fixed);
        (!fixed.is_empty())
            .then(|| entry.remark(&format!("now passes at batch {fixed}: remove it from the list")))
    };
    list.iter().filter(|entry| entry.applies_to(run)).filter_map(complaint).collect()
}

/// A remark on each entry that applies to none of a whole job's `runs`.
pub fn unmatched(list: &[Known], runs: &[&Manifest]) -> Vec<String> {
    let is_whole = runs.iter().all(|run| run.shard.is_none_or(|shard| shard.count == 1));
    let unmatched = list.iter().filter(|it| is_whole && !runs.iter().any(|run| it.applies_to(run)));
    let remark = |entry: &Known| {
        let label = entry.label.as_ref().map(|label| format!(", label {label}"));
        let dtype = entry.dtype.map(|dtype| format!(", dtype {dtype}"));
        let narrowed = dtype.unwrap_or_default() + &label.unwrap_or_default();
        entry.remark(&format!(
            "matches no run here: none has model {}, scenario {}{narrowed}",
            entry.model, entry.scenario
        ))
    };
    unmatched.map(remark).collect()
}
