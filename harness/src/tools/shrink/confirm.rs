//! Runs the scenario that was written, from its file, as `logitdiff run` will.

use super::Limits;
use super::case::Case;
use super::trials::{self, Record};
use crate::data::{Manifest, Report, Scenario};
use crate::pipeline::{Device, Folder, JudgeOptions, Run};
use crate::reference::measure::Reference;
use crate::support::{Error, Progress, Result, escape, files, secrets};
use crate::tools::rerun::Failed;

pub struct Confirmed {
    pub scenario: Scenario,
    pub report: Report,
    /// An index into the report's findings.
    pub finding: usize,
    pub note: Option<String>,
}

/// Trials are compiled for the saved run's lengths, but a scenario run alone is compiled for its
/// own. If the fault vanishes then, this falls back to the case from before the rows were
/// shortened.
pub fn smallest(
    failed: &Failed,
    reference: &Reference,
    record: &Record,
    mut folder: Folder,
    limits: Limits,
    progress: &dyn Progress,
) -> Result<Confirmed> {
    let cases = || record.kept.iter().map(|(case, _)| case);
    let (Some(first), Some(last)) = (cases().next(), cases().next_back()) else {
        return Err(gone(&folder));
    };
    let uncut = first.with_batch(last.largest_batch());
    let mut candidates = vec![last, &uncut, first];
    candidates.dedup();
    for (index, case) in candidates.into_iter().enumerate() {
        if index > 0 {
            let out = folder.path().to_owned();
            drop(folder);
            folder = Folder::create(Some(&out), "")?;
        }
        let (scenario, report) = run_case(failed, reference, case, &folder, limits, progress)?;
        let same = report.findings.iter().position(|it| trials::is_same(failed.finding(), it));
        if let Some(finding) = same {
            let note = "A smaller case failed in its trial but not when run alone: the fault \
                depends on the compiled length, or comes and goes.";
            return Ok(Confirmed {
                scenario,
                report,
                finding,
                note: (index > 0).then(|| note.into()),
            });
        }
    }
    Err(gone(&folder))
}

fn gone(folder: &Folder) -> Error {
    Error::inconclusive(
        format!("the case in {} failed in its trial, but not again", folder.path().display()),
        "the fault comes and goes: repeat the run with more --steps, and shrink that",
    )
}

fn run_case(
    failed: &Failed,
    reference: &Reference,
    case: &Case,
    folder: &Folder,
    limits: Limits,
    progress: &dyn Progress,
) -> Result<(Scenario, Report)> {
    let (model, path) = (reference.model, folder.scenario());
    files::write(&path, case.readable(model).to_toml()?.as_bytes())?;
    let path = path.to_string_lossy();
    let mut scenario = Scenario::load(&path)?;
    // The file lacks the credentials that a URL may have had.
    scenario.backend = case.scenario().backend.clone();

    let mut words =
        ["logitdiff", "run", &path, "--backend", failed.kind.name].map(String::from).to_vec();
    words.extend(failed.reference.flags().into_iter().filter(|flag| flag != "--reference=candle"));
    let command = secrets::redact(&escape::shell_command(&words));
    let manifest = Manifest::of(&scenario, failed.kind.name, command);
    let (device, place) =
        (Device::BuiltIn(failed.kind, limits.memory), |_: &_, _: &mut _| Ok(folder.clone()));
    let mut run = Run::record_on(device, scenario.clone(), manifest, None, place, progress)?;
    let report = run.judge(
        &JudgeOptions {
            max_memory: limits.memory,
            goldens: failed.goldens.clone(),
            reference: failed.reference.clone(),
            owner: Some(failed.owner()),
            ..Default::default()
        },
        progress,
    )?;
    folder.drop_traces(&run.manifest);
    Ok((scenario, report))
}
