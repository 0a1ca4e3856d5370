//! Finds the compiler's own complaint, which a long traceback pushes out of the log's tail.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::data::{Failure, FailureKind};
use crate::support::log::{KEPT_BYTES, end_of};

const LONGEST_MESSAGE: usize = 500;

/// From the most telling to the least: a labelled message, a coded one, any error of the compiler.
static COMPLAINTS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    [
        r"Error message: +(\S.*)",
        r"(\[(?:NCC_)?[A-Z]{1,5}\d{3}\] +\S.*)",
        r"ERROR.*neuronx-cc\]?:? +(\w.*)",
    ]
    .iter()
    .flat_map(|pattern| Regex::new(pattern))
    .collect()
});

/// Puts the compiler's words, if the log has any, in front of a compile failure's message.
pub fn explain(mut failure: Failure, run_dir: &Path) -> Failure {
    if failure.kind != FailureKind::Compile {
        return failure;
    }
    let log = failure.log.as_ref().and_then(|log| end_of(&run_dir.join(log), 0, KEPT_BYTES).ok());
    if let Some(complaint) = log.and_then(|end| complaint(&String::from_utf8_lossy(&end))) {
        if complaint.starts_with("[F137]") {
            failure.kind = FailureKind::OutOfMemory;
            failure.remedy = Some("add swap, use a larger instance, or lower --seq-len".into());
        }
        if !failure.message.contains(&complaint) {
            failure.message = format!("neuronx-cc: {complaint} ({})", failure.message);
        }
    }
    failure
}

fn complaint(log: &str) -> Option<String> {
    let lines = || log.lines().filter(|line| !line.to_ascii_lowercase().contains("warning"));
    let found = COMPLAINTS.iter().find_map(|pattern| lines().find_map(|l| pattern.captures(l)))?;
    Some(found[1].trim_end().chars().take(LONGEST_MESSAGE).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explained(log: &str) -> Failure {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("log"), log.to_owned() + &"  File x\n".repeat(99)).unwrap();
        let failure = Failure::new(FailureKind::Compile, "exit status 70");
        explain(Failure { log: Some("log".into()), ..failure }, dir.path())
    }

    #[test]
    fn the_labelled_message_beats_the_banner() {
        let log = "ERROR 29 [neuronx-cc]:  An Internal Compiler Error has occurred\n\
            ERROR 29 [neuronx-cc]: Error message:  too many values\n";
        assert_eq!(explained(log).message, "neuronx-cc: too many values (exit status 70)");
    }

    #[test]
    fn a_coded_error_is_found_and_a_coded_warning_is_not() {
        let log = "Warning: [NCC_WVRF001] slow\n2025 [TEN404] Internal tensorizer error\n";
        assert!(explained(log).message.starts_with("neuronx-cc: [TEN404] Internal"));
        assert_eq!(explained("").message, "exit status 70");
    }

    #[test]
    fn a_killed_compiler_ran_out_of_memory() {
        let failure = explained("[F137] neuronx-cc was forcibly killed\n");
        assert_eq!(failure.kind, FailureKind::OutOfMemory);
    }
}
