//! Builds the goldens of a scenario ahead of a run, and accepts a run as a baseline.

use std::collections::BTreeSet;
use std::path::Path;

use super::suite::{self, SuiteManifest};
use super::{Folder, Members, reports};
use crate::data::{Baseline, Manifest, Pass, Request, Verdict, level, plan};
use crate::judge::{self, Policy};
use crate::model::Model;
use crate::reference::golden::{Store, Unusable};
use crate::reference::measure::Reference;
use crate::reference::source::Choice;
use crate::support::{Error, Progress, Result};

/// Gives how many goldens there are, and why some were replaced.
pub fn build(
    members: &Members,
    dir: &Path,
    choice: &Choice,
    memory: Option<u64>,
    progress: &dyn Progress,
) -> Result<(usize, Vec<String>)> {
    let (mut count, mut replaced) = (0, Vec::new());
    for member in &members.all {
        let scenario = &member.scenario;
        let model = Model::load(&scenario.model, scenario.revision.as_deref(), progress)?;
        let prompts = model.tokenise(scenario)?;
        let cells = plan::cells(scenario, &prompts);
        let forced = cells.iter().filter(|cell| cell.id.pass == Pass::Forced);
        let rows: BTreeSet<_> = (forced.flat_map(|cell| &cell.requests))
            .map(|Request { prompt, steps, .. }| {
                ([&prompt.ids[..], &prompt.forced[..steps - 1]].concat(), prompt.ids.len())
            })
            .collect();
        count += rows.len();
        let reference = Reference::new(&model, scenario.recipe(), choice, memory)?;
        let mut reference = reference.with_goldens(Some(dir))?;
        reference.goldens.iter_mut().for_each(|store| store.unusable = Unusable::Replace);
        reference.build_goldens(rows.into_iter().collect(), progress)?;
        replaced.extend(reference.goldens.iter().flat_map(Store::problems));
    }
    progress.end();
    Ok((count, replaced))
}

/// Gives the new baselines, and a sentence on each.
pub fn accept(run: &Path, dir: &Path, replace: bool) -> Result<(Vec<Baseline>, Vec<String>)> {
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
        let new = reviewed(&Folder::open(folder)?)?;
        let old = new.owner.find(dir).or_else(|e| if replace { Ok(None) } else { Err(e) })?;
        let was = old.as_ref().map(|old| format!(" (it was {:.2} on {})", old.level, old.started));
        let change = format!("{:.2} times rounding{}", new.level, was.unwrap_or_default());
        if old.is_some_and(|old| old != new) && !replace {
            return Err(Error::input(
                format!("{} would change an accepted baseline to {change}", folder.display()),
                "add --replace if that is intended",
            ));
        }
        lines.push(format!("Accepted {}: {change}", folder.display()));
        accepted.push(new);
    }
    accepted.iter().try_for_each(|baseline| baseline.save(dir))?;
    Ok((accepted, lines))
}

/// A run that failed only by being held to the old baseline is judged again without it first.
fn reviewed(folder: &Folder) -> Result<Baseline> {
    let report = reports::read(folder)?;
    let manifest = Manifest { label: report.label.clone(), ..folder.manifest()? };
    let (rows, _) = folder.rows(&manifest)?;
    let only_drifted = report.verdict == Verdict::Fail
        && report.errors.is_empty()
        && report.baseline.is_some()
        && report.findings.iter().all(|finding| finding.cause.is_none())
        && judge::flag(&rows, &Policy::new(report.false_alarm_rate, None)).flags.is_empty();
    let is_clean = report.verdict == Verdict::Pass && report.findings.is_empty() || only_drifted;
    match level(&rows) {
        Some(level) if is_clean && manifest.shard.is_none() => Ok(Baseline::new(&manifest, level)),
        _ => Err(Error::input(
            format!("{} cannot be a baseline", folder.path().display()),
            "accept a whole run that compared logits and passed without findings",
        )),
    }
}
