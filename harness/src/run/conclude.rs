//! From a run's statistics to its report.

use std::collections::{BTreeMap, BTreeSet};

use super::known::{self, Known};
use super::{Folder, Manifest, advice, examples};
use crate::error::Result;
use crate::golden::baseline::Baseline;
use crate::judge::coverage::Coverage;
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
    let mut complaints = known::mark(&mut findings, &terms.known, manifest);
    let coverage = judge::coverage::of(manifest, &rows);
    let sizes: BTreeSet<usize> = manifest.cells.iter().map(|cell| cell.batch).collect();
    let batches: Vec<BatchSummary> = sizes
        .into_iter()
        .map(|batch| summarise(batch, &rows, &findings, &coverage, manifest))
        .collect();
    let missing =
        manifest.missing_shards.iter().map(|shard| format!("Shard {shard}: it is missing"));
    let doubts: Vec<String> = missing.chain(terms.doubts.iter().cloned()).collect();
    complaints.extend(known::now_passing(&terms.known, manifest, &findings, &batches));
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
        not_checked: [doubts, coverage.gaps].concat(),
        notes: [&complaints[..], &manifest.notes, &terms.notes].concat(),
        baseline: accepted_level,
        sensitivity: judgement.sensitivity.filter(|_| verdict == Verdict::Pass),
        false_alarm_rate: manifest.false_alarm_rate,
        batches,
        examples: shown,
        scenario: manifest.scenario.clone(),
        label: manifest.label.clone(),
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
        Verdict::Pass if flagged > 0 => {
            format!("Nothing new: known failures cover {flagged} of {rows}")
        }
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
