//! The device's half of a run: drive every cell, and save its trace.

use std::path::Path;

use super::{Folder, Run, resume, sweep};
use crate::data::{
    Backend, BatchFailure, Cell, Description, Failure, FailureKind, Manifest, Outcome, Request,
    Scenario, Shape, plan,
};
use crate::device::drive::Driver;
use crate::device::{Kind, sim};
use crate::model::Model;
use crate::reference::decoder::memory;
use crate::reference::measure::Reference;
use crate::reference::source::Choice;
use crate::support::{Error, Progress, Result, files, interrupt};

const NO_SAMPLING: &str = "Sampling: every row here is greedy; `nightly` or --temperature samples";

pub enum Device<'b> {
    /// With the limit of `--max-memory`.
    BuiltIn(Kind, Option<u64>),
    Given(&'b mut dyn Backend),
}

impl Run {
    /// Takes `backend` through `scenario`, and saves what it did in `out`. A run that is there
    /// already moves to `out/earlier`. If the backend breaks, that is part of the result.
    pub fn record(
        scenario: &Scenario,
        backend: &mut dyn Backend,
        out: &Path,
        progress: &dyn Progress,
    ) -> Result<Self> {
        scenario.validate()?;
        let manifest = Manifest::of(scenario, &backend.describe().name, String::new());
        let place = |_: &Scenario, _: &mut Manifest| Folder::create(Some(out), "");
        Self::record_on(Device::Given(backend), scenario.clone(), manifest, None, place, progress)
    }

    /// Runs the manifest's unfinished cells, and releases the device. `place` creates the folder,
    /// and is called only once the scenario is known to be able to start. Any `reference` that will
    /// judge the run is checked first.
    pub(crate) fn record_on(
        mut device: Device,
        mut scenario: Scenario,
        mut manifest: Manifest,
        reference: Option<&Choice>,
        place: impl FnOnce(&Scenario, &mut Manifest) -> Result<Folder>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (kind, memory) = match device {
            Device::BuiltIn(kind, memory) => (Some(kind), memory),
            Device::Given(_) => (None, None),
        };
        if scenario.has_chat() && kind.is_none_or(|kind| kind.name != "openai") {
            let cause = format!("the scenario {} calls a server's chat endpoint", scenario.name);
            return Err(Error::input(cause, "run it with --backend openai"));
        }
        let present =
            started(kind.map_or(Ok(()), |it| it.precheck(&scenario.backend)), &mut manifest)?;
        let load = |()| {
            let revision = scenario.revision.as_deref();
            let model = Model::open(&scenario.model, revision, progress)?;
            let check = |model: &Model| {
                reference.map_or(Ok(()), |it| {
                    Reference::precheck(model, model.recipe(scenario.recipe()), it, memory)
                })
            };
            check(&model)?;
            // Servers and engines in the caller's process load their own weights.
            let reads_weights = kind.is_some_and(|kind| kind.name != "openai");
            if model.has_weights() || !reads_weights && reference.is_none() {
                return Ok(model);
            }
            let model = model.with_weights(revision, progress)?;
            check(&model).map(|()| model)
        };
        let model = present.map(load).transpose()?;
        let mut described = Description::default();
        if let Some(model) = model.as_ref().filter(|_| scenario.awaits_sweep()) {
            let shape = sweep::shape(&scenario, &manifest, model)?;
            let ask = |backend: &mut dyn Backend| sweep::ask(backend, shape.as_ref(), progress);
            described = match &mut device {
                Device::BuiltIn(kind, _) => {
                    sweep::ask_built_in(*kind, &scenario, model, memory, ask)
                }
                Device::Given(backend) => ask(*backend),
            };
            interrupt::check()?;
        }
        if let Some(model) = &model {
            let has_adapter = kind.is_some_and(|kind| kind.name == "neuron");
            sweep::complete(&mut scenario, &mut manifest, model, &described, has_adapter)?;
        }
        let prompts = model.as_ref().map(|model| model.tokenise(&scenario)).transpose()?;
        let mut cells = prompts.as_ref().map_or(Vec::new(), |it| plan::cells(&scenario, it));
        if let Some(model) = &model {
            scenario.sweep.iter().for_each(|_| sweep::note_cost(&cells, progress));
            check_memory(&cells, model, kind == Some(sim::KIND), memory)?;
            (manifest.model, manifest.checkpoint_numerics) = (model.id()?, model.numerics());
            (scenario.model, scenario.revision) =
                (manifest.model.name.clone(), model.revision.clone());
        }
        let mut requests = cells.iter().flat_map(|cell| &cell.requests);
        if model.is_some() && requests.all(|request| request.sampling.is_greedy()) {
            manifest.backend.not_checked.insert(NO_SAMPLING.into());
        }
        let folder = place(&scenario, &mut manifest)?;
        if !folder.has_rows(&manifest) {
            files::write(&folder.scenario(), scenario.to_toml()?.as_bytes())?;
        }
        folder.save(&manifest)?;
        let lengths = plan::shape(0, &cells);
        cells.retain(|Cell { id, .. }| {
            manifest.cells.contains(id) && !manifest.is_skipped(id) && !folder.has(id)
        });
        if let Some(model) = model.as_ref().filter(|_| !cells.is_empty()) {
            let (folder, manifest, vocabulary) = (&folder, &mut manifest, model.config.vocabulary);
            let mut recorder = Recorder { folder, manifest, lengths, vocabulary, progress };
            let is_stand_in = scenario.name.ends_with(Scenario::OF_FAMILY);
            match device {
                Device::Given(backend) => recorder.record(backend, &cells)?,
                Device::BuiltIn(kind, _) => {
                    let setup = model.setup(&scenario, folder.path(), memory);
                    // An engine that lacks a family has not been given bad input.
                    let attempt = kind.connect(setup, model).map_err(|error| match error {
                        Error::Input { cause, remedy } if is_stand_in => {
                            Error::backend(cause, remedy)
                        }
                        error => error,
                    });
                    let backend = started(attempt, recorder.manifest)?;
                    backend.map_or(Ok(()), |mut it| recorder.record(it.as_mut(), &cells))?;
                }
            }
        }
        folder.save(&manifest)?;
        Ok(Self { folder, manifest, model, traces: Vec::new() })
    }
}

