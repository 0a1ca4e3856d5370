//! Two saved runs, or two suites: what broke, was fixed, drifted and changed.

mod coverage;
mod outcome;
mod text;

use std::collections::BTreeMap;

use super::setup;
use crate::data::{BatchFailure, Excess, Finding, Report, Verdict};
use crate::support::words;
pub use coverage::Side;
pub use outcome::Diff;
use outcome::{Drift, RunDiff, Trouble};
pub use text::{as_markdown, render};

const SCHEMA: u32 = 1;
/// A batch size's typical error must move by this factor to count as more than chance.
const DRIFT_FACTOR: f32 = 1.2;
/// Errors this far below the noise are all equally good.
const NEGLIGIBLE_LEVEL: f32 = 0.1;

pub fn between_runs(old: &Side, new: &Side) -> Diff {
    let (verdicts, known) = ([old, new].map(|it| it.report.verdict), [old, new].map(is_known));
    Diff::new(verdicts, known, vec![compare(Some(old), Some(new))])
}

/// `members` has the old and the new run of each name.
pub fn between_suites(
    verdicts: [Verdict; 2],
    members: BTreeMap<String, [Option<Side>; 2]>,
) -> Diff {
    let of_member = |(name, [old, new]): (String, [Option<Side>; 2])| RunDiff {
        member: Some(name),
        ..compare(old.as_ref(), new.as_ref())
    };
    let known = [0, 1].map(|side| members.values().flat_map(|runs| &runs[side]).any(is_known));
    Diff::new(verdicts, known, members.into_iter().map(of_member).collect())
}

fn is_known(side: &Side) -> bool {
    side.report.passes_as_known()
}

impl Diff {
    fn new([old_verdict, new_verdict]: [Verdict; 2], known: [bool; 2], runs: Vec<RunDiff>) -> Self {
        let is_worse = |run: &RunDiff| {
            !run.lost_coverage.is_empty()
                || run.broke.iter().any(|new| new.known.is_none() || new.worsened)
        };
        Self {
            schema: SCHEMA,
            worse: runs.iter().any(is_worse),
            old_verdict,
            new_verdict,
            known,
            runs,
        }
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
            diff.bit_identical = is_bit_identical(&old.report, &new.report);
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
            let same = |earlier: &&Finding| earlier.is_same_fault(finding);
            let earlier: Vec<&Finding> = old.findings.iter().filter(same).collect();
            let mut trouble = Trouble::from(finding);
            if let Some(how) = worsening(&old.findings, finding) {
                trouble.summary += &format!(". It has worsened {how}");
                self.broke.push(Trouble { worsened: true, ..trouble });
            } else if earlier.is_empty() {
                self.broke.push(trouble);
            } else if !earlier.iter().any(|it| it.covers(finding)) {
                trouble.summary += &format!(". It has spread from: {}", earlier[0].summary);
                self.broke.push(trouble);
            } else {
                self.remaining.push(trouble);
            }
        }
        // A finding counts as fixed only if NEW ran its rows, and no worse finding hides it.
        let is_fixed = |earlier: &&Finding| {
            let follows = |finding: &Finding| {
                earlier.is_same_fault(finding)
                    || worsening(std::slice::from_ref(*earlier), finding).is_some()
            };
            !new.findings.iter().any(follows)
                && !earlier.is_hidden_by(&new.findings)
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

/// How `new` is worse than every finding of `old` in the same place, in words.
fn worsening(old: &[Finding], new: &Finding) -> Option<String> {
    let there = || old.iter().filter(|it| it.overlaps(new));
    match there().map(|it| it.excess(new)).min()?? {
        Excess::Nan => Some("to NaN".into()),
        Excess::Level => {
            let size = |it: &Finding| it.level.into_iter().chain(it.worst_ratio()).reduce(f32::max);
            let [from, to] =
                [there().filter_map(size).reduce(f32::max)?, size(new)?].map(words::times);
            Some(format!("from at most {from}x to {to}x the rounding noise"))
        }
        Excess::Place | Excess::Tokens => None,
    }
}

fn is_bit_identical(old: &Report, new: &Report) -> Option<bool> {
    let [old, new] = [old, new].map(|it| it.forced_digest.as_ref()?.split_once('-'));
    old.zip(new).filter(|(old, new)| old.0 == new.0).map(|(old, new)| old.1 == new.1)
}

/// Whether two typical errors differ by more than chance.
pub fn has_moved(a: f32, b: f32) -> bool {
    a.max(b) > DRIFT_FACTOR * a.min(b).max(NEGLIGIBLE_LEVEL)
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

#[cfg(test)]
mod tests;
