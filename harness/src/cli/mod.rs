//! The command line: the only part that prints or picks an exit code.

mod bisect;
mod check;
mod conformance;
mod console;
mod doctor;
mod exit;
mod golden;
mod help;
mod judge;
mod judging;
mod layers;
mod lists;
mod logits;
mod merge;
mod releases;
mod report;
mod rerun;
mod run;
mod scan;
mod scenario;
mod shrink;
mod tiny_model;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::exit::Exit;
use crate::support::{Error, Result, interrupt, secrets};

#[derive(Parser)]
#[command(name = "logitdiff", version, about, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXIT_CODES: &str = "Exit codes: 0 pass, 1 the backend is wrong, 2 bad usage or input, \
    3 the backend is missing or broke, 4 too little was compared";

#[derive(Subcommand)]
enum Command {
    /// Run prompts on a backend, and judge it against a CPU reference
    Run(Box<run::Args>),
    /// Do only the device's half of `run`, and save the traces
    Record(Box<run::Args>),
    /// Judge a recording against the reference, or against another
    Judge(judge::Args),
    /// Join the shards of a run or suite, and judge them as one
    Merge(merge::Args),
    /// Manage stored reference outputs, and accept baselines
    Golden(golden::Args),
    /// Judge logits, tokens or API replies that were saved elsewhere
    Check(Box<check::Args>),
    /// Write a saved run's reports again, with no model
    Report(report::Args),
    /// Say what broke, was fixed and changed between two judged runs
    Diff(report::DiffArgs),
    /// Print the JSON schema of report.json, or of `diff --json`
    Schema(report::SchemaArgs),
    /// Find loops, salad and other broken text, with no model
    Scan(scan::Args),
    /// List the known kinds of fault, with their signatures
    Faults(lists::FaultsArgs),
    /// List the built-in scenarios, or print one to copy
    Scenarios { name: Option<String> },
    /// List the presets of numerics, or print one to copy
    #[command(after_help = lists::FORMATS)]
    Numerics { name: Option<String> },
    /// Find the version or the options with which a failure began
    #[command(after_help = bisect::EXAMPLES)]
    Bisect(Box<bisect::Args>),
    /// Reduce a finding to its smallest case, with a bug report
    #[command(after_help = shrink::EXIT_CODES)]
    Shrink(Box<shrink::Args>),
    /// Name the module or the block in which a finding's error appears
    #[command(after_help = layers::EXIT_CODES)]
    Layers(Box<layers::Args>),
    /// Show which backends can run here, and what the others lack
    Doctor(doctor::Args),
    /// List the Neuron SDK releases, with their package versions
    Releases(releases::Args),
    /// Write the reference's logits for some prompts, exact or rounded
    Logits(logits::Args),
    /// Check that a worker follows the protocol
    Conformance(Box<conformance::Args>),
    /// Write a small random model, for trials that take seconds
    TinyModel(tiny_model::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the `logitdiff` command with this process's arguments.
pub fn main() -> ExitCode {
    let words = bisect::attach_options(std::env::args_os());
    let matches = help::arranged(Cli::command()).try_get_matches_from(words);
    let cli = matches.and_then(|matches| Cli::from_arg_matches(&matches)).unwrap_or_else(|error| {
        if error.use_stderr() {
            let text = error.to_string();
            let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            console::print_error_as_json(&Error::input(cause, "add --help to see the usage"));
        }
        error.exit()
    });
    interrupt::install();
    // From here on, a secret in any argument is hidden wherever a child prints it.
    std::env::args_os().for_each(|word| _ = secrets::redact_given(&word.to_string_lossy()));
    let _idle_workers = crate::worker::KeepIdle::begin();
    let exit = dispatch(cli.command).unwrap_or_else(|error| {
        console::print_error(&error);
        console::print_error_as_json(&error);
        match error {
            Error::Input { .. } => Exit::Usage,
            Error::Backend { .. } => Exit::Error,
            Error::Inconclusive { .. } => Exit::Inconclusive,
            Error::Interrupted => Exit::Interrupted,
        }
    });
    ExitCode::from(exit.despite(console::check_printed().err().as_slice()) as u8)
}

fn dispatch(command: Command) -> Result<Exit> {
    match command {
        Command::Run(args) => run::run(&args),
        Command::Record(args) => run::record(&args),
        Command::Judge(args) => judge::run(&args),
        Command::Merge(args) => merge::run(&args),
        Command::Golden(args) => golden::run(&args),
        Command::Check(args) => check::run(*args),
        Command::Report(args) => report::report(&args),
        Command::Diff(args) => report::diff(&args),
        Command::Schema(args) => report::schema(&args),
        Command::Scan(args) => scan::run(&args),
        Command::Faults(args) => lists::faults(&args),
        Command::Scenarios { name } => lists::scenarios(name.as_deref()),
        Command::Numerics { name } => lists::numerics(name.as_deref()),
        Command::Bisect(args) => bisect::run(&args),
        Command::Shrink(args) => shrink::run(&args),
        Command::Layers(args) => layers::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Releases(args) => releases::run(&args),
        Command::Logits(args) => logits::run(&args),
        Command::Conformance(args) => conformance::run(*args),
        Command::TinyModel(args) => tiny_model::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "logitdiff", &mut script);
            console::print(&String::from_utf8_lossy(&script));
            Ok(Exit::Pass)
        }
    }
}
