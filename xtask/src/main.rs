//! The project's chores, run as `cargo xtask NAME`.

mod e2e;
mod fixtures;
mod fuzz;
mod python;
mod releases;
mod reports;
mod setup;
mod shell;
mod texts;
mod wheel;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Run the tests that need Python, real models or servers, installing what they need
    E2e(e2e::Args),

    /// Fuzz the parsers of captures and of pasted text
    Fuzz(fuzz::Args),

    /// Make the built-in table of Neuron SDK releases again, from AWS's manifest
    Releases(releases::Args),

    /// Make the JSON schemas and the example report under reports/ again
    Reports(reports::Args),

    /// Write one of each stored format, for tests to open in later releases
    Fixtures(fixtures::Args),

    /// Start a single-node Slurm on loopback, and run a suite on it as an array job
    Slurm,

    /// Measure false alarms, detection and causes, beside the peers' rules
    Scorecard(python::Args),

    /// Measure the reference's speed and memory beside transformers
    Bench(python::Args),

    /// Install the Python tools under target/e2e
    Setup,

    /// Build the wheel, with the binary and the Python package, for hosts that have pip and no Rust
    Wheel(wheel::Args),
    /// Make a corpus of healthy and degenerate texts, and score `scan` on it
    Texts(texts::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::E2e(args) => e2e::run(&args),

        Task::Fuzz(args) => fuzz::run(&args),

        Task::Releases(args) => releases::run(&args),

        Task::Reports(args) => reports::run(&args),

        Task::Fixtures(args) => fixtures::run(&args),

        Task::Slurm => {
            e2e::run(&e2e::Args { all: true, pytest: vec!["-k".into(), "slurm".into()] })
        }

        Task::Scorecard(args) => python::run("scorecard", &args),

        Task::Bench(args) => python::run("benchmarks", &args),

        Task::Setup => setup::python().map(drop),

        Task::Wheel(args) => wheel::run(&args),
        Task::Texts(args) => texts::run(&args),
    }
}
