//! The project's chores, run as `cargo xtask NAME`.

mod e2e;

mod python;

mod releases;

mod reports;

mod setup;

mod shell;

mod wheel;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Run the tests that need Python, real models or servers, installing what they need
    E2e(e2e::Args),

    /// Make the built-in table of Neuron SDK releases again, from AWS's manifest
    Releases(releases::Args),

    /// Make the JSON schemas under reports/ again, and on request the example report
    Reports(reports::Args),

    /// Measure false alarms, detection and causes, beside the peers' rules
    Scorecard(python::Args),

    /// Measure the reference's speed and memory beside transformers
    Bench(python::Args),

    /// Install the Python tools under target/e2e
    Setup,

    /// Build a Python wheel that holds the binary, for hosts that have pip and no Rust
    Wheel(wheel::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::E2e(args) => e2e::run(&args),

        Task::Releases(args) => releases::run(&args),

        Task::Reports(args) => reports::run(&args),

        Task::Scorecard(args) => python::run("scorecard", &args),

        Task::Bench(args) => python::run("benchmarks", &args),

        Task::Setup => setup::python().map(drop),

        Task::Wheel(args) => wheel::run(&args),
    }
}
