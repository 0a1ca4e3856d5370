//! `logitdiff layers`.

use super::console::{self, Console};
use super::{Exit, rerun};
use crate::data::layers::Outcome;
use crate::pipeline;
use crate::reference::measure::Reference;
use crate::support::{Progress, Result, escape, files};
use crate::tools::layers;
use crate::tools::rerun::Device;

pub const EXIT_CODES: &str = "Exit codes: 0 the fault is placed, 2 bad usage or input, \
    3 the backend is missing or broke, 4 the fault is gone or in no one block";

pub fn run(args: &rerun::Args) -> Result<Exit> {
    let progress = Console::default();
    let failed = args.open()?;
    layers::precheck(&failed)?;
    let model = failed.model(args.model.as_deref(), &progress)?;
    let reference =
        Reference::new(&model, failed.manifest.numerics(), &failed.reference, args.max_memory)?;
    let logs = failed.folder.path().join("logs/layers");
    let mut device = Device::start(&failed, &model, args.max_memory, &logs, &progress)?;
    let found = layers::find(&failed, &reference, &mut device, &progress)?;
    progress.end();

    let saved = escape::terminal_line(&failed.folder.path().to_string_lossy());
    console::print(&if args.json { files::to_json(&found)? } else { found.to_text() });
    pipeline::add_layers(&failed.folder, failed.report.clone(), found.clone())?;
    progress.note(&format!("Added to the reports in {saved}"));
    let is_placed = matches!(found.outcome, Outcome::Found | Outcome::AfterLayers);
    Ok(if is_placed { Exit::Pass } else { Exit::Inconclusive })
}
