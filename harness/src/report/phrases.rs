//! What every rendering of a report says in the same words.

use std::collections::BTreeSet;

use crate::data::{
    ALLOWANCE, BatchSummary, Change, Example, Failure, Finding, FlaggedRow, Pass, Report, Verdict,
};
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
pub fn tagged(
    summary: &str,
    cause: Option<&str>,
    size: Option<&str>,
    known: Option<&str>,
) -> String {
    let tags: Vec<&str> = cause.into_iter().chain(size).collect();
    let tags = if tags.is_empty() { String::new() } else { format!(" ({})", tags.join(", ")) };
    let known = known.map_or_else(String::new, |reason| format!(". Known failure: {reason}"));
    format!("{summary}{tags}{known}")
}

fn against_noise(level: f32) -> String {
    format!("{}x the rounding noise", words::times(level))
}

/// The one size that every rendering gives for a finding. A uniform one's summary has it already.
pub fn multiple(finding: &Finding) -> Option<String> {
    let level = finding.level.filter(|_| !finding.uniform)?;
    Some(format!("{}x the rounding noise", words::times(level)))
}

pub fn size(finding: &Finding) -> Option<String> {
    multiple(finding).map(|multiple| format!("The logits are off by {multiple}."))
}

/// What a reader needs to know of the words in this report, in a sentence each.
pub fn terms(report: &Report) -> Vec<String> {
    let row = "A row is one prompt and its output, run in one slot (place) of a batch; \
        a step is one output token.";
    let limits = report.batches.iter().filter_map(|batch| batch.limit);
    let limits = limits.filter(|_| report.acceptance.is_none());
    let usual = (report.verdict == Verdict::Pass).then(|| {
        let limit = words::times(limits.reduce(f32::max).unwrap_or(ALLOWANCE));
        format!("; a healthy backend's typical error is at most about {limit}x that")
    });
    let noise = format!(
        "Rounding noise is the error in the logits that {} alone causes{}.",
        report.numerics.unwrap_or(report.precision),
        usual.unwrap_or_default()
    );
    let has_rows = report.batches.iter().any(|batch| batch.rows > 0);
    [has_rows.then(|| row.into()), report.has_logits().then_some(noise)]
        .into_iter()
        .flatten()
        .collect()
}

/// For a run in a history that did not pass: a sentence, and the changes that it introduces.
pub fn last_pass(report: &Report) -> Option<(String, Vec<String>)> {
    let history = report.history.as_ref().filter(|_| report.verdict != Verdict::Pass)?;
    let Some(pass) = &history.last_pass else {
        return Some(("No earlier run in its history passed.".into(), Vec::new()));
    };
    let (failed, span) = match &pass.first_failure {
        Some(started) => (format!(", and first failed on {}", moment(started)), "between the two"),
        None => (String::new(), "since then"),
    };
    let changed = match pass.changes.is_empty() {
        true => format!("No recorded version or setting changed {span}."),
        false => format!("Changed {span}:"),
    };
    let sentence = format!("It last passed on {}{failed}. {changed}", moment(&pass.started));
    Some((sentence, pass.changes.iter().map(Change::to_string).collect()))
}

pub fn example(report: &Report, finding: usize) -> Option<(&Example, &FlaggedRow)> {
    let example = report.examples.iter().find(|example| example.finding == finding)?;
    let mut rows = report.findings.get(finding)?.rows.iter();
    Some((example, rows.find(|row| row.row == Some(example.row))?))
}

pub fn example_note(example: &Example, row: &FlaggedRow) -> &'static str {
    match row.pass {
        _ if example.device == example.reference => " (the text still agrees; the logits do not)",
        Some(Pass::Forced) => " (each side's picks while fed a fixed text)",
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
        "Faint faults: to be caught, an error must reach {all}x the rounding noise if every row \
         has it, {row}x if only one row has it, or {step}x if it lasts for a single token"
    ))
}

/// How a batch size did. Where rows are wrong, the finding gives the size.
pub fn batch_note(batch: &BatchSummary) -> String {
    match (batch.verdict, batch.flagged(), batch.level) {
        (Verdict::Error, ..) => "the backend broke".into(),
        (Verdict::Inconclusive, ..) => "too little was compared".into(),
        (_, wrong @ 1.., _) => format!("{wrong} of {} wrong", words::count(batch.rows, "row")),
        (_, _, Some(level)) => {
            let limit = batch.limit.unwrap_or(ALLOWANCE);
            let chance = if level > limit { "; too little data to tell" } else { "" };
            format!("{} (limit {}x{chance})", against_noise(level), words::times(limit))
        }
        (_, _, None) => "no wrong token".into(),
    }
}

/// What the error does to the model, beside what its numerics alone would do.
pub fn quality(report: &Report) -> Option<String> {
    let numerics = report.numerics.unwrap_or(report.precision);
    let sentence = |what: &str, own: String, alone: Option<String>| {
        let alone = alone.map(|it| format!(" From {numerics} alone: {it}."));
        format!("{what} the reference: {own}.{}", alone.unwrap_or_default())
    };
    let of_logits = report.quality.map(|own| {
        sentence("Against", own.to_string(), report.quality_of_numerics.map(|it| it.to_string()))
    });
    of_logits.or_else(|| {
        let batches = report.batches.iter().filter_map(|it| Some((it.logprobs?, it)));
        let (own, worst) = batches.max_by(|a, b| a.0.mean_abs.total_cmp(&b.0.mean_abs))?;
        let place = (report.batches.len() > 1).then(|| format!(" at batch {}", worst.batch));
        let what = format!("Log-probabilities{} against", place.unwrap_or_default());
        Some(sentence(&what, own.to_string(), worst.logprobs_of_numerics.map(|it| it.to_string())))
    })
}

/// Otherwise a user who compares the texts would doubt a pass.
pub fn near_ties(report: &Report) -> Option<String> {
    let flips: usize = report.batches.iter().map(|batch| batch.harmless_flips).sum();
    (flips > 0 && report.verdict == Verdict::Pass).then(|| {
        format!(
            "At {} the backend picked another token than the reference. That is normal: rounding \
             can swap tokens that are nearly tied.",
            words::count(flips, "step")
        )
    })
}

/// "0 and 2-5", or nothing.
pub fn wrong_slots(batch: &BatchSummary) -> String {
    let wrong = batch.slots.iter().enumerate().filter(|(_, slot)| slot.flagged > 0);
    words::list(words::runs(&wrong.map(|(index, _)| index).collect()))
}
