//! The project's chores, run as `cargo xtask NAME`.

mod e2e;

mod releases;

mod setup;

mod shell;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Run the tests that need Python, real models or servers, installing what they need
    E2e(e2e::Args),

    /// Make the built-in table of Neuron SDK releases again, from AWS's manifest
    Releases(releases::Args),

    /// Install the Python tools under target/e2e
    Setup,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::E2e(args) => e2e::run(&args),

        Task::Releases(args) => releases::run(&args),

        Task::Setup => setup::python().map(drop),
    }
}
