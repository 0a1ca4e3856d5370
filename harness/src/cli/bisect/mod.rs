//! `logitdiff bisect`.

mod plan;
mod subject;

use std::path::PathBuf;

use super::{Exit, console, scenario};
use crate::backend::{Kind, Options};
use crate::bisect::{self, Find, Hunt, Preview, Status};
use crate::decoder::memory;
use crate::error::Result;
use crate::files;

pub const EXAMPLES: &str = "\
Examples:
  logitdiff bisect my.toml --good 2.18.0 --bad 2.19.1
  logitdiff bisect my.toml --package transformers --good 4.40.0 --bad 4.46.3
  logitdiff bisect --versions a,b,c,d --setup './install {version}' --test ./check

Exit codes: 0 a version or a range is named, 2 bad usage or input, 3 uv cannot be used, \
4 the ends are not one good and one bad, or repeats contradict each other";

#[derive(clap::Args)]
#[group(id = "bisect")]
pub struct Args {
    /// A version that works: a Neuron SDK release, or one of --package or --versions
    #[arg(long, value_name = "VERSION", requires = "bad", required_unless_present = "versions")]
    good: Option<String>,

    /// A version that does not. If it is the older one, the search is for the fix
    #[arg(long, value_name = "VERSION", requires = "good")]
    bad: Option<String>,

    /// The versions to search, oldest first
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    versions: Vec<String>,

    /// Search the releases of this Python package, not those of the Neuron SDK
    #[arg(long, value_name = "NAME")]
    package: Option<String>,

    /// A shell command to run in place of a scenario: exit 0 is good, 1 is bad, and others skip.
    /// {version}, {python} and {out} are filled in
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["container", "scenario", "backend"])]
    test: Option<String>,

    /// A shell command to run before each version's test. If it fails, the version is skipped
    #[arg(long, value_name = "COMMAND")]
    setup: Option<String>,

    /// Run the scenario behind this prefix, and build no environment:
    /// 'docker run --rm --device /dev/neuron0 {mounts} IMAGE:{version}'
    #[arg(long, value_name = "COMMAND")]
    container: Option<String>,

    /// The change to look for [default: what the order of --good and --bad implies, or regression]
    #[arg(long, value_enum)]
    find: Option<Find>,

    /// What counts as bad
    #[arg(long, value_enum, default_value_t)]
    hunt: Hunt,

    /// Count only the bad end's Nth finding as bad [default with a scenario: its first new one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    finding: Option<u16>,

    /// With --test: count only the bad end's finding as bad. The test must save its run in {out}
    #[arg(long, conflicts_with = "any_failure")]
    same_finding: bool,

    /// With a scenario: count every failing verdict as bad
    #[arg(long, conflicts_with = "finding")]
    any_failure: bool,

    /// Test each version this many times
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    repeat: u16,

    /// Skip a version whose set-up or test takes longer
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    probe_timeout: Option<u64>,

    /// Print the versions and what each would install, and stop
    #[arg(long)]
    dry_run: bool,

    /// The folder for the search [default: a new one under logitdiff-runs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Go on with the search in --out, or else with the latest that had these arguments
    #[arg(long)]
    resume: bool,

    /// What runs the scenario [default: transformers for a --package that is not Neuron's, else neuron]
    #[arg(long, value_enum)]
    backend: Option<Kind>,

    /// Where the probes keep their goldens [default: the cache]
    #[arg(long, value_name = "DIR", conflicts_with = "test")]
    goldens: Option<PathBuf>,

    /// Keep the reference within this much memory, such as 1500MB or 8GiB
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_size)]
    max_memory: Option<u64>,

    /// Print the answer as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    environments: EnvironmentArgs,

    #[command(flatten, next_help_heading = "Scenario")]
    scenario: scenario::Flags,

    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Environments")]
struct EnvironmentArgs {
    /// Install this requirement for every version, in place of any pin of the same package
    #[arg(long, value_name = "SPEC")]
    with: Vec<String>,

    /// The index to use in place of PyPI and AWS's
    #[arg(long, value_name = "URL")]
    index_url: Option<String>,

    /// An index to look in first, in place of AWS's
    #[arg(long, value_name = "URL")]
    extra_index_url: Vec<String>,

    /// A folder or page of wheels to look in too
    #[arg(long, value_name = "PLACE")]
    find_links: Vec<String>,

    /// A copy of AWS's n2-manifest.json, for releases that `logitdiff releases` lacks
    #[arg(long, value_name = "FILE", conflicts_with = "package")]
    manifest: Option<PathBuf>,

    /// Stop at the version, without swapping packages to find the one to blame
    #[arg(long)]
    no_swap: bool,
}

pub fn run(args: &Args) -> Result<Exit> {
    let progress = console::Console::default();
    let plan = plan::plan(args, &progress)?;
    if args.dry_run {
        let preview = Preview::new(&plan);
        console::print(&if args.json { files::to_json(&preview)? } else { preview.to_text() });
        return Ok(Exit::Pass);
    }
    if plan.candidates.iter().any(|candidate| candidate.environment.is_some()) {
        bisect::require_uv()?;
    }
    let answer = bisect::run(&plan, args.out.as_deref(), args.resume, &progress)?;
    console::print(&if args.json { files::to_json(&answer)? } else { answer.to_text() });
    Ok(match answer.status {
        Status::Found | Status::Range => Exit::Pass,
        Status::Contradictory | Status::Unconfirmed => Exit::Inconclusive,
    })
}
