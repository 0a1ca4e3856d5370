//! Known failures: findings that are listed with a reason, and so do not fail the job.
//!
//! An entry covers that failure and nothing worse.

use std::collections::BTreeSet;
use std::path::Path;

use jiff::civil::Date;
use serde_json::json;

use crate::data::{
    BatchSummary, Excess, Feature, Finding, FlaggedRow, Known, Manifest, NO_CAUSE, Reach, Region,
    Verdict,
};
use crate::support::words;

/// An entry with one of these causes covers NaN without saying so.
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

    fn reach(&self) -> Reach {
        Reach {
            region: self.region.clone(),
            max_level: self.max_level,
            nan: self.nan || NAN_CAUSES.contains(&self.cause.as_str()),
            tokens: self.tokens || self.max_level.is_none(),
        }
    }

    fn is_about(&self, finding: &Finding, row: &FlaggedRow) -> bool {
        self.has_cause_of(finding)
            && self.batch.contains(&row.batch)
            && self.slots.as_ref().is_none_or(|slots| slots.contains(&row.slot))
    }

    /// Why the entry does not cover a row that it is about.
    fn objection(&self, row: &FlaggedRow, run: &Manifest) -> Option<String> {
        let day = run.started.get(..10).and_then(|day| day.parse::<Date>().ok());
        if let Some(last) = self.expires.filter(|&last| day.is_none_or(|day| day > last)) {
            return Some(format!("expired on {last}"));
        }
        Some(match self.reach().excess(row)? {
            Excess::Place => "has a region that some wrong rows lie outside".into(),
            Excess::Nan => "does not cover NaN without `nan = true`".into(),
            Excess::Tokens => "has a max_level, so it does not cover wrong tokens, which have no level, without `tokens = true`".into(),
            Excess::Level => format!("covers an error of at most {} times the rounding noise", self.max_level?),
        })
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
    let folder = Path::new(&run.model.name).file_name().filter(|_| run.model.fingerprint.is_some());
    let model = folder.and_then(|name| name.to_str()).unwrap_or(&run.model.name);
    let batches: BTreeSet<usize> = finding.rows.iter().map(|row| row.batch).collect();
    let mut region = finding.region.clone();
    region.retain(|&feature, term| {
        let alone = Region::from([(feature, term.clone())]);
        feature != Feature::Batch && finding.rows.iter().all(|row| row.is_in(&alone))
    });
    let has_tokens =
        bound(finding).is_some() && !finding.rows.iter().all(FlaggedRow::has_wrong_logits);
    let keys = json!({
        "model": model,
        "scenario": run.scenario,
        "dtype": run.precision.dtype,
        "label": run.label,
        "batch": batches,
        "region": region,
        "cause": finding.cause.as_deref().unwrap_or(NO_CAUSE),
        "max_level": bound(finding).map(|bound| bound as u64),
        "nan": finding.has_nan().then_some(true),
        "tokens": has_tokens.then_some(true),
        "reason": "Why this may pass, and where it is tracked",
    });
    // TOML has no null, so those keys are left out.
    let line = |(key, value)| Some(format!("{key} = {}\n", toml::Value::try_from(value).ok()?));
    let lines: String = keys.as_object().into_iter().flatten().filter_map(line).collect();
    format!("[[known]]\n{lines}# expires = YYYY-MM-DD\n")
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
