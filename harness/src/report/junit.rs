//! `junit.xml`: a test case for each batch size, so that its name stays the same every night.
//!
//! Wrong numbers are failures. A backend that broke, or a batch size left unchecked, is an error.

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{location, phrases, setup};
use crate::data::{BatchFailure, BatchSummary, Finding, Report, Verdict};
use crate::support::{escape::terminal_block, escape::terminal_line, words};

const ROWS_LISTED: usize = 40;

/// A test suite for each name. One without a report was never judged.
pub fn render(runs: &[(&str, Option<&Report>)]) -> String {
    let mut xml = quick_junit::Report::new("logitdiff");
    for &(name, report) in runs {
        let mut suite = TestSuite::new(clean(&terminal_line(name)));
        let unjudged = || vec![("run".into(), inconclusive("The run was not judged"))];
        for (case, status) in report.map_or_else(unjudged, cases) {
            let mut case = TestCase::new(case, status);
            case.set_classname(suite.name.clone());
            suite.add_test_case(case);
        }
        if let Some(report) = report {
            let versions = setup::versions(report);
            for (name, value) in versions.iter().chain(&report.backend.facts) {
                suite.add_property(quick_junit::Property::new(clean(name), clean(value)));
            }
            let gaps = report.not_checked.iter().map(|gap| format!("\nNot checked: {gap}"));
            let notes = report.notes.iter().map(|note| format!("\nNote: {note}"));
            let remarks: String = notes.chain(gaps).collect();
            suite.set_system_out(clean(&(report.summary.clone() + &remarks)));
        }
        xml.add_test_suite(suite);
    }
    xml.to_string().expect("writing to memory cannot fail")
}

fn cases(report: &Report) -> Vec<(String, TestCaseStatus)> {
    let mut cases = Vec::new();
    for batch in &report.batches {
        for (index, (what, status)) in outcomes(report, batch).into_iter().enumerate() {
            let suffix = if index == 0 { String::new() } else { format!(": {what}") };
            cases.push((format!("batch {}{suffix}", batch.batch), status));
        }
    }
    let has_case = |error: &&BatchFailure| report.batches.iter().any(|b| stops(error, b));
    let unplaced = report.errors.iter().find(|error| !has_case(error));
    cases.extend(unplaced.map(|error| ("backend".into(), broke(report, error))));
    // A run that did not pass must have a red case, whatever the reason.
    let is_red = |status: &TestCaseStatus| matches!(status, TestCaseStatus::NonSuccess { .. });
    if report.verdict != Verdict::Pass && !cases.iter().any(|(_, status)| is_red(status)) {
        let failure = TestCaseStatus::non_success(NonSuccessKind::Failure);
        let status = match report.verdict {
            Verdict::Fail => described(failure, "fail", &report.summary, ""),
            _ => inconclusive(&report.summary),
        };
        cases.push(("run".into(), status));
    }
    cases
}

fn stops(error: &BatchFailure, batch: &BatchSummary) -> bool {
    error.batch.is_none_or(|size| size == batch.batch)
}

