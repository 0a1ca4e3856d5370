//! A backend and the reference side by side, for runs that are measured but not saved.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Failed;
use crate::data::{
    Backend, Cell, Failure, FailureKind, Measured, Origin, Outcome, Shape, trace_file,
};
use crate::device::drive::{Driver, Watcher};
use crate::model::Model;
use crate::reference::measure::Reference;
use crate::support::{Error, Progress, Result, files, interrupt};

pub struct Device<'m> {
    backend: Box<dyn Backend + 'm>,
    /// A folder under the run's `logs`, for the backend's logs and for traces until they are
    /// measured.
    dir: PathBuf,
    vocabulary: usize,
    /// By row of a measured cell: how many of its outputs should carry tensors.
    pub tensor_steps: BTreeMap<usize, usize>,
}

impl<'m> Device<'m> {
    /// Warns if the software differs from the saved run's, since the fault may then be gone.
    pub fn start(
        failed: &'m Failed,
        model: &'m Model,
        memory: Option<u64>,
        dir: &Path,
        progress: &dyn Progress,
    ) -> Result<Self> {
        files::create_dir(dir)?;
        let Failed { scenario, kind, manifest, .. } = failed;
        let backend = kind.connect(model.setup(scenario, dir, memory), model)?;
        for (name, now) in backend.describe().versions {
            let then = manifest.backend.versions.get(&name);
            if let Some(then) =
                then.filter(|then| !crate::device::releases::version::same(then, &now))
            {
                progress.note(&format!("The run had {name} {then}, and this has {now}"));
            }
        }
        Ok(Self {
            backend,
            dir: dir.to_owned(),
            vocabulary: model.config.vocabulary,
            tensor_steps: BTreeMap::new(),
        })
    }

    /// Runs `history` and then `cells` in a new session, and measures the rows of `cells`.
    pub fn run(
        &mut self,
        reference: &Reference,
        shape: &Shape,
        [history, cells]: [&[Cell]; 2],
        watcher: Watcher,
        progress: &dyn Progress,
    ) -> Result<Outcome<Vec<Measured>>> {
        let scratch = tempfile::Builder::new().prefix(files::PARTIAL_PREFIX).tempdir_in(&self.dir);
        let scratch = scratch.map_err(|e| Error::file("write in", &self.dir, &e))?;
        let recorded = self.record(shape, [history, cells], scratch.path(), watcher, progress)?;
        interrupt::check()?;
        let paths = match recorded {
            Ok(paths) => paths,
            Err(failure) if failure.kind == FailureKind::Interrupted => return Err(failure.into()),
            Err(failure) => return Ok(Err(failure)),
        };
        let mut traces =
            paths.iter().map(|path| Ok(trace_file::open(path)?.0)).collect::<Result<Vec<_>>>()?;
        reference.retokenize(&mut traces, progress)?;
        progress.begin("Scoring on the reference", reference.work(&traces));
        Ok(Ok(reference.measure(&traces, progress)?.concat()))
    }

    /// The device is released when this returns.
    fn record(
        &mut self,
        shape: &Shape,
        [history, cells]: [&[Cell]; 2],
        scratch: &Path,
        watcher: Watcher,
        progress: &dyn Progress,
    ) -> Result<Outcome<Vec<PathBuf>>> {
        let shape = &Shape { forced: cells.iter().any(Cell::is_forced), ..shape.clone() };
        let mut driver = match self.backend.open(shape, progress) {
            Ok(session) if shape.hidden_states && session.capabilities().shown().is_empty() => {
                return Ok(Err(Failure::with_remedy(
                    FailureKind::Missing,
                    "the backend shows no tensors and no hidden states for this model",
                    "narrow the finding down with `logitdiff shrink` or `logitdiff bisect`",
                )));
            }
            Ok(session) => Driver::new(session, shape.batch, self.vocabulary),
            Err(failure) => return Ok(Err(failure)),
        };
        let steps = history.iter().chain(cells).map(Cell::steps).sum();
        progress.begin(&format!("Running batch {}", shape.batch), steps);
        let mut paths = Vec::new();
        for (index, cell) in history.iter().chain(cells).enumerate() {
            if driver.obstacle(cell).is_some() {
                continue;
            }
            if index >= history.len() {
                driver.tensor_steps.clone_from(&self.tensor_steps);
            }
            let path = scratch.join(index.to_string());
            let outcome = match index < history.len() {
                true => driver.run(cell, &mut |_, _| Ok(()), progress).map(drop),
                false => driver.record(cell, (&path, Origin::default()), watcher, progress)?,
            };
            if let Err(failure) = outcome {
                return Ok(Err(failure));
            }
            paths.extend((index >= history.len()).then_some(path));
        }
        Ok(Ok(paths))
    }

    /// The error for a backend failure that ends the whole command.
    pub fn broke(&self, failure: Failure) -> Error {
        let log = failure.log.map(|log| format!("see {}", self.dir.join(log).display()));
        let remedy = failure.remedy.or(log).unwrap_or_else(|| "repeat the run first".into());
        Error::backend(failure.message, remedy)
    }
}

impl Drop for Device<'_> {
    /// Removes the folder if the backend wrote no log. `remove_dir` leaves any other folder alone.
    fn drop(&mut self) {
        for dir in self.dir.join("logs").ancestors().take(3) {
            let _ = std::fs::remove_dir(dir);
        }
    }
}
