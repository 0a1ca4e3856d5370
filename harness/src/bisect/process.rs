//! Runs a command to its end, with its output in a log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::child::Group;
use crate::error::{Error, Result};
use crate::files;

const TAIL_BYTES: u64 = 4096;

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

pub fn append_to(path: &Path) -> Result<File> {
    files::create_dir(path.parent().unwrap_or(path))?;
    File::options().create(true).append(true).open(path).map_err(|e| Error::file("write", path, &e))
}

/// Appends standard output to `output` and standard error to `log`, which may be one file.
pub fn start(command: &mut Command, output: &Path, log: &Path) -> Result<Group> {
    command.stdin(Stdio::null()).stdout(append_to(output)?).stderr(append_to(log)?);
    Group::spawn(command).map_err(|e| {
        let program = command.get_program().display();
        Error::backend(format!("cannot start {program}: {e}"), "check that it is installed")
    })
}

pub fn finish(group: &mut Group, limit: Duration) -> Result<Ended> {
    Ok(match group.wait(limit)? {
        Some(status) => status.code().map_or(Ended::Killed, Ended::Exited),
        None => Ended::TimedOut,
    })
}

pub fn run(command: &mut Command, output: &Path, log: &Path, limit: Duration) -> Result<Ended> {
    finish(&mut start(command, output, log)?, limit)
}

/// The end of a log; empty if it cannot be read.
pub fn tail(log: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(log).and_then(|mut file| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
        file.take(TAIL_BYTES).read_to_end(&mut bytes)
    });
    String::from_utf8_lossy(&bytes).into_owned()
}
