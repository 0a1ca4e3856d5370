//! What every rendering of a report says in the same words.

use std::collections::BTreeSet;

use super::contrast::Contrast;
use super::wording::Wording;
use crate::data::{
    ALLOWANCE, BatchFailure, BatchSummary, Change, Failure, Finding, FlaggedRow, Report, Verdict,
};
use crate::support::words;

const CHANGES_SHOWN: usize = 8;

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

/// With `--against`: which recording is which side, and how their set-ups differ, each with a label.
pub fn recordings(report: &Report) -> Vec<(&'static str, String)> {
    let Some(it) = &report.comparison else { return Vec::new() };
    let mut changes = Vec::from_iter(it.changes.iter().take(CHANGES_SHOWN).map(Change::to_string));
    changes.extend((it.changes.len() > CHANGES_SHOWN).then(|| "and more in report.json".into()));
    let run = if it.run.is_empty() { "this run" } else { &it.run };
    let changed = (!changes.is_empty()).then(|| ("Changed", changes.join("; ")));
    [("New run", run.to_owned()), ("Old run", it.against.clone())]
        .into_iter()
        .chain(changed)
        .collect()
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

/// A finding's size, in every format. None for a uniform finding, whose summary states it.
pub fn multiple(finding: &Finding) -> Option<String> {
    finding.level.filter(|_| !finding.uniform).map(against_noise)
}

pub fn size(report: &Report, finding: &Finding) -> Option<String> {
    let verb = if report.comparison.is_some() { "differ" } else { "are off" };
    multiple(finding).map(|multiple| format!("The logits {verb} by {multiple}."))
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
    let noise = match report.comparison {
        Some(_) => {
            "Rounding noise is how far two healthy runs may differ. It is computed from the \
            model's weights if they are here, and else from the logits' precision and the slot in \
            which the two agree best."
                .into()
        }
        None => format!(
            "Rounding noise is the error in the logits that {} alone causes{}.",
            report.numerics.unwrap_or(report.precision),
            usual.unwrap_or_default()
        ),
    };
    let has_rows = report.batches.iter().any(|batch| batch.rows > 0);
    [has_rows.then(|| row.into()), report.has_logits().then_some(noise)]
        .into_iter()
        .flatten()
        .collect()
}

/// For a run that did not pass and has a history: a sentence, and the list of changes that follows it.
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
    let passed = if pass.known { "had only known failures" } else { "passed" };
    let sentence = format!("It last {passed} on {}{failed}. {changed}", moment(&pass.started));
    Some((sentence, pass.changes.iter().map(Change::to_string).collect()))
}

pub fn example(report: &Report, finding: usize) -> Option<(Contrast, &FlaggedRow)> {
    let example = report.examples.iter().find(|example| example.finding == finding)?;
    let row = report.findings.get(finding)?.rows.iter().find(|row| row.row == Some(example.row))?;
    Some((Contrast::new(example, row), row))
}

/// `prompt` is the row's prompt's name, quoted for the format.
pub fn place(row: &FlaggedRow, prompt: String) -> String {
    match row.line {
        Some(_) => format!("the request at {}", seat(row)),
        None => format!("{}, prompt {prompt}", seat(row)),
    }
}

/// "batch 4, slot 2". A log's requests have lines, and no known slots.
pub fn seat(row: &FlaggedRow) -> String {
    match row.line {
        Some(line) => format!("line {line}"),
        None => format!("batch {}, slot {}", row.batch, row.slot),
    }
}

/// Consecutive failures of the backend that have the same message.
pub struct Crash<'r> {
    /// "Batches 4 and 32". None if the backend never started.
    pub batches: Option<String>,
    pub failure: &'r Failure,
    all: &'r [BatchFailure],
}

pub struct Log<'r> {
    pub label: String,
    pub path: Option<&'r str>,
    /// Empty if an earlier batch size's log ends the same way.
    pub tail: Vec<&'r str>,
}

