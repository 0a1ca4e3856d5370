//! The verdict on a run.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::cases::{Case, Inquiry};
use super::coverage::{self, Coverage};
use super::judgement::{Judgement, Policy};
use super::{Fault, accepted, known};
use crate::data::{
    ALLOWANCE, Acceptance, BatchSummary, Description, Diagnosis, Evidence, Finding, Flag, Manifest,
    Measured, Mismatch, Quality, Question, ROUNDING, Recipe, Report, Scope, Sign, SlotSummary,
    Verdict, level,
};
use crate::support::words;

/// The level below which a device cannot be rounding as it was declared to.
const FINER_THAN_DECLARED: f32 = 0.6;

/// One batch size's level may be this many times another's before that is worth a warning.
const UNEVEN: f32 = 3.0;
const UNTESTED_DIRECTION: &str = "Faults within the noise, which only their direction shows: no row \
    has three steps of logits and is short enough to replay";

pub struct Ruling {
    /// Its findings have no words yet.
    pub report: Report,
    /// One for each finding.
    pub cases: Vec<Case>,
    /// What a replay should answer next. Until it has, a pass is not final.
    pub open: Option<Question>,
}

pub fn rule(manifest: &Manifest, judgement: &Judgement, evidence: &Evidence) -> Ruling {
    let Judgement { rows, policy, .. } = *judgement;
    let mut inquiry = Inquiry { rows, judgement, evidence, open: None };
    let mut cases = inquiry.cases();
    cases.extend(coarser_numerics(manifest, rows, policy));
    let marked = |cases: &[Case]| {
        let mut findings: Vec<Finding> =
            cases.iter().map(|case| case.finding(rows, judgement)).collect();
        let notes = known::mark(&mut findings, &policy.known, manifest);
        (findings, notes)
    };
    let (mut findings, mut notes) = marked(&cases);
    let mut doubts: Vec<String> = manifest
        .missing_shards
        .iter()
        .map(|shard| format!("Shard {shard}: it is missing"))
        .collect();
    doubts.extend(policy.doubts.iter().cloned());
    let mut coverage = coverage::of(manifest, rows);

    // A known failure must not hide a faint fault in the rows that it spares.
    let wrong = || cases.iter().zip(&findings).filter(|(case, _)| case.is_in_forward_pass());
    if wrong().all(|(_, finding)| finding.known.is_some()) {
        let flagged: HashSet<usize> =
            wrong().flat_map(|(case, _)| case.flags()).map(|flag| flag.row).collect();
        coverage.gaps.extend((!flagged.is_empty()).then(|| {
            let rows = words::count(flagged.len(), "row");
            format!("Faults smaller than a known failure, in the {rows} that it hits")
        }));
        let open = judgement.held.as_ref().map(|held| held.open_to_direction.clone());
        let mut spared = open.unwrap_or_else(|| (0..rows.len()).collect());
        spared.retain(|row| !flagged.contains(row));
        let is_untested = evidence.direction.as_ref().is_some_and(|it| it.is_untested);
        coverage.gaps.extend(is_untested.then(|| UNTESTED_DIRECTION.into()));
        if !spared.is_empty()
            && let Some(case) = inquiry.by_direction(spared, policy.false_alarm_rate)
        {
            cases.insert(0, case);
            (findings, notes) = marked(&cases);
        }
    }

    let sizes: BTreeSet<usize> = manifest.cells.iter().map(|cell| cell.batch).collect();
    let summary = |batch| {
        let own = (0..rows.len()).filter(|&row| rows[row].row.batch == batch);
        let limit = own.map(|row| judgement.control.limit(row, 1, 0)).reduce(f32::max);
        let summary = summarise(batch, rows, &findings, &coverage, manifest);
        BatchSummary { limit: summary.level.and(limit), ..summary }
    };
    let batches: Vec<BatchSummary> = sizes.into_iter().map(summary).collect();
    notes.extend(known::now_passing(&policy.known, manifest, &findings, &batches));
    notes.extend(manifest.notes.iter().cloned());
    let (numerics, quality_of_numerics) =
        (manifest.numerics(), Quality::of(rows, |step| step.twin_harm));
    notes.extend(remarks(numerics, level(rows), quality_of_numerics));
    let acceptance = judgement.held.as_ref().map(|held| held.acceptance.clone());
    notes.extend(acceptance.iter().filter(|it| it.is_notable()).map(Acceptance::to_string));
    let is_compared =
        policy.is_paired || acceptance.as_ref().is_some_and(|it| it.bit_identical.is_some());
    if policy.requires_identical && !is_compared {
        doubts.push(
            "Whether the logits are bit-identical: no accepted run forced the same tokens".into(),
        );
    }
    let is_failed = batches.iter().any(|batch| batch.verdict == Verdict::Fail);
    let sensitivity = (!is_failed).then(|| judgement.sensitivity()).flatten();
    let weakness = judgement.weakness(sensitivity).filter(|_| !is_failed);
    coverage.gaps.extend(weakness.clone().filter(|_| !rows.is_empty()));
    notes.extend(uneven_batches(&batches, &findings));
    let whole = if !manifest.failures.is_empty() {
        Verdict::Error
    } else if weakness.is_none() && doubts.is_empty() {
        Verdict::Pass
    } else {
        Verdict::Inconclusive
    };
    let verdict = batches.iter().map(|batch| batch.verdict).fold(whole, Verdict::max);
    let has_nan = findings.iter().any(Finding::has_nan);
    let report = Report {
        schema: Report::SCHEMA,
        verdict,
        summary: headline(verdict, &batches, manifest, !doubts.is_empty()),
        layers: Vec::new(),
        history: None,
        findings,
        errors: manifest.failures.clone(),
        not_checked: [doubts, coverage.gaps].concat(),
        covered: None,
        repeatability: None,
        notes,
        baseline: policy.accepted.as_ref().map(|it| it.baseline.level).or(policy.accepted_level),
        acceptance,
        quality: Quality::of(rows, |step| step.harm).filter(|_| !has_nan),
        quality_of_numerics,
        forced_digest: accepted::forced_digest(rows),
        numerics: Some(numerics),
        sensitivity: sensitivity.filter(|_| verdict == Verdict::Pass),
        false_alarm_rate: policy.false_alarm_rate,
        batches,
        examples: Vec::new(),
        scenario: manifest.scenario.clone(),
        label: manifest.label.clone(),
        model: manifest.model.clone(),
        precision: manifest.precision,
        backend: manifest.backend.clone(),
        reference: Description::of_candle(),
        comparison: None,
        command: manifest.command.clone(),
        logitdiff: manifest.logitdiff.clone(),
        started: manifest.started.clone(),
    };
    Ruling { report, cases, open: inquiry.open }
}

