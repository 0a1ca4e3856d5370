//! Asks other programs about the machine, within a time limit.

use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::{child::Group, log::Log};

const TIME_LIMIT: Duration = Duration::from_secs(60);

/// What the program printed on both streams, whatever its exit code.
pub fn output(command: &mut Command) -> std::io::Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    let log = Log::new(file.path());
    let pipe = log.pipe().map_err(std::io::Error::other)?;
    let group = Group::spawn(command.stdin(Stdio::null()).stdout(pipe.try_clone()?).stderr(pipe));
    // The log ends only when our own copies of its pipe are closed too.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    if !matches!(group?.wait(TIME_LIMIT), Ok(Some(_))) {
        return Err(std::io::ErrorKind::TimedOut.into());
    }
    drop(log);
    Ok(String::from_utf8_lossy(&std::fs::read(file.path())?).into_owned())
}

/// The text of a small file under /proc or /sys, unless it is absent or empty.
pub fn system_file(path: impl AsRef<std::path::Path>) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
