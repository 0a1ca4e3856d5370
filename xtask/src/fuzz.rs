//! Fuzzes the parsers with libFuzzer, on stable Rust.

use std::fs::File;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell;

const TARGETS: [&str; 8] =
    ["safetensors", "npy", "pickle", "archive", "llama_cpp", "replies", "outputs", "texts"];
/// Given to the target's own crate alone.
const COVERAGE: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

#[derive(clap::Args)]
pub struct Args {
    /// The targets, which run one after another [default: all]
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,

    /// For each target. With 0, they are only built
    #[arg(long, default_value_t = 600)]
    seconds: u32,
}

pub fn run(args: &Args) -> Result<()> {
    let is_wanted = |name: &&str| args.targets.is_empty() || args.targets.iter().any(|t| t == name);
    let targets: Vec<&str> = TARGETS.into_iter().filter(is_wanted).collect();
    let folder = shell::target_dir().join("fuzz");
    shell::run(Command::new("python3").arg("fuzz/seeds.py").arg(folder.join("corpus")))?;
    for target in &targets {
        let mut build = Command::new(env!("CARGO"));
        build.args(["rustc", "--release", "--manifest-path", "fuzz/Cargo.toml", "--bin", target]);
        shell::run(build.arg("--target-dir").arg(&folder).arg("--").args(COVERAGE))?;
    }
    let mut failed = Vec::new();
    for target in targets.into_iter().filter(|_| args.seconds > 0) {
        let log = folder.join(format!("{target}.log"));
        let mut fuzzer = Command::new(folder.join("release").join(target));
        fuzzer.current_dir(&folder).arg(format!("corpus/{target}"));
        fuzzer.arg(format!("-max_total_time={}", args.seconds));
        fuzzer.arg(format!("-artifact_prefix={target}-"));
        fuzzer.args(["-timeout=60", "-rss_limit_mb=1536", "-max_len=4096", "-print_final_stats=1"]);
        if !fuzzer.stderr(File::create(&log)?).status()?.success() {
            failed.push(target);
        }
        let output = String::from_utf8_lossy(&std::fs::read(log)?).into_owned();
        let runs =
            output.lines().find_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
        println!("{target:12} {:>10} executions", runs.unwrap_or("no").trim());
    }
    ensure!(
        failed.is_empty(),
        "{failed:?} failed: the logs and inputs are in {}",
        folder.display()
    );
    Ok(())
}
