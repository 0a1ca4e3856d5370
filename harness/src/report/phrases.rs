//! What every rendering of a report says in the same words.

use std::collections::BTreeSet;

use crate::data::{BatchSummary, Example, Failure, Finding, FlaggedRow, Pass, Report, Verdict};
use crate::support::words;

pub const ONSET_MARK: &str = ">>";

pub fn verdict(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Pass => "PASS",
        Verdict::Fail => "FAIL",
        Verdict::Error => "ERROR",
        Verdict::Inconclusive => "INCONCLUSIVE",
    }
}

/// As [`verdict`], with a word of its own for a pass that known failures allow.
pub fn outcome(own: Verdict, is_known: bool) -> &'static str {
    if own == Verdict::Pass && is_known { "KNOWN" } else { verdict(own) }
}

pub fn backend(name: &str) -> String {
    format!("{name}{}", if name == "sim" { " (a simulator, not a device)" } else { "" })
}

/// What ran, and on what.
pub fn subject(report: &Report) -> String {
    let (precision, backend) =
        (report.numerics.unwrap_or(report.precision).to_string(), backend(&report.backend.name));
    let label = report.label.as_ref().map_or_else(String::new, |label| format!(" ({label})"));
    format!("{} in {precision} on {backend}{label}, {}", report.model.name, report.scenario)
}

/// "2026-03-01 02:00 UTC".
pub fn moment(started: &str) -> String {
    let shown = |time: jiff::Timestamp| time.strftime("%Y-%m-%d %H:%M UTC").to_string();
    started.parse().map_or_else(|_| started.to_owned(), shown)
}

/// "batch 4", "batches 4 and 32".
pub fn batches(sizes: &BTreeSet<usize>) -> String {
    format!("{} {}", if sizes.len() == 1 { "batch" } else { "batches" }, words::list(sizes))
}

/// Findings with their indices, the known failures last.
pub fn by_urgency(report: &Report) -> impl Iterator<Item = (usize, &Finding)> {
    let mut findings: Vec<_> = report.findings.iter().enumerate().collect();
    findings.sort_by_key(|(_, finding)| finding.known.is_some());
    findings.into_iter()
}

/// A finding on one line.
pub fn tagged(summary: &str, cause: Option<&str>, known: Option<&str>) -> String {
    let cause = cause.map_or_else(String::new, |cause| format!(" ({cause})"));
    let known = known.map_or_else(String::new, |reason| format!(". Known failure: {reason}"));
    format!("{summary}{cause}{known}")
}

pub fn example(report: &Report, finding: usize) -> Option<(&Example, &FlaggedRow)> {
    let example = report.examples.iter().find(|example| example.finding == finding)?;
    let mut rows = report.findings.get(finding)?.rows.iter();
    Some((example, rows.find(|row| row.row == Some(example.row))?))
}

pub fn example_note(example: &Example, row: &FlaggedRow) -> &'static str {
    match row.pass {
        _ if example.device == example.reference => " (the text still agrees; the logits do not)",
        Some(Pass::Forced) => " (picks on forced text)",
        _ => "",
    }
}

/// Each failure once, with the batch sizes that it stopped unless it stopped them all.
pub fn errors(report: &Report) -> impl Iterator<Item = (Option<String>, &Failure)> {
    report.errors.chunk_by(|a, b| a.failure.message == b.failure.message).map(|same| {
        let sizes: BTreeSet<usize> = same.iter().filter_map(|error| error.batch).collect();
        ((!sizes.is_empty()).then(|| words::capitalised(&batches(&sizes))), &same[0].failure)
    })
}

pub fn log_tail(failure: &Failure, lines: usize) -> Vec<&str> {
    let mut tail: Vec<&str> = failure.log_tail.iter().flat_map(|tail| tail.lines()).collect();
    tail.split_off(tail.len().saturating_sub(lines))
}

pub fn could_miss(report: &Report) -> Option<String> {
    let unseen = report.sensitivity?;
    let [all, row, step] =
        [unseen.in_every_row, unseen.in_one_row, unseen.in_one_step].map(words::times);
    Some(format!(
        "an error under {all}x the noise in every row, {row}x in one row, or {step}x in one step"
    ))
}

/// The batch size's error against the noise, or why there is none.
pub fn batch_note(batch: &BatchSummary) -> String {
    let level = batch.level.map_or_else(|| "no logits".into(), |level| words::times(level) + "x");
    match (batch.verdict, batch.harmless_flips) {
        (Verdict::Error, _) => "the backend broke".into(),
        (Verdict::Inconclusive, _) => "not finished".into(),
        (Verdict::Pass, flips @ 1..) => {
            format!("{level}, {}", words::count(flips, "harmless flip"))
        }
        _ => level,
    }
}

/// "0 and 2-5", or nothing.
pub fn wrong_slots(batch: &BatchSummary) -> String {
    let wrong = batch.slots.iter().enumerate().filter(|(_, slot)| slot.flagged > 0);
    words::list(words::runs(&wrong.map(|(index, _)| index).collect()))
}
