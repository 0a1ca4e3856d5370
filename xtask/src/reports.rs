//! The generated files under `reports/`, and the history fixture.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::shell;

const EXAMPLE_FILES: [&str; 4] = ["report.json", "report.html", "report.md", "junit.xml"];
const HISTORY: &str = "golden/history-1";
/// Two healthy runs, then two with a fault.
const HISTORY_RUNS: [(&str, i32); 4] = [
    ("--seed 0", 0),
    ("--seed 1", 0),
    ("--seed 1 --inject decode-position", 1),
    ("--seed 2 --inject decode-position", 1),
];

#[derive(clap::Args)]
pub struct Args {
    /// Also run the simulator on the default model for reports/example
    #[arg(long)]
    example: bool,

    /// Also make golden/history-1 again. Do so only while format 1 is the one written
    #[arg(long)]
    history: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (binary, scratch) = (shell::logitdiff()?, tempfile::tempdir()?);
    let logitdiff = |arguments: &str, expected: i32| {
        let mut command = Command::new(&binary);
        command.args(arguments.split(' ')).current_dir(&scratch).stderr(Stdio::inherit());
        let output = command.output()?;
        ensure!(output.status.code() == Some(expected), "{arguments}: {}", output.status);
        Ok(output.stdout)
    };
    let reports = shell::root().join("reports");
    for document in ["report", "diff"] {
        let schema = logitdiff(&format!("schema {document}"), 0)?;
        std::fs::write(reports.join(format!("{document}.schema.json")), schema)?;
    }
    if args.example {
        logitdiff("run --backend sim --inject row-stride --out example", 1)?;
        for name in EXAMPLE_FILES {
            let [from, to] = [scratch.path(), &reports].map(|dir| dir.join("example").join(name));
            shell::copy(&from, &to, &[])?;
        }
    }
    if args.history {
        for (night, (flags, exit)) in HISTORY_RUNS.iter().enumerate() {
            let run = format!("run --backend sim --batch 1,4 --steps 8 {flags} --out run-{night}");
            logitdiff(&run, *exit)?;
            logitdiff(&format!("report run-{night} --history history"), 0)?;
        }
        let fixture = shell::root().join(HISTORY);
        if fixture.exists() {
            std::fs::remove_dir_all(&fixture)?;
        }
        shell::copy(&scratch.path().join("history/series"), &fixture.join("series"), &[])?;
    }
    Ok(())
}
