//! Has the transformers reference match the device's tensors with its own, by value.

use serde::Deserialize;
use serde_json::Value;

use crate::data::Layers;
use crate::data::layers::{Block, BlockError, Location, Outcome, WrongModule};
use crate::model::Model;
use crate::reference::source::{Choice, Kind, Workers};
use crate::support::{Error, Progress, Result};
use crate::tools::rerun::Failed;

#[derive(Deserialize)]
pub struct Comparison {
    outcome: Outcome,
    summary: String,
    /// The layer and the block of the module at fault, and its error over the rounding noise.
    first_bad: Option<(usize, Block, f32)>,
    location: Option<Location>,
    modules: Vec<WrongModule>,
}

pub fn compare(
    failed: &Failed,
    model: &Model,
    memory: Option<u64>,
    request: Value,
    progress: &dyn Progress,
) -> Result<Comparison> {
    if failed.reference.asked() == Some(Kind::Exec) {
        return Err(Error::input(
            "only the transformers reference can match tensors, and this run has the exec reference",
            "give --reference transformers, if that runs the model rightly",
        ));
    }
    // Most engines come with transformers, so their Python serves where no other is named.
    let is_new = failed.report.reference.name != Kind::Transformers.name();
    let spare = failed.scenario.backend.get("python").filter(|_| is_new);
    let choice = Choice {
        reference: Some(Kind::Transformers),
        reference_python: failed.reference.reference_python.clone().or(spare),
        ..failed.reference.clone()
    };
    let workers = Workers::new(model, failed.manifest.numerics(), &choice, memory)?;
    progress.note("Matching the device's tensors with the reference's");
    serde_json::from_value(workers.compare_tensors(request)?).map_err(|e| {
        Error::input(format!("the reference's answer is not valid: {e}"), "report this")
    })
}

impl Comparison {
    /// Modules are finer than blocks, and see the prompt's positions too, so their answer comes first.
    pub fn refine(self, blocks: Layers) -> Layers {
        let Self { outcome, summary, first_bad, location, modules } = self;
        if !outcome.is_placed() && modules.is_empty() && !blocks.blocks.is_empty() {
            return Layers { summary: format!("{} {summary}", blocks.summary), ..blocks };
        }
        let first_bad = first_bad.map(|(layer, block, own)| {
            let measured = blocks.blocks.iter().find(|it| (it.layer, it.block) == (layer, block));
            measured.copied().unwrap_or(BlockError { layer, block, own, total: own })
        });
        Layers { outcome, summary, first_bad, location, modules, ..blocks }
    }
}
