//! The generated files under `reports/`, and the README's picture.

use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::shell;

const EXAMPLE_FILES: [&str; 4] = ["report.json", "report.html", "report.md", "junit.xml"];

#[derive(clap::Args)]
pub struct Args {
    /// Also photograph the example for the README, with the `chromium` on PATH
    #[arg(long)]
    picture: bool,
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
    logitdiff("run --backend sim --inject row-stride --out example", 1)?;
    for name in EXAMPLE_FILES {
        let [from, to] = [scratch.path(), &reports].map(|dir| dir.join("example").join(name));
        shell::copy(&from, &to, &[])?;
    }
    if args.picture {
        let mut chromium = Command::new("chromium");
        chromium.args(["--headless", "--disable-gpu", "--disable-background-networking"]);
        chromium.args(["--hide-scrollbars", "--window-size=1280,1500"]);
        chromium.arg(format!("--user-data-dir={}", scratch.path().join("profile").display()));
        // Chromium does not start as root with its sandbox on.
        chromium.args((scratch.path().metadata()?.uid() == 0).then_some("--no-sandbox"));
        shell::run(chromium.args(["--screenshot=docs/report.png", "reports/example/report.html"]))?;
    }
    Ok(())
}
