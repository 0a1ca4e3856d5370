//! The generated files under `reports/`.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::shell;

const EXAMPLE_FILES: [&str; 4] = ["report.json", "report.html", "report.md", "junit.xml"];

#[derive(clap::Args)]
pub struct Args {
    /// Also run the simulator on the default model for reports/example
    #[arg(long)]
    example: bool,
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
    Ok(())
}