/// The twin follows what a backend states, so it would excuse a silent change to coarser numerics.
fn coarser_numerics(manifest: &Manifest, rows: &[Measured], policy: &Policy) -> Option<Case> {
    let (was, now) = (policy.accepted.as_ref()?.baseline.numerics?, manifest.numerics());
    let flag = |row| Flag { scope: Scope::Uniform, ..Flag::new(row, Sign::Changed, 0) };
    let diagnosis = Diagnosis {
        cause: Some(ROUNDING),
        reason: Some(format!("The accepted run had {was}, and this one has {now}.")),
        advice: Some(
            "If that is intended, run `logitdiff golden accept --replace` on this run.".into(),
        ),
        declare: now.flags(&was),
        ..Diagnosis::default()
    };
    let fault = Fault { flags: (0..rows.len()).map(flag).collect(), ..Fault::default() };
    let case = Case { fault, diagnosis, direction: None };
    (now.is_coarser_than(&was) && !rows.is_empty()).then_some(case)
}

/// Kernels change with the batch size, and a far coarser one may be a mistake that the limit allows.
fn uneven_batches(batches: &[BatchSummary], findings: &[Finding]) -> Option<String> {
    let levels = || {
        batches.iter().filter_map(|it| Some((it.level?, it.batch))).filter(|_| findings.is_empty())
    };
    let (low, best) = levels().min_by(|a, b| a.0.total_cmp(&b.0))?;
    let (high, worst) = levels().max_by(|a, b| a.0.total_cmp(&b.0))?;
    // In f32, levels far below 1 are the order of sums, which any batch size changes.
    (high > UNEVEN * low.max(0.02)).then(|| {
        let [low, high] = [low, high].map(words::level);
        format!("Warning: batch {worst} errs far more than batch {best} ({high} against {low}), though both are within the limit")
    })
}

