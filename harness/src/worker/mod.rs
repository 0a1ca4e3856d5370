//! A child process that speaks the worker protocol.

mod bundle;
mod idle;
mod launch;
mod process;
mod scorer;
mod wire;

pub use idle::KeepIdle;
pub use launch::Launch;
pub use scorer::{RowScores, Scorer};
pub use wire::{Query, QueryRow};

use self::idle::Lease;
use self::wire::{Described, Message, Request};
use crate::data::{
    Admission, Backend, Capabilities, Description, Failure, FailureKind, Feed, Outcome, Output,
    Session, Setup, Shape,
};
use crate::support::{Error, Progress, Result, Silent};

/// Unless the launch is reusable, each session is a new process, so that a crash or a held device
/// ends with it.
pub struct Worker {
    /// A change applies from the next session on.
    pub launch: Launch,
    /// What the worker has said of itself so far.
    pub described: Described,
    setup: Setup,
}

impl Worker {
    /// Runs the worker once without a session, to learn its versions and that it can run.
    pub fn start(launch: Launch, setup: &Setup) -> Result<Self> {
        let mut setup = setup.clone();
        setup.model_dir = std::path::absolute(&setup.model_dir).unwrap_or(setup.model_dir);
        let mut worker = Self { launch, described: Described::default(), setup };
        let process = Lease::start(&worker.launch, &worker.setup, "start")
            .map_err(|failure| worker.unusable(failure))?;
        worker.described = process.described.clone();
        Ok(worker)
    }

    fn unusable(&self, failure: Failure) -> Error {
        let Failure { kind, mut message, remedy, log_tail, log } = failure;
        if kind == FailureKind::Interrupted {
            return Error::Interrupted;
        }
        // A worker that says what is missing has said it all.
        let explained = kind == FailureKind::Missing && remedy.is_some();
        if let (Some(tail), Some(log), false) = (log_tail, log, explained) {
            message += &format!("\nThe end of {}:\n{tail}", self.setup.run_dir.join(log).display());
        }
        let check = || format!("check that {} is the right program", self.launch.program.display());
        Error::backend(message, remedy.unwrap_or_else(check))
    }
}

/// The `details` that a worker gives at its start, for a job that needs no model.
pub fn ask(launch: &Launch) -> Outcome<serde_json::Map<String, serde_json::Value>> {
    let logs = tempfile::tempdir().map_err(|e| Failure::new(FailureKind::Missing, e))?;
    ask_with(launch, &Setup::without_model(logs.path()))
}

/// The same, for a job on the model of `setup`.
pub fn ask_with(
    launch: &Launch,
    setup: &Setup,
) -> Outcome<serde_json::Map<String, serde_json::Value>> {
    let mut process = Lease::start(launch, setup, "start")?;
    Ok(std::mem::take(&mut process.described.details))
}

impl Drop for Worker {
    fn drop(&mut self) {
        idle::unload(&self.launch);
    }
}

impl Backend for Worker {
    fn describe(&self) -> Description {
        let Described { versions, facts, numerics, not_checked, shows, .. } =
            self.described.clone();
        Description {
            name: self.launch.name.clone(),
            versions,
            facts,
            numerics,
            not_checked,
            shows,
        }
    }

    fn open(&mut self, shape: &Shape, progress: &dyn Progress) -> Outcome<Box<dyn Session + '_>> {
        let mut process =
            Lease::start(&self.launch, &self.setup, &format!("batch-{}", shape.batch))?;
        let reply = process.call(&Request::Open(shape), progress);
        self.described.extend(std::mem::take(&mut process.described));
        let Message::Opened { capabilities } = reply?.message else {
            return Err(process.violation("did not answer `open` with `opened`"));
        };
        self.described.shows.get_or_insert_default().extend(capabilities.shown());
        let Setup { vocabulary, context, .. } = self.setup;
        // A compiled length may be rounded up past the model's context.
        let most_padding = (2 * context).max(self.setup.options.get("seq_len").unwrap_or(0));
        let described = &mut self.described;
        Ok(Box::new(WorkerSession { process, described, capabilities, vocabulary, most_padding }))
    }
}

struct WorkerSession<'w> {
    process: Lease,
    described: &'w mut Described,
    capabilities: Capabilities,
    vocabulary: usize,
    most_padding: usize,
}

impl Drop for WorkerSession<'_> {
    fn drop(&mut self) {
        self.described.extend(std::mem::take(&mut self.process.described));
    }
}

impl WorkerSession<'_> {
    fn outputs(&mut self, request: &Request, count: usize) -> Outcome<Vec<Output>> {
        let outputs = self.process.outputs(request, count, self.vocabulary)?;
        let paddings = outputs.iter().filter_map(|output| output.padding);
        match paddings.map(|padding| padding.left.saturating_add(padding.right)).max() {
            Some(tokens) if tokens > self.most_padding => Err(self.process.violation(&format!(
                "claims a `padding` of {tokens} tokens, past the limit of {}",
                self.most_padding
            ))),
            _ => Ok(outputs),
        }
    }
}

impl Session for WorkerSession<'_> {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn admit(&mut self, rows: &[Admission]) -> Outcome<Vec<Output>> {
        self.outputs(&Request::Admit { rows }, rows.len())
    }

    fn step(&mut self, feeds: &[Feed]) -> Outcome<Vec<Output>> {
        self.outputs(&Request::Step { feeds }, feeds.len())
    }

    fn release(&mut self, slots: &[usize]) -> Outcome<Vec<Option<String>>> {
        match self.process.call(&Request::Release { slots }, &Silent)?.message {
            Message::Released { texts: None } => Ok(vec![None; slots.len()]),
            Message::Released { texts: Some(texts) } if texts.len() == slots.len() => Ok(texts),
            _ => {
                Err(self.process.violation("did not answer `release` with one text for each slot"))
            }
        }
    }
}

#[cfg(test)]
mod tests;