pub fn errors(report: &Report) -> impl Iterator<Item = Crash<'_>> {
    report.errors.chunk_by(|a, b| a.failure.message == b.failure.message).map(|all| {
        let sizes: BTreeSet<usize> = all.iter().filter_map(|error| error.batch).collect();
        let batches = (!sizes.is_empty()).then(|| words::capitalised(&batches(&sizes)));
        Crash { batches, failure: &all[0].failure, all }
    })
}

impl<'r> Crash<'r> {
    /// Each batch size's log, with up to `lines` of its end.
    pub fn logs(&self, lines: usize) -> Vec<Log<'r>> {
        let mut logs: Vec<Log> = Vec::new();
        for BatchFailure { batch, failure } in self.all {
            let mut tail = Vec::from_iter(failure.log_tail.iter().flat_map(|tail| tail.lines()));
            tail.drain(..tail.len().saturating_sub(lines));
            if logs.iter().any(|earlier| earlier.tail == tail) {
                tail.clear();
            }
            let path = failure.log.as_deref();
            let is_new = path.is_some() && logs.iter().all(|earlier| earlier.path != path);
            let label = batch.map_or("Log".into(), |batch| format!("Log of batch {batch}"));
            logs.extend((is_new || !tail.is_empty()).then_some(Log { label, path, tail }));
        }
        logs
    }
}

pub fn could_miss(report: &Report) -> Option<String> {
    let unseen = report.sensitivity?;
    let [all, row, step] =
        [unseen.in_every_row, unseen.in_one_row, unseen.in_one_step].map(words::times);
    Some(format!(
        "Errors below {all}x the rounding noise, {row}x in one row, or {step}x at one step"
    ))
}

/// How a batch size did. Where rows are wrong, the finding gives the size.
pub fn batch_note(report: &Report, batch: &BatchSummary) -> String {
    let compared =
        report.comparison.iter().flat_map(|it| &it.batches).find(|it| it.batch == batch.batch);
    match (batch.verdict, batch.flagged(), batch.level) {
        (Verdict::Error, ..) => "the backend broke".into(),
        (Verdict::Inconclusive, ..) if report.is_unsettled(batch.batch) => {
            "differs, and nothing settles whether by rounding".into()
        }
        (Verdict::Inconclusive, ..) => "too little was compared".into(),
        (verdict, wrong @ 1.., _) => {
            let (rows, verb) = (words::count(batch.rows, "row"), Wording::of(report).rows_wrong);
            let known = if verdict == Verdict::Pass { ", a known failure" } else { "" };
            format!("{wrong} of {rows} {verb}{known}")
        }
        _ if compared.is_some_and(|it| it.first.is_none()) => "bit-identical".into(),
        (_, _, Some(level)) => {
            let limit = batch.limit.unwrap_or(ALLOWANCE);
            let chance = if level > limit { "; too little data to tell" } else { "" };
            format!("{} (limit {}x{chance})", against_noise(level), words::times(limit))
        }
        (_, _, None) => format!("no {} token", Wording::of(report).wrong),
    }
}

/// What the error does to the model, beside what its numerics alone would do. None if only some
/// rows are wrong, since a mean over right and wrong rows describes neither.
pub fn quality(report: &Report) -> Option<String> {
    if report.findings.iter().any(|finding| !finding.uniform || finding.has_nan()) {
        return None;
    }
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

/// Explains differing tokens in a pass, which a user who compares the texts would otherwise doubt.
pub fn near_ties(report: &Report) -> Option<String> {
    let flips: usize = report.batches.iter().map(|batch| batch.harmless_flips).sum();
    (flips > 0 && report.verdict == Verdict::Pass).then(|| {
        format!(
            "At {} the two sides picked different tokens. That is normal: rounding can swap \
             tokens that are nearly tied.",
            words::count(flips, "step")
        )
    })
}

/// "0 and 2-5", or nothing.
pub fn wrong_slots(batch: &BatchSummary) -> String {
    let wrong = batch.slots.iter().enumerate().filter(|(_, slot)| slot.flagged > 0);
    words::list(words::runs(&wrong.map(|(index, _)| index).collect()))
}
