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
    // A Hub id in an offline cache keeps this machine's paths out of the files.
    let (repository, commit) = ("hub/models--example--tiny", "0".repeat(40));
    std::fs::create_dir_all(home.join(repository).join("refs"))?;
    std::fs::write(home.join(repository).join("refs/main"), &commit)?;
    let sim = "--backend sim --model example/tiny";
    for (arguments, code) in [
        (format!("tiny-model {repository}/snapshots/{commit} --seed 1"), 0),
        (format!("run pair.toml {sim} --out good"), 0),
        ("golden accept good --goldens out/goldens".to_owned(), 0),
        (format!("run pair.toml {sim} --inject row-stride --keep-traces --out out/run"), 1),
        ("golden build pair.toml --model example/tiny --goldens out/goldens".to_owned(), 0),
        (format!("record suite.toml {sim} --shard 1/1 --out out/shard"), 0),
    ] {
        let mut command = Command::new(&binary);
        command.args(arguments.split(' ')).current_dir(&home).env("XDG_CACHE_HOME", &home);
        command.env("HF_HUB_CACHE", home.join("hub")).env("HF_HUB_OFFLINE", "1");
        ensure!(command.status()?.code() == Some(code), "`{arguments}` did not exit {code}");
    }
    // `report` makes the renderings again.
    shell::copy(&home.join("out"), &args.out, &["html", "md", "xml"])
}