/// The worst first. A batch size can be wrong and then crash.
fn outcomes(report: &Report, batch: &BatchSummary) -> Vec<(&'static str, TestCaseStatus)> {
    let hits = |finding: &&Finding| finding.rows.iter().any(|row| row.batch == batch.batch);
    let (known, unknown): (Vec<&Finding>, Vec<&Finding>) =
        report.findings.iter().filter(hits).partition(|finding| finding.known.is_some());
    let of_findings = |status, findings: &[&Finding]| {
        let first = findings.first()?;
        let reason = first.known.as_ref().map(|why| format!("Known failure ({why}): "));
        let message = reason.unwrap_or_default() + &first.summary;
        let details: String = findings.iter().map(|f| details(report, f, batch.batch)).collect();
        let details = format!("{details}Repeat: {}", terminal_line(&report.command));
        Some(described(status, first.cause.as_deref().unwrap_or("divergence"), &message, &details))
    };
    let error = report.errors.iter().find(|error| stops(error, batch));
    let unfinished = (batch.verdict == Verdict::Inconclusive)
        .then(|| inconclusive(&words::capitalised(&phrases::batch_note(report, batch))));
    let outcomes = [
        ("findings", of_findings(TestCaseStatus::non_success(NonSuccessKind::Failure), &unknown)),
        ("backend", error.map(|error| broke(report, error)).or(unfinished)),
        ("known failure", of_findings(TestCaseStatus::skipped(), &known)),
    ];
    let outcomes: Vec<_> = outcomes.into_iter().filter_map(|(what, s)| Some((what, s?))).collect();
    if outcomes.is_empty() { vec![("", TestCaseStatus::success())] } else { outcomes }
}

fn details(report: &Report, finding: &Finding, batch: usize) -> String {
    let cause = finding.cause.as_deref().unwrap_or(location::no_cause(finding));
    let mut lines = vec![finding.summary.clone()];
    lines.extend(finding.location.iter().map(|it| format!("Where: {}", it.summary)));
    lines.push(format!("Cause: {cause}"));
    lines.extend(phrases::size(report, finding));
    lines.extend(finding.known.iter().map(|reason| format!("Known: {reason}")));
    lines.extend(finding.evidence.iter().cloned());
    let layers = report.findings.element_offset(finding).and_then(|index| report.layers_of(index));
    lines.extend(layers.map(|layers| format!("Layers: {}", layers.summary)));
    lines.extend(finding.advice.iter().map(|advice| format!("Try: {advice}")));
    let rows: Vec<_> = finding.rows.iter().filter(|row| row.batch == batch).collect();
    lines.extend(rows.iter().take(ROWS_LISTED).map(|row| {
        let pass = row.pass.map_or_else(String::new, |pass| format!(", {}", pass.in_words()));
        let prompt = terminal_line(&row.prompt);
        // A log's rows are named after their lines, and have no known slots.
        let seat =
            if row.line.is_some() { String::new() } else { format!("slot {}, prompt ", row.slot) };
        format!("  {seat}{prompt}{pass}: from step {}", row.step)
    }));
    if rows.len() > ROWS_LISTED {
        lines.push(format!("  and {} more", rows.len() - ROWS_LISTED));
    }
    lines.join("\n") + "\n\n"
}

fn broke(report: &Report, error: &BatchFailure) -> TestCaseStatus {
    let failure = &error.failure;
    let kind = serde_json::to_value(failure.kind).unwrap_or_default();
    let remedy = failure.remedy.as_ref().map(|remedy| format!("Try: {remedy}"));
    let repeat = format!("Repeat: {}", terminal_line(&report.command));
    let log = failure.log.as_ref().map(|path| format!("Log: {path}"));
    let parts =
        [Some(failure.message.clone()), log, failure.log_tail.clone(), remedy, Some(repeat)];
    let details = parts.into_iter().flatten().collect::<Vec<_>>().join("\n");
    let status = TestCaseStatus::non_success(NonSuccessKind::Error);
    described(status, kind.as_str().unwrap_or_default(), &failure.message, &details)
}

fn inconclusive(message: &str) -> TestCaseStatus {
    described(TestCaseStatus::non_success(NonSuccessKind::Error), "inconclusive", message, message)
}

fn described(mut status: TestCaseStatus, kind: &str, message: &str, body: &str) -> TestCaseStatus {
    status.set_type(clean(kind)).set_description(clean(body));
    status.set_message(clean(message.lines().next().unwrap_or_default()));
    status
}

/// XML can hold neither control characters nor these two, even as references.
fn clean(text: &str) -> String {
    terminal_block(text).replace('\u{fffe}', "\\u{fffe}").replace('\u{ffff}', "\\u{ffff}")
}
