//! Checks that a backend keeps the promises that it declares, by comparing it only with itself.
//!
//! An adapter that mixes up rows or slots would have its device blamed by `run`.

mod checks;
mod probe;

use serde::Serialize;

use self::checks::CHECKS;
pub use self::probe::Sizes;
use self::probe::{Probe, Problem};
use crate::data::{Backend, Failure, FailureKind};
use crate::support::{Error, Progress, Result};

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub failure: Option<Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pass,
    /// The backend does not claim what the check needs.
    Skip,
    Fail,
    /// The backend crashed, hung or could not be opened.
    Error,
}

pub fn run(backend: &mut dyn Backend, sizes: Sizes, progress: &dyn Progress) -> Result<Vec<Check>> {
    let mut results = Vec::new();
    progress.begin("Checking the worker", CHECKS.len() as u64);
    let mut pending = CHECKS.iter().peekable();
    let mut baselines = Vec::new();
    // Checks of one shape share a session, since opening one can mean a compile.
    while let Some(shape) = pending.peek().map(|check| check.shape) {
        let mut probe = (backend.open(shape, &crate::support::Silent))
            .map(|session| Probe::new(session, sizes, &mut baselines));
        while let Some(check) = pending.next_if(|check| check.shape == shape) {
            let outcome = match &mut probe {
                Ok(probe) => probe.attempt(check.run),
                Err(failure) => Err(Problem::Failed(failure.clone())),
            };
            let (status, detail, failure) = match outcome {
                Ok(()) => (Status::Pass, check.promise.to_owned(), None),
                Err(Problem::Unclaimed(need)) => (Status::Skip, format!("needs {need}"), None),
                Err(Problem::Broken(detail)) => (Status::Fail, detail, None),
                Err(Problem::Failed(failure)) => match failure.kind {
                    FailureKind::Interrupted => return Err(Error::Interrupted),
                    FailureKind::Protocol => (Status::Fail, failure.message.clone(), Some(failure)),
                    _ => (Status::Error, failure.message.clone(), Some(failure)),
                },
            };
            // Later checks need a live session, and the first check's rows to compare with.
            let is_fatal = failure.is_some() || (results.is_empty() && status != Status::Pass);
            results.push(Check { name: check.name, status, detail, failure });
            progress.advance(1);
            if is_fatal {
                return Ok(results);
            }
        }
    }
    Ok(results)
}

#[cfg(test)]
mod tests;
