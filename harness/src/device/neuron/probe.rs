//! Asks other programs about the machine, within a time limit.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::child::Group;

const TIME_LIMIT: Duration = Duration::from_secs(60);
const OUTPUT_LIMIT: u64 = 4 << 20;

/// What the program printed on both streams, whatever its exit code.
pub fn output(command: &mut Command) -> std::io::Result<String> {
    let mut file = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?);
    if !matches!(Group::spawn(command)?.wait(TIME_LIMIT), Ok(Some(_))) {
        return Err(std::io::ErrorKind::TimedOut.into());
    }
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(OUTPUT_LIMIT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The text of a small file under /proc or /sys, unless it is absent or empty.
pub fn system_file(path: impl AsRef<std::path::Path>) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
