//! Tells a fault of our own adapter from one of the device, by rows that ran both ways.

use std::collections::BTreeSet;

use crate::data::{BatchFailure, Failure, FailureKind, Measured, Report, Verdict, Workload};
use crate::support::words;

/// Turns the verdict into an error if rows are wrong only where the adapter stepped them.
pub fn take_blame(report: &mut Report, rows: &[Measured]) -> bool {
    let is_library = |it: &&Measured| it.row.workload.starts_with(Workload::LIBRARY_PREFIX);
    let flagged = report.findings.iter().flat_map(|finding| &finding.rows);
    let flagged: Vec<&Measured> = flagged.filter_map(|it| rows.get(it.row?)).collect();
    let by_library: Vec<&Measured> = rows.iter().filter(is_library).collect();
    // Equal outputs are the device's, however the judge has marked the two.
    let is_cleared = |ours: &&&Measured| {
        by_library.iter().any(|it| has_inputs_of(ours, it) && !has_outputs_of(ours, it))
    };
    let batches: BTreeSet<usize> =
        flagged.iter().filter(is_cleared).map(|it| it.row.batch).collect();
    if batches.is_empty() || flagged.iter().any(is_library) {
        return false;
    }
    let failure = Failure::with_remedy(
        FailureKind::Protocol,
        "logitdiff's adapter is at fault, not the device: rows that are wrong as the adapter steps \
         them are right through the library's own generation call",
        "report this run to logitdiff, and meanwhile check a server with --backend openai",
    );
    report.summary = format!("logitdiff's adapter is at fault, at batch {}", words::list(&batches));
    let at = |batch| BatchFailure { batch: Some(batch), failure: failure.clone() };
    report.errors.extend(batches.into_iter().map(at));
    (report.verdict, report.findings) = (Verdict::Error, Vec::new());
    for batch in &mut report.batches {
        batch.verdict = batch.verdict.min(Verdict::Error);
    }
    true
}

fn has_inputs_of(one: &Measured, other: &Measured) -> bool {
    let (one, other) = (&one.row, &other.row);
    (one.batch, one.slot) == (other.batch, other.slot) && one.context() == other.context()
}

fn has_outputs_of(one: &Measured, other: &Measured) -> bool {
    let digests = |row: &Measured| Vec::from_iter(row.steps.iter().map(|step| step.digest));
    one.row.tokens == other.row.tokens && digests(one) == digests(other)
}
