//! From a run's statistics to its report.

use std::collections::{BTreeMap, BTreeSet};

use super::known::{self, Known};
use super::{Folder, Manifest, advice, examples};
use crate::error::Result;
use crate::golden::baseline::Baseline;
use crate::judge::{self, Settings};
use crate::layers::Layers;
use crate::measure::Reference;
use crate::progress::Progress;
use crate::report::{self, BatchSummary, Report, SlotSummary, words};
use crate::stats::Measured;
use crate::verdict::{Finding, Verdict};

/// What a team has settled beforehand, and what was found wrong with it.
#[derive(Default)]
pub struct Terms {
    pub baseline: Option<Baseline>,
    pub known: Vec<Known>,
    /// Each of these keeps the run from being a pass.
    pub doubts: Vec<String>,
    pub notes: Vec<String>,
}

/// Judges what has been measured, looks for causes, and saves the report.
/// There is no `reference` where the backend never started.
pub fn conclude(
    reference: Option<&Reference>,
    folder: &Folder,
    manifest: &Manifest,
    progress: &dyn Progress,
) -> Result<Report> {
    conclude_on(&Terms::default(), reference, folder, manifest, progress)
}

pub fn conclude_on(
    terms: &Terms,
    reference: Option<&Reference>,
    folder: &Folder,
    manifest: &Manifest,
    progress: &dyn Progress,
) -> Result<Report> {
    let (rows, _) = folder.rows(manifest)?;
    let accepted_level = terms.baseline.as_ref().map(|baseline| baseline.level);
    let settings = Settings { false_alarm_rate: manifest.false_alarm_rate, accepted_level };
    let judgement = judge::judge(&rows, &settings);
    let (mut findings, mut shown) = (Vec::new(), Vec::new());
    if let Some(reference) = reference {
        findings = crate::cause::findings(reference, &rows, judgement.flags, &settings, progress)?;
        shown = examples::choose(reference, &rows, &findings)?;
    }
    progress.end();
    findings.iter_mut().for_each(|finding| advice::adapt(finding, &rows, manifest));
    let listed: Vec<Known> =
        terms.known.iter().filter(|known| known.applies_to(manifest)).cloned().collect();
    known::mark(&mut findings, &listed);

    let sizes: BTreeSet<usize> = manifest.cells.iter().map(|cell| cell.batch).collect();
    let batches: Vec<BatchSummary> = sizes
        .into_iter()
        .map(|batch| summarise(batch, &rows, &findings, folder, manifest))
        .collect();
    let missing =
        manifest.missing_shards.iter().map(|shard| format!("Shard {shard}: it is missing"));
    let doubts: Vec<String> = missing.chain(terms.doubts.iter().cloned()).collect();
    let mut complaints = known::now_passing(&listed, &findings, &batches);
    let news = findings.iter().filter(|f| f.known.is_none() && !terms.known.is_empty());
    complaints.extend(news.map(|finding| known::entry_needed(finding, manifest)));
    let whole = if !manifest.failures.is_empty() {
        Verdict::Error
    } else if judgement.conclusive && doubts.is_empty() {
        Verdict::Pass
    } else {
        Verdict::Inconclusive
    };
    let verdict = batches.iter().map(|batch| batch.verdict).fold(whole, Verdict::max);
    let report = Report {
        schema: report::SCHEMA,
        verdict,
        summary: headline(verdict, &batches, manifest, !doubts.is_empty()),
        layers: layers_still_valid(folder, &findings),
        findings,
        errors: manifest.failures.clone(),
        not_checked: [doubts, not_checked(&rows, folder, manifest)].concat(),
        notes: [&complaints[..], &manifest.notes, &terms.notes].concat(),
        baseline: accepted_level,
        sensitivity: judgement.sensitivity.filter(|_| verdict == Verdict::Pass),
        false_alarm_rate: manifest.false_alarm_rate,
        batches,
        examples: shown,
        scenario: manifest.scenario.clone(),
        model: manifest.model.clone(),
        precision: manifest.precision,
        backend: manifest.backend.clone(),
        command: manifest.command.clone(),
        logitdiff: manifest.logitdiff.clone(),
        started: manifest.started.clone(),
    };
    drop(rows);
    report::save(&report, folder)?;
    Ok(report)
}

