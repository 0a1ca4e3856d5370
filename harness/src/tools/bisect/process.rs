//! Runs a command to its end, with its output in a log.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::{Error, Result, child::Group, files, log::Log};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ended {
    Exited(i32),
    Killed,
    TimedOut,
}

impl std::fmt::Display for Ended {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with {code}"),
            Self::Killed => f.write_str("was killed by a signal"),
            Self::TimedOut => f.write_str("ran out of time"),
        }
    }
}

/// A command that has started. Dropping it stops what the command left running.
pub struct Running {
    group: Group,
    _log: Log,
}

/// Appends standard output to `output` and standard error to `log`, which may be one file.
pub fn start(command: &mut Command, output: &Path, log: &Path) -> Result<Running> {
    let own_log = Log::new(log);
    let errors = own_log.pipe()?;
    let output: Stdio = match output == log {
        true => errors.try_clone().map_err(|e| Error::file("write", log, &e))?.into(),
        false => files::append_to(output)?.into(),
    };
    let group = Group::spawn(command.stdin(Stdio::null()).stdout(output).stderr(errors));
    // `command` still holds the pipe's write end, and the log cannot end until that is closed.
    let program = command.stdout(Stdio::null()).stderr(Stdio::null()).get_program().display();
    group.map(|group| Running { group, _log: own_log }).map_err(|e| {
        Error::backend(format!("cannot start {program}: {e}"), "check that it is installed")
    })
}

impl Running {
    pub fn finish(&mut self, limit: Duration) -> Result<Ended> {
        Ok(match self.group.wait(limit)? {
            Some(status) => status.code().map_or(Ended::Killed, Ended::Exited),
            None => Ended::TimedOut,
        })
    }
}

pub fn run(command: &mut Command, output: &Path, log: &Path, limit: Duration) -> Result<Ended> {
    start(command, output, log)?.finish(limit)
}
