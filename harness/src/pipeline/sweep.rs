//! Fits a sweep to the model and the backend, and says what it will cost.

use crate::data::{Backend, Cell, Description, Manifest, Scenario, Shape, plan};
use crate::device::Kind;
use crate::model::Model;
use crate::support::{Progress, Result, words};

/// Asks a built-in backend to describe itself, before the run has a folder. A failure to start is
/// ignored here, and reported when the run starts the backend again.
pub fn ask_built_in(
    kind: Kind,
    scenario: &Scenario,
    model: &Model,
    memory: Option<u64>,
    ask: impl FnOnce(&mut dyn Backend) -> Description,
) -> Description {
    let Ok(logs) = tempfile::tempdir() else { return Description::default() };
    let backend = kind.connect(model.setup(scenario, logs.path(), memory), model);
    backend.map(|mut backend| ask(backend.as_mut())).unwrap_or_default()
}

/// Engines know their buckets, chunks and cache only once they are loaded, so one session is opened.
pub fn ask(
    backend: &mut dyn Backend,
    shape: Option<&Shape>,
    progress: &dyn Progress,
) -> Description {
    if let Some(shape) = shape {
        drop(backend.open(shape, progress));
        progress.end();
    }
    backend.describe()
}

/// The shape that the sweep will have at its largest batch size. None for a shard, since all
/// shards must plan alike without each compiling that size.
pub fn shape(scenario: &Scenario, manifest: &Manifest, model: &Model) -> Result<Option<Shape>> {
    let limit = scenario.sweep_limit(&scenario.edges(model.edges(), &Description::default()))?;
    let batch = scenario.batch.iter().copied().max();
    Ok(batch.filter(|_| manifest.shard.is_none_or(|shard| shard.count == 1)).map(|batch| Shape {
        longest_prompt: limit - 1,
        longest_row: limit,
        ..plan::shape(batch, &[])
    }))
}

/// Adds what depends on the model and the backend, and plans the manifest's own batch sizes.
pub fn complete(
    scenario: &mut Scenario,
    manifest: &mut Manifest,
    model: &Model,
    backend: &Description,
    has_adapter: bool,
) -> Result<()> {
    let mut own: Vec<usize> = manifest.cells.iter().map(|cell| cell.batch).collect();
    // Of several shards, the one that has the first planned batch size takes a new one too.
    let is_first = manifest.plan.first().is_some_and(|cell| own.contains(&cell.id.batch));
    own.extend(scenario.add_kv_heads_batch(model.config.kv_heads).filter(|_| is_first));
    scenario.generate_sweep(&scenario.edges(model.edges(), backend))?;
    if has_adapter {
        scenario.add_library_workloads();
    }
    manifest.set_plan(plan::outline(scenario));
    manifest.cells.retain(|cell| own.contains(&cell.batch));
    Ok(())
}

pub fn note_cost(cells: &[Cell], progress: &dyn Progress) {
    let rows = || cells.iter().filter(|cell| !cell.is_fallback).flat_map(|cell| &cell.requests);
    progress.note(&format!(
        "The sweep's budget is {} distinct reference tokens. The device runs {} of up to {} \
         tokens: {} prompt tokens and {} steps in all. A lower --seq-len shortens both.",
        plan::distinct_tokens(cells),
        words::count(rows().count(), "row"),
        plan::shape(1, cells).longest_row,
        rows().map(|row| row.prompt.ids.len()).sum::<usize>(),
        rows().map(|row| row.steps).sum::<usize>(),
    ));
}