/// Notes in `manifest` a backend that cannot start, and passes any other error on.
fn started<T>(attempt: Result<T>, manifest: &mut Manifest) -> Result<Option<T>> {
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
fn check_memory(
    cells: &[Cell],
    model: &Model,
    is_simulated: bool,
    limit: Option<u64>,
) -> Result<()> {
    let length = |request: &Request| request.prompt.ids.len() + request.steps;
    let cached = |cell: &Cell| {
        let requests = cell.requests.iter();
        cell.width * requests.map(length).sum::<usize>().div_ceil(cell.requests.len().max(1))
    };
    let load = memory::Load {
        longest_row: plan::shape(1, cells).longest_row,
        steps: cells.iter().filter(|cell| !cell.is_fallback).map(Cell::steps).sum::<u64>() as usize,
        simulated: cells.iter().map(cached).max().filter(|_| is_simulated).unwrap_or(0),
    };
    model.architecture().map_or(Ok(()), |config| load.check(&config, limit))
}

struct Recorder<'a> {
    folder: &'a Folder,
    manifest: &'a mut Manifest,
    /// Of the whole scenario.
    lengths: Shape,
    vocabulary: usize,
    progress: &'a dyn Progress,
}

impl Recorder<'_> {
    fn record(&mut self, backend: &mut dyn Backend, cells: &[Cell]) -> Result<()> {
        let difference = backend.describe().difference(&self.manifest.backend);
        if let Some(how) = difference.filter(|_| self.folder.has_rows(self.manifest)) {
            return Err(resume::refusal(self.folder.path(), how));
        }
        self.save(backend)?;
        for own in cells.chunk_by(|a, b| a.id.batch == b.id.batch) {
            let failure = self.record_batch(backend, own.iter().collect())?.err();
            self.progress.end();
            if failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Interrupted) {
                return Err(Error::Interrupted);
            }
            interrupt::check()?;
            let batch = Some(own[0].id.batch);
            self.manifest.failures.extend(failure.map(|failure| BatchFailure { batch, failure }));
            self.save(backend)?;
        }
        Ok(())
    }

    fn save(&mut self, backend: &dyn Backend) -> Result<()> {
        let earlier = std::mem::replace(&mut self.manifest.backend, backend.describe());
        self.manifest.backend.numerics = self.manifest.backend.numerics.or(earlier.numerics);
        self.manifest.backend.shows = self.manifest.backend.shows.take().or(earlier.shows);
        self.manifest.backend.not_checked.extend(earlier.not_checked);
        self.folder.save(self.manifest)
    }

    /// A backend failure is recorded as a result. An `Err` is our own, and ends the run.
    fn record_batch(
        &mut self,
        backend: &mut dyn Backend,
        cells: Vec<&Cell>,
    ) -> Result<Outcome<()>> {
        let (batch, forced) = (cells[0].id.batch, cells.iter().all(|cell| cell.is_forced()));
        let mut driver = match backend.open(&Shape { batch, forced, ..self.lengths }, self.progress)
        {
            Ok(session) => Driver::new(session, batch, self.vocabulary),
            Err(failure) => return Ok(Err(failure)),
        };
        let (deferred, cells): (Vec<_>, Vec<_>) =
            cells.into_iter().partition(|cell| !forced && driver.defers(cell));
        let runnable = cells.iter().copied().filter(|cell| driver.obstacle(cell).is_none());
        self.progress.begin(&format!("Running batch {batch}"), runnable.map(Cell::steps).sum());
        for cell in cells {
            let file = (&*self.folder.trace(&cell.id), self.manifest.origin());
            if let Some(obstacle) = driver.obstacle(cell) {
                self.manifest.skipped.push((cell.id.clone(), obstacle.to_owned()));
            } else if let Err(failure) =
                driver.record(cell, file, &mut |_, _| Ok(()), self.progress)?
            {
                if !cell.serving.library || failure.kind == FailureKind::Interrupted {
                    return Ok(Err(failure));
                }
                // Our way of calling the library is as untried as the adapter that it checks.
                let why = format!("the library's own generation call broke: {}", failure.message);
                self.manifest.skipped.push((cell.id.clone(), why));
            }
        }
        drop(driver);
        if deferred.is_empty() { Ok(Ok(())) } else { self.record_batch(backend, deferred) }
    }
}
