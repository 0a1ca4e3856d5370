//! The published versions of a Python package.

use std::time::Duration;

use super::environment::{self, Indexes};
use super::process::{self, Ended};
use crate::device::releases::version;
use crate::support::{Error, Progress, Result, files};

/// `oldest`, `newest` and the releases between them, in order.
///
/// Each step asks uv for the newest release below the last one found. That way uv's configuration
/// and credentials apply, and yanked releases are left out, as they are on install.
pub fn between(
    package: &str,
    [oldest, newest]: [&str; 2],
    python: &str,
    indexes: &Indexes,
    progress: &dyn Progress,
) -> Result<Vec<String>> {
    progress.begin(&format!("Listing the releases of {package}"), 0);
    let mut versions = vec![newest.to_owned()];
    let mut above = newest.to_owned();
    while let Some(found) = newest_of(&format!("{package}>{oldest},<{above}"), python, indexes)? {
        if !version::compare(&found, &above).is_lt() {
            break;
        }
        versions.push(found.clone());
        above = found;
    }
    versions.push(oldest.to_owned());
    versions.reverse();
    progress.end();
    Ok(versions)
}

fn newest_of(requirement: &str, python: &str, indexes: &Indexes) -> Result<Option<String>> {
    let scratch =
        tempfile::tempdir().map_err(|e| Error::file("write", &std::env::temp_dir(), &e))?;
    let [input, output, log] = ["in.txt", "out.txt", "log"].map(|name| scratch.path().join(name));
    files::write(&input, requirement.as_bytes())?;
    let mut command = environment::uv(&["pip", "compile", "--no-deps", "--no-header"]);
    command.args(["--no-annotate", "--prerelease=disallow", "--python", python]);
    command.args(indexes.arguments()).arg(&input);
    let ended = process::run(&mut command, &output, &log, Duration::MAX)?;
    let complaint = crate::support::log::tail(&log, 0);
    if ended == Ended::Exited(0) {
        let pin = crate::support::log::tail(&output, 0);
        Ok(pin
            .split_once("==")
            .and_then(|(_, rest)| rest.split_whitespace().next())
            .map(Into::into))
    } else if complaint.contains("No solution found") {
        Ok(None)
    } else {
        Err(Error::backend(
            format!("uv cannot list {requirement}:\n{}", complaint.trim()),
            "check the index, or name the versions with --versions",
        ))
    }
}
