//! Accepts a reviewed run as the baseline of its set-up, and holds later runs to it.

use std::collections::BTreeMap;
use std::path::Path;

use super::suite::{self, SuiteManifest};
use super::{Folder, reports};
use crate::data::{
    Accepted, Baseline, BatchSummary, Finding, Manifest, Measured, Owner, Pass, ROUNDING, Report,
    Symptom, Verdict,
};
use crate::diagnose;
use crate::judge::{self, Policy};
use crate::reference::fault::kinds::kv_scale;
use crate::reference::golden;
use crate::reference::measure::Reference;
use crate::support::{Error, Result};

/// Puts the owner's baseline, if it has one, into `policy`.
pub fn hold(
    policy: &mut Policy,
    owner: &Owner,
    goldens: Option<&Path>,
    reference: Option<&Reference>,
) -> Result<()> {
    let dir = goldens.map_or_else(golden::default_dir, Path::to_owned);
    let Some(mut baseline) = owner.find(&dir)? else { return Ok(()) };
    let (rows, mut varying_share) =
        (baseline.outputs(&dir, reference.map(|it| it.kind.name()))?, 1.0);
    if let Some(reference) = reference {
        if let Some(candle) = reference.candle() {
            varying_share = diagnose::varying_share(candle, &rows)?;
        }
        // Levels are multiples of one twin's error, and say nothing of another's.
        if baseline.numerics.is_some_and(|numerics| numerics != reference.recipe) {
            baseline.levels.clear();
        } else {
            policy.accepted_level = Some(baseline.level).filter(|_| baseline.reason.is_none());
        }
    }
    policy.accepted = Some(Accepted { baseline, rows, varying_share });
    Ok(())
}

/// Gives the new baselines, and a sentence on each.
pub fn accept(
    run: &Path,
    dir: &Path,
    reason: Option<&str>,
    replace: bool,
) -> Result<(Vec<Baseline>, Vec<String>)> {
    let folders = match suite::folder(run) {
        Some(run) => SuiteManifest::read(run)?
            .own_members
            .iter()
            .map(|name| suite::member(run, name))
            .collect(),
        None => vec![run.to_owned()],
    };
    let (mut accepted, mut lines) = (Vec::new(), Vec::new());
    for folder in &folders {
        let (new, _) = reviewed(&Folder::open(folder)?, reason)?;
        let old = new.owner.find(dir).or_else(|e| if replace { Ok(None) } else { Err(e) })?;
        let was = old.as_ref().map(|old| format!(" (it was {:.2} on {})", old.level, old.started));
        let change = format!("{:.2} times rounding{}", new.level, was.unwrap_or_default());
        if old.is_some_and(|old| old != new) && !replace {
            return Err(Error::input(
                format!("{} would change an accepted baseline to {change}", folder.display()),
                "add --replace if that is intended",
            ));
        }
        let quality = new.quality.map_or_else(String::new, |quality| format!("; {quality}"));
        lines.push(format!("Accepted {}: {change}{quality}", folder.display()));
        accepted.push(new);
    }
    // Nothing is saved unless all can be, and a suite's rows may not fit in memory together.
    for folder in &folders {
        let folder = Folder::open(folder)?;
        let (new, rows) = reviewed(&folder, reason)?;
        new.save(dir, rows, reports::read(&folder)?.reference)?;
    }
    Ok((accepted, lines))
}

fn reviewed(folder: &Folder, reason: Option<&str>) -> Result<(Baseline, Vec<Measured>)> {
    let report = reports::read(folder)?;
    let manifest = Manifest { label: report.label.clone(), ..folder.manifest()? };
    let (rows, _) = folder.rows(&manifest)?;
    let refusal = |why: &str, remedy: &str| {
        Error::input(format!("{} cannot be a baseline: {why}", folder.path().display()), remedy)
    };
    if report.comparison.is_some() {
        return Err(refusal("it was judged against a recording", "judge it against a reference"));
    }
    let is_whole = |batch: &BatchSummary| matches!(batch.verdict, Verdict::Pass | Verdict::Fail);
    if manifest.shard.is_some()
        || !manifest.missing_shards.is_empty()
        || !report.errors.is_empty()
        || !report.batches.iter().all(is_whole)
    {
        return Err(refusal("part of it is missing", "accept a whole run"));
    }
    // What failed only by being held to the old baseline needs no reason.
    let policy = Policy::new(report.false_alarm_rate, None);
    let is_clean =
        report.findings.iter().all(|it| {
            report.baseline.is_some() && it.cause.as_deref().is_none_or(|it| it == ROUNDING)
        }) && judge::flag(&rows, &policy).flags.is_empty();
    if let Some(why) = objection(&report, &rows, &policy).filter(|_| !is_clean) {
        return Err(refusal(&why, "fix that first, or list it with --known-failures"));
    } else if !is_clean && reason.is_none() {
        return Err(refusal(
            "its error is above the limit",
            "if the device is healthy all the same, say why with --reason",
        ));
    }
    let baseline = Baseline::new(&manifest, &rows, reason.filter(|_| !is_clean));
    Ok((
        baseline.ok_or_else(|| refusal("it compared no logits", "accept a run that has them"))?,
        rows,
    ))
}

/// Why the run's error is no mere rounding, whatever a person says.
fn objection(report: &Report, rows: &[Measured], policy: &Policy) -> Option<String> {
    let is_rounding = |it: &&Finding| {
        it.cause.as_deref().is_none_or(|cause| {
            cause == ROUNDING || cause == kv_scale::KIND.name && !it.declare.is_empty()
        })
    };
    if let Some(cause) =
        report.findings.iter().find(|it| !is_rounding(it)).and_then(|it| it.cause.as_ref())
    {
        return Some(format!("it has the confirmed fault {cause}"));
    } else if rows.iter().flat_map(|row| &row.steps).any(|step| step.non_finite) {
        return Some("it has NaN or infinite logits".into());
    }
    let free = rows.iter().filter(|row| row.row.pass == Pass::Free).count();
    let flagged = report.findings.iter().flat_map(|it| &it.rows);
    let degenerate = flagged
        .filter(|row| {
            matches!(row.symptom, Some(Symptom::Gibberish | Symptom::Repetition | Symptom::Empty))
        })
        .count();
    if 3 * degenerate > free || report.quality.is_some_and(|it| it.top1_agreement < 0.3) {
        return Some("its text degenerates".into());
    }
    let mut by_batch: BTreeMap<usize, Vec<Measured>> = BTreeMap::new();
    rows.iter().for_each(|row| by_batch.entry(row.row.batch).or_default().push(row.clone()));
    let uneven = by_batch.into_iter().find(|(_, rows)| !judge::is_uniform(rows, policy));
    uneven.map(|(batch, _)| format!("at batch {batch}, some rows have a fault of their own"))
}
