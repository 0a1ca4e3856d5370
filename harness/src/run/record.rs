//! The device's half of a run: drive every cell, and save its trace.

use super::{BatchFailure, Folder, Manifest};
use crate::backend::{self, Backend, Failure, FailureKind, Output, Setup, Shape};
use crate::drive::{self, Cell, CellId, Driver, Sink};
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

/// The device is released when this returns.
pub fn record(
    job: &backend::Job,
    prompts: &[Tokenised],
    folder: &Folder,
    manifest: &mut Manifest,
    progress: &dyn Progress,
) -> Result<()> {
    let backend::Job { scenario, model, .. } = *job;
    let cells = drive::plan(scenario, prompts);
    manifest.cells = cells.iter().map(|cell| cell.id.clone()).collect();
    folder.save(manifest)?;
    let attempt = backend::build(job, &setup(scenario, model, folder));
    let Some(mut backend) = check_backend(attempt, manifest)? else { return folder.save(manifest) };
    manifest.backend = backend.describe();
    for own in cells.chunk_by(|a, b| a.id.batch == b.id.batch) {
        let shape = drive::shape(own[0].id.batch, &cells);
        let mut skipped = Vec::new();
        let failure = record_batch(backend.as_mut(), &shape, own, folder, &mut skipped, progress)?;
        progress.end();
        if failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Interrupted) {
            return Err(Error::Interrupted);
        }
        crate::interrupt::check()?;
        let batch = Some(shape.batch);
        manifest.failures.extend(failure.map(|failure| BatchFailure { batch, failure }));
        manifest.skipped.extend(skipped);
        manifest.backend = backend.describe();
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
    cells: &[Cell],
    folder: &Folder,
    skipped: &mut Vec<(CellId, String)>,
    progress: &dyn Progress,
) -> Result<Option<Failure>> {
    let mut driver = match backend.open(shape, progress) {
        Ok(session) => Driver::new(session, shape.batch),
        Err(failure) => return Ok(Some(failure)),
    };
    let runnable = cells.iter().filter(|cell| driver.obstacle(cell).is_none());
    progress.begin(&format!("Running batch {}", shape.batch), runnable.map(Cell::steps).sum());
    for cell in cells {
        if let Some(obstacle) = driver.obstacle(cell) {
            skipped.push((cell.id.clone(), obstacle.to_owned()));
            continue;
        }
        let mut sink = TraceSink { writer: Writer::create(&folder.trace(&cell.id))?, error: None };
        match driver.run(cell, &mut sink, progress) {
            Ok(rows) => sink.writer.finish(rows)?,
            Err(failure) => return sink.error.map_or(Ok(Some(failure)), Err),
        }
    }
    Ok(None)
}
