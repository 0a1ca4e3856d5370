//! Reduces a finding to the smallest scenario that still shows it.

mod answer;
mod bug_report;
mod case;
mod confirm;
pub(super) mod search;
mod strategy;
mod trials;

use std::path::Path;

use self::answer::{Answer, Size};
use self::case::Case;
pub use self::trials::Limits;
use self::trials::{Record, Trials};
use crate::device::neuron;
use crate::model::Model;
use crate::pipeline::Folder;
use crate::reference::measure::Reference;
use crate::support::{Error, Progress, Result, files};
use crate::tools::rerun::{Device, Failed};

const ANSWER: &str = "shrink.json";
const BUG_REPORT: &str = "bug-report.md";

/// Leaves in `out` a saved run of the smallest case, with a bug report.
pub fn run(
    failed: &Failed,
    model: &Model,
    out: &Path,
    limits: Limits,
    progress: &dyn Progress,
) -> Result<Answer> {
    if out.canonicalize().is_ok_and(|out| failed.folder.path().canonicalize().ok() == Some(out)) {
        return Err(Error::input("--out is the run itself", "choose another folder"));
    }
    let prompts = model.tokenise(&failed.scenario)?;
    let source = model.id()?;
    let whole = Case::new(&failed.scenario, &prompts).changed(|scenario| {
        scenario.name = "shrunk".into();
        scenario.description = format!("The smallest case found in {}", failed.manifest.scenario);
        (scenario.model, scenario.revision) = (source.name, source.revision);
        // Keep the saved `seq_len`: a shorter graph would cost a compile, and might not have the
        // fault.
        let compiled = failed.manifest.backend.facts.get("seq_len");
        let compiled =
            compiled.filter(|_| failed.kind == neuron::KIND).and_then(|n| n.parse().ok());
        scenario.backend.set("seq_len", scenario.backend.get::<usize>("seq_len").or(compiled));
    });
    let reference =
        Reference::new(model, failed.manifest.numerics(), &failed.reference, limits.memory)?;
    let folder = Folder::create(Some(out), "")?;
    for stale in [ANSWER, BUG_REPORT] {
        let _ = std::fs::remove_file(out.join(stale));
    }
    let mut trials = Trials {
        failed,
        reference: &reference,
        device: Device::start(failed, model, limits.memory, &out.join("logs/trials"), progress)?,
        limits,
        progress,
        shape: failed.shape(1, &prompts),
        draft: folder.scenario(),
        policy: failed.policy(&reference)?,
        record: Record::default(),
    };
    let searched = trials.shrink(&whole);
    let Trials { record, device, .. } = trials;
    drop(device);
    if matches!(searched, Err(Error::Interrupted)) && !record.kept.is_empty() {
        progress.note(&format!("The smallest case so far is {}", folder.scenario().display()));
    }
    searched?;

    let scenario = folder.scenario();
    let confirmed = confirm::smallest(failed, &reference, &record, folder, limits, progress)?;
    let mut notes: Vec<String> = (record.limited_by.iter())
        .map(|flag| format!("The search stopped at {flag}, so a smaller case may exist."))
        .collect();
    notes.extend(confirmed.note.clone());
    let after = Size::of(&confirmed.scenario, model)?;
    files::write(
        &out.join(BUG_REPORT),
        bug_report::render(failed, &confirmed, &after)?.as_bytes(),
    )?;
    let answer = Answer {
        schema: 1,
        before: Size::of(&failed.scenario, model)?,
        after,
        finding: confirmed.report.findings[confirmed.finding].clone(),
        trials: record.trials,
        new_batch_sizes: record.compiled.into_iter().collect(),
        notes,
        scenario,
        bug_report: out.join(BUG_REPORT),
        command: confirmed.report.command,
    };
    files::write_json(&out.join(ANSWER), &answer).map(|()| answer)
}
