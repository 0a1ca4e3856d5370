//! Writes one of each stored format, for tests to open in every later release.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell;

const SCENARIO: &str = r#"batch = [2]
steps = 8

[[workloads]]
passes = ["forced"]

[[prompts]]
text = "One of my fondest memory is"

[[prompts]]
text = "Plants need sunlight because"
"#;

#[derive(clap::Args)]
pub struct Args {
    /// A new folder, such as golden/format-2. Released fixtures are never written again
    out: std::path::PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(!args.out.exists(), "{} exists", args.out.display());
    let (binary, scratch) = (shell::logitdiff()?, tempfile::tempdir()?);
    let home = scratch.path().canonicalize()?;
    std::fs::write(home.join("pair.toml"), SCENARIO)?;
    std::fs::write(home.join("suite.toml"), "[[runs]]\nscenarios = ['pair.toml']")?;
    std::fs::create_dir(home.join("out"))?;
    // Hub ids in an offline cache keep this machine's paths out of the files.
    let commit = "0".repeat(40);
    let snapshot = |name: &str| -> Result<String> {
        let repository = format!("hub/models--example--{name}");
        std::fs::create_dir_all(home.join(&repository).join("refs"))?;
        std::fs::write(home.join(&repository).join("refs/main"), &commit)?;
        Ok(format!("{repository}/snapshots/{commit}"))
    };
    let (tiny, kept) = ("--model example/tiny", "--goldens out/goldens");
    let sim = format!("--backend sim {tiny}");
    let run = |arguments: &str, code| {
        let mut command = Command::new(&binary);
        command.args(arguments.split(' ')).current_dir(&home).env("XDG_CACHE_HOME", &home);
        command.env("HF_HUB_CACHE", home.join("hub")).env("HF_HUB_OFFLINE", "1");
        ensure!(command.status()?.code() == Some(code), "`{arguments}` did not exit {code}");
        Ok(())
    };
    for (arguments, code) in [
        (format!("tiny-model {} --seed 1", snapshot("tiny")?), 0),
        (format!("tiny-model {} --seed 1 --family mixtral", snapshot("experts")?), 0),
        (format!("record pair.toml {sim} --out out/recording"), 0),
        (format!("run suite.toml {sim} --history out/history --out out/suite"), 0),
        (format!("run pair.toml {sim} --inject row-stride --history out/history --out out/run"), 1),
        ("layers out/run".to_owned(), 0),
        (format!("golden accept out/suite {kept}"), 0),
        (format!("golden build pair.toml {tiny} {kept}"), 0),
        (
            format!("run pair.toml --backend sim --model example/experts {kept} --out out/experts"),
            0,
        ),
        (format!("record pair.toml {sim} --weights fp8 --url http://one --out out/server"), 0),
    ] {
        run(&arguments, code)?;
    }
    // The last recording stands in for that of a server which quantises without saying so.
    let manifest = home.join("out/server/run.json");
    let text = std::fs::read_to_string(&manifest)?;
    std::fs::write(manifest, text.replace("\"fp8\"", "null").replace("\"sim\"", "\"openai\""))?;
    run(&format!("judge out/server {kept}"), 1)?;
    run(&format!("golden accept out/server --reason fp8 {kept}"), 0)?;
    // `report` makes the renderings again.
    shell::copy(&home.join("out"), &args.out, &["html", "md", "xml"])
}