/// Finding a layer takes the device, so judging a run again keeps those whose finding is unchanged.
fn layers_still_valid(folder: &Folder, findings: &[Finding]) -> Vec<Layers> {
    let Ok(Report { findings: earlier, mut layers, .. }) = report::load(folder) else {
        return Vec::new();
    };
    layers.retain(|found| {
        let [old, new] =
            [&earlier[..], findings].map(|all| all.get(found.finding).map(|f| &f.rows));
        old == new
    });
    layers
}

fn summarise(
    batch: usize,
    rows: &[Measured],
    findings: &[Finding],
    folder: &Folder,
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
    let expected = manifest.cells.iter().filter(|c| c.batch == batch && !manifest.is_skipped(c));
    let mut news = findings.iter().filter(|finding| finding.known.is_none()).flat_map(|f| &f.rows);
    let verdict = if news.any(|row| row.batch == batch) {
        Verdict::Fail
    } else if manifest.failures.iter().any(|failed| failed.batch.is_none_or(|b| b == batch)) {
        Verdict::Error
    } else if own().next().is_none() || expected.into_iter().any(|c| !folder.stats(c).exists()) {
        Verdict::Inconclusive
    } else {
        Verdict::Pass
    };
    BatchSummary {
        batch,
        verdict,
        rows: own().count(),
        steps: own().map(|(_, row)| row.steps.len()).sum(),
        level: judge::level(own().map(|(_, row)| row)),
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
    let flagged: usize =
        batches.iter().flat_map(|batch| &batch.slots).map(|slot| slot.flagged).sum();
    let rows = words::count(rows, "row");
    match verdict {
        Verdict::Pass if flagged > 0 => format!("Wrong in {flagged} of {rows}, all of them known"),
        Verdict::Pass => format!("Within rounding noise over {rows} and {steps}"),
        Verdict::Fail => format!("Wrong in {flagged} of {rows}"),
        Verdict::Inconclusive
            if batches.iter().all(|batch| batch.verdict == Verdict::Pass) && has_doubts =>
        {
            format!("No fault in {rows}, but a golden or a shard is not in order")
        }
        Verdict::Inconclusive => format!("Too little was compared to say: {rows} and {steps}"),
        Verdict::Error => {
            let broken: BTreeSet<usize> =
                manifest.failures.iter().filter_map(|f| f.batch).collect();
            match broken.is_empty() {
                true => "The backend could not start".into(),
                false => format!("The backend broke at batch {}", words::list(broken)),
            }
        }
    }
}

fn not_checked(rows: &[Measured], folder: &Folder, manifest: &Manifest) -> Vec<String> {
    let mut by_reason: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for (cell, reason) in &manifest.skipped {
        by_reason.entry(reason).or_default().insert(format!("{} ({})", cell.workload, cell.pass));
    }
    let unfinished = |cell: &&_| !manifest.is_skipped(cell) && !folder.stats(cell).exists();
    for cell in manifest.cells.iter().filter(unfinished) {
        by_reason
            .entry("they did not finish")
            .or_default()
            .insert(format!("some rows at batch {}", cell.batch));
    }
    let mut gaps: Vec<String> = (by_reason.into_iter())
        .map(|(reason, what)| words::capitalised(&format!("{}: {reason}", words::list(what))))
        .collect();
    if manifest.cells.is_empty() {
        gaps.push(
            "Everything: no workload runs at these batch sizes; see its min_batch and max_batch"
                .into(),
        );
    }
    gaps.extend(manifest.shard.map(|shard| format!("Other shards: this is only {shard}")));
    let steps = || rows.iter().flat_map(|row| row.steps.iter().take(row.row.steps()));
    if rows.iter().any(|row| !row.row.slot_known) {
        gaps.push(
            "Which slot a row ran in: the backend chooses, so slots here only number the requests"
                .into(),
        );
    }
    if steps().any(|step| !step.sparse_errors.is_empty()) {
        gaps.push("Logits beyond the best few: the backend gives only those".into());
    }
    if steps().any(|step| step.errors.is_none() && !step.non_finite) {
        gaps.push("Logits of steps that came as tokens alone: faults that seldom change a token go unseen there".into());
    }
    gaps
}
