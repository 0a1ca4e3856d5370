//! The device's half of a run: drive every cell, and save its trace.

use super::{BatchFailure, Folder, Manifest};
use crate::backend::{self, Backend, Failure, FailureKind, Kind, Output, Setup, Shape};
use crate::decoder::memory;
use crate::drive::{self, Cell, Driver, Sink};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::progress::Progress;
use crate::scenario::{Scenario, Tokenised};
use crate::trace::file::Writer;

/// Keeps our own write errors apart from the backend's failures.
struct TraceSink {
    writer: Writer,
    error: Option<Error>,
}

impl Sink for TraceSink {
    fn push(&mut self, row: usize, output: &Output) -> Result<()> {
        self.writer.push(row, &output.scores).map_err(|error| {
            self.error = Some(error);
            Error::Interrupted
        })
    }
}

/// Notes in `manifest` a backend that cannot start, and passes any other error on.
pub fn check_backend<T>(attempt: Result<T>, manifest: &mut Manifest) -> Result<Option<T>> {
    match attempt {
        Err(error @ Error::Backend { .. }) => {
            let failure = Failure { kind: FailureKind::Missing, ..error.into() };
            manifest.failures.push(BatchFailure { batch: None, failure });
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Refuses a job that needs more than `--max-memory`, before any of it is done.
pub fn check_memory(job: &backend::Job, prompts: &[Tokenised]) -> Result<()> {
    let cells = drive::plan(job.scenario, prompts);
    let length = |request: &drive::Request| request.prompt.ids.len() + request.steps;
    let cached = |cell: &Cell| {
        let requests = cell.requests.iter();
        cell.width * requests.map(length).sum::<usize>().div_ceil(cell.requests.len().max(1))
    };
    let load = memory::Load {
        longest_row: drive::shape(1, &cells).longest_row,
        steps: cells.iter().map(Cell::steps).sum::<u64>() as usize,
        simulated: cells.iter().map(cached).max().filter(|_| job.kind == Kind::Sim).unwrap_or(0),
    };
    load.check(&job.model.config, job.memory)
}

/// Runs the manifest's cells that are not done yet, or with none listed, all of the scenario's.
/// The device is released when this returns.
pub fn record(
    job: &backend::Job,
    prompts: &[Tokenised],
    folder: &Folder,
    manifest: &mut Manifest,
    progress: &dyn Progress,
) -> Result<()> {
    let backend::Job { scenario, model, .. } = *job;
    let mut cells = drive::plan(scenario, prompts);
    let lengths = drive::shape(0, &cells);
    if manifest.cells.is_empty() {
        manifest.set_plan(drive::outline(scenario));
    }
    folder.save(manifest)?;
    cells.retain(|Cell { id, .. }| {
        manifest.cells.contains(id) && !manifest.is_skipped(id) && !folder.has(id)
    });
    if cells.is_empty() {
        return Ok(());
    }
    let attempt = backend::build(job, &setup(scenario, model, folder));
    let Some(mut backend) = check_backend(attempt, manifest)? else { return folder.save(manifest) };
    let now = backend.describe();
    if let Some(how) = now.difference(&manifest.backend).filter(|_| folder.has_rows(manifest)) {
        return Err(super::resume::refusal(folder.path(), how));
    }
    let left_out = manifest.backend.not_checked.clone();
    let describe = |backend: &dyn Backend| {
        let mut description = backend.describe();
        description.not_checked.extend(left_out.iter().cloned());
        description
    };
    manifest.backend = describe(backend.as_ref());
    folder.save(manifest)?;
    for own in cells.chunk_by(|a, b| a.id.batch == b.id.batch) {
        let forced = own.iter().all(Cell::is_forced);
        let shape = Shape { batch: own[0].id.batch, forced, ..lengths.clone() };
        let (own, vocabulary) = (own.iter().collect(), model.config.vocabulary);
        let failure =
            record_batch(backend.as_mut(), &shape, vocabulary, own, folder, manifest, progress)?;
        progress.end();
        if failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Interrupted) {
            return Err(Error::Interrupted);
        }
        crate::interrupt::check()?;
        let batch = Some(shape.batch);
        manifest.failures.extend(failure.map(|failure| BatchFailure { batch, failure }));
        manifest.backend = describe(backend.as_ref());
        folder.save(manifest)?;
    }
    Ok(())
}

pub fn setup(scenario: &Scenario, model: &Model, folder: &Folder) -> Setup {
    Setup {
        model: model.name.clone(),
        revision: model.revision.clone(),
        model_dir: model.dir.clone(),
        vocabulary: model.config.vocabulary,
        context: model.config.context,
        weight_bytes: model.weight_bytes(),
        recipe: scenario.recipe(),
        run_dir: folder.path().to_owned(),
        options: scenario.backend.clone(),
    }
}

/// A failure of the backend is a result. An error is ours, and ends the run.
fn record_batch(
    backend: &mut dyn Backend,
    shape: &Shape,
    vocabulary: usize,
    cells: Vec<&Cell>,
    folder: &Folder,
    manifest: &mut Manifest,
    progress: &dyn Progress,
) -> Result<Option<Failure>> {
    let mut driver = match backend.open(shape, progress) {
        Ok(session) => Driver::new(session, shape.batch, vocabulary),
        Err(failure) => return Ok(Some(failure)),
    };
    let (deferred, cells): (Vec<_>, Vec<_>) =
        cells.into_iter().partition(|cell| !shape.forced && driver.defers(cell));
    let runnable = cells.iter().copied().filter(|cell| driver.obstacle(cell).is_none());
    progress.begin(&format!("Running batch {}", shape.batch), runnable.map(Cell::steps).sum());
    for cell in cells {
        if let Some(obstacle) = driver.obstacle(cell) {
            manifest.skipped.push((cell.id.clone(), obstacle.to_owned()));
            continue;
        }
        let mut sink = TraceSink { writer: Writer::create(&folder.trace(&cell.id))?, error: None };
        match driver.run(cell, &mut sink, progress) {
            Ok(rows) => sink.writer.finish(rows, manifest.origin())?,
            Err(failure) => return sink.error.map_or(Ok(Some(failure)), Err),
        }
    }
    if deferred.is_empty() {
        return Ok(None);
    }
    drop(driver);
    progress.end();
    let shape = Shape { forced: true, ..shape.clone() };
    record_batch(backend, &shape, vocabulary, deferred, folder, manifest, progress)
}
