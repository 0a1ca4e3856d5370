//! Accepts a reviewed run as the baseline of its set-up, and holds later runs to it.

use std::collections::BTreeMap;
use std::path::Path;

use super::suite::{self, SuiteManifest};
use super::{Folder, reports};
use crate::data::{
    Accepted, Baseline, BatchSummary, Finding, Manifest, Measured, Owner, Pass, ROUNDING, Report,
    Symptom, Verdict, baseline,
};
use crate::diagnose;
use crate::judge::{Judgement, Policy};
use crate::reference::fault::kinds::kv_scale;
use crate::reference::golden;
use crate::reference::measure::Reference;
use crate::support::{Error, Result, escape};

const NEEDS_LABEL: &str = "name the device: judge the run with --label NAME, as later runs must be";

/// Puts the owner's baseline into `policy`. If there is none, returns a note for each baseline that
/// may have been meant for this owner.
pub fn hold(
    policy: &mut Policy,
    owner: &Owner,
    goldens: Option<&Path>,
    reference: Option<&Reference>,
) -> Result<Vec<String>> {
    let dir = goldens.map_or_else(golden::default_dir, Path::to_owned);
    let Some(mut baseline) = owner.find(&dir)? else {
        return Ok(owner
            .of_other_devices(&dir)
            .iter()
            .map(|it| unused(it, owner, goldens))
            .collect());
    };
    let (rows, mut varying_share) =
        (baseline.outputs(&dir, reference.map(|it| it.kind.name()))?, 1.0);
    let has_same_twin = reference.zip(baseline.numerics).is_none_or(|(it, was)| was == it.recipe);
    if let Some(reference) = reference {
        if let Some(candle) = reference.candle() {
            varying_share = diagnose::varying_share(candle, &rows)?;
        }
        // A stored level is a multiple of the twin that measured it, so it does not apply to
        // another twin.
        if !has_same_twin {
            baseline.levels.clear();
        } else {
            policy.accepted_level = Some(baseline.level).filter(|_| baseline.reason.is_none());
        }
    }
    policy.accepted = Some(Accepted { baseline, rows, varying_share, has_same_twin });
    Ok(Vec::new())
}

fn unused(baseline: &Baseline, own: &Owner, goldens: Option<&Path>) -> String {
    let whose = baseline.owner.address.as_deref().unwrap_or("no label, URL or command");
    let key = golden::key(&baseline.owner.path(Path::new("")));
    let dir = goldens.map(|dir| escape::shell_command(&["--goldens", &dir.to_string_lossy()]));
    format!(
        "An acceptance ({}) was not used, since it is tied to {whose}. If it is of this device, \
         {}attach it: logitdiff golden attach {key} RUN{}",
        baseline.reason.as_deref().unwrap_or_default(),
        if own.names_one_device() { "" } else { "judge with --label NAME, and " },
        dir.map_or_else(String::new, |dir| format!(" {dir}")),
    )
}

/// Makes the baseline in `path` apply to the device of `run` too.
pub fn attach(path: &Path, run: &Path, dir: &Path, replace: bool) -> Result<Baseline> {
    let (baseline, folder) = (baseline::read(path)?, Folder::open(run)?);
    let owner = Owner::of(&labelled(&folder, &reports::read(&folder)?)?);
    let run = run.display();
    let (cause, remedy) = if !owner.names_one_device() {
        (format!("{run} has no label, URL or command"), NEEDS_LABEL)
    } else if !owner.of_other_devices(dir).contains(&baseline) {
        let cause =
            format!("that is no unlabelled acceptance of the model, scenario and backend of {run}");
        (cause, "give the key that the run's notes name")
    } else if !replace && owner.find(dir)?.is_some() {
        (format!("the set-up of {run} has a baseline"), "add --replace if that is intended")
    } else {
        return baseline.copy_to(owner, dir);
    };
    Err(Error::input(cause, remedy))
}

/// `judge --label` leaves its label only in the report.
fn labelled(folder: &Folder, report: &Report) -> Result<Manifest> {
    Ok(Manifest { label: report.label.clone(), ..folder.manifest()? })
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
        let (new, owner, _) = reviewed(&Folder::open(folder)?, reason)?;
        let old = owner.find(dir).or_else(|e| if replace { Ok(None) } else { Err(e) })?;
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
    // Every run is checked before any is saved. Each is then read again, since a suite's rows may
    // not fit in memory together.
    for folder in &folders {
        let folder = Folder::open(folder)?;
        let (new, owner, rows) = reviewed(&folder, reason)?;
        new.save(dir, rows, reports::read(&folder)?.reference)?;
        // A baseline that is tied to this address would keep taking precedence over the new one.
        let outranking = owner.find(dir).ok().flatten().filter(|it| it.owner != new.owner);
        outranking.map_or(Ok(()), |it| it.remove(dir))?;
    }
    Ok((accepted, lines))
}

/// Gives the baseline, the set-up of the run, and its rows.
fn reviewed(folder: &Folder, reason: Option<&str>) -> Result<(Baseline, Owner, Vec<Measured>)> {
    let report = reports::read(folder)?;
    let manifest = labelled(folder, &report)?;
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
    // A run that failed only against the old baseline can be accepted without a reason.
    let policy = Policy::new(report.false_alarm_rate, None);
    let is_clean =
        report.findings.iter().all(|it| {
            report.baseline.is_some() && it.cause.as_deref().is_none_or(|it| it == ROUNDING)
        }) && Judgement::new(&rows, &policy).faults.is_empty();
    if let Some(why) = objection(&report, &rows, &policy).filter(|_| !is_clean) {
        return Err(refusal(&why, "fix that first, or list it with --known-failures"));
    } else if !is_clean && reason.is_none() {
        return Err(refusal(
            "its error is above the limit",
            "if the device is healthy all the same, say why with --reason",
        ));
    } else if !is_clean && !Owner::of(&manifest).names_one_device() {
        return Err(refusal("it would loosen the limit for every device of its kind", NEEDS_LABEL));
    }
    let baseline = Baseline::new(&manifest, &rows, reason.filter(|_| !is_clean));
    Ok((
        baseline.ok_or_else(|| refusal("it compared no logits", "accept a run that has them"))?,
        Owner::of(&manifest),
        rows,
    ))
}

/// Why the run's error cannot be rounding. Such a run cannot be accepted for any reason.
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
    let uneven = by_batch.into_iter().find(|(_, rows)| !Judgement::new(rows, policy).is_uniform());
    uneven.map(|(batch, _)| format!("at batch {batch}, some rows have a fault of their own"))
}