/// Numerics that are declared too coarse blind the test, and a twin excuses whatever harm it copies.
fn remarks(
    numerics: Recipe,
    level: Option<f32>,
    quality: Option<Quality>,
) -> impl Iterator<Item = String> {
    let finer = level.filter(|&level| numerics.is_quantised() && level < FINER_THAN_DECLARED).map(|level| {
        format!(
            "Warning: the device's error is only {} of what {numerics} would make. It is finer than declared, so faults \
             up to {} times its own error pass; declare less",
            words::level(level),
            words::times(ALLOWANCE / level.max(1e-3))
        )
    });
    let ruinous = quality
        .filter(Quality::is_ruinous)
        .map(|it| format!("Warning: {numerics} alone ruins this model: {it}"));
    finer.into_iter().chain(ruinous)
}

fn summarise(
    batch: usize,
    rows: &[Measured],
    findings: &[Finding],
    coverage: &Coverage,
    manifest: &Manifest,
) -> BatchSummary {
    let own = || rows.iter().enumerate().filter(|(_, row)| row.row.batch == batch);
    let mut onsets: BTreeMap<usize, usize> = BTreeMap::new();
    for (row, step) in findings.iter().flat_map(|f| &f.rows).filter_map(|r| Some((r.row?, r.step)))
    {
        onsets.entry(row).and_modify(|onset| *onset = step.min(*onset)).or_insert(step);
    }
    let mut slots = vec![SlotSummary::default(); batch];
    let mut harmless_flips = 0;
    for (index, row) in own() {
        let onset = onsets.get(&index).copied();
        if let Some(slot) = slots.get_mut(row.row.slot) {
            slot.rows += 1;
            slot.flagged += usize::from(onset.is_some());
            slot.onset = slot.onset.into_iter().chain(onset).min();
        }
        let healthy = row.steps.iter().take(onset.unwrap_or(usize::MAX));
        harmless_flips +=
            healthy.filter(|step| step.flipped() && row.row.sampling.is_greedy()).count();
    }
    let mut news = findings.iter().filter(|finding| finding.known.is_none()).flat_map(|f| &f.rows);
    let verdict = if news.any(|row| row.batch == batch) {
        Verdict::Fail
    } else if manifest.failures.iter().any(|failed| failed.batch.is_none_or(|b| b == batch)) {
        Verdict::Error
    } else if own().next().is_none() || coverage.too_thin.contains(&batch) {
        Verdict::Inconclusive
    } else {
        Verdict::Pass
    };
    let [logprobs, logprobs_of_numerics] = Mismatch::of(own().flat_map(|(_, row)| &row.steps));
    BatchSummary {
        batch,
        verdict,
        rows: own().count(),
        steps: own().map(|(_, row)| row.steps.len()).sum(),
        level: level(own().map(|(_, row)| row)),
        limit: None,
        logprobs,
        logprobs_of_numerics,
        harmless_flips,
        slots,
    }
}

fn headline(
    verdict: Verdict,
    batches: &[BatchSummary],
    manifest: &Manifest,
    has_doubts: bool,
) -> String {
    let rows: usize = batches.iter().map(|batch| batch.rows).sum();
    let steps = words::count(batches.iter().map(|batch| batch.steps).sum(), "step");
    let flagged: usize = batches.iter().map(BatchSummary::flagged).sum();
    let rows = words::count(rows, "row");
    let broken: BTreeSet<usize> = manifest.failures.iter().filter_map(|it| it.batch).collect();
    let broke = format!("backend broke at batch {}", words::list(&broken));
    match verdict {
        Verdict::Pass if flagged > 0 => {
            format!("Nothing new: known failures cover {flagged} of {rows}")
        }
        Verdict::Pass if batches.iter().all(|batch| batch.level.is_none()) => {
            format!("No wrong token in {rows} and {steps}; there were no logits to compare")
        }
        Verdict::Pass => format!("Within rounding noise over {rows} and {steps}"),
        Verdict::Fail if broken.is_empty() => format!("Wrong in {flagged} of {rows}"),
        Verdict::Fail => format!("Wrong in {flagged} of {rows}, and the {broke}"),
        Verdict::Inconclusive
            if batches.iter().all(|batch| batch.verdict == Verdict::Pass) && has_doubts =>
        {
            format!("No fault in {rows}, but not all could be checked")
        }
        Verdict::Inconclusive => format!("Too little was compared to say: {rows} and {steps}"),
        Verdict::Error if broken.is_empty() => "The backend could not start".into(),
        Verdict::Error => format!("The {broke}"),
    }
}
