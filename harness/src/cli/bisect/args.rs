//! `bisect`'s flags.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::cli::{judge, scenario};
use crate::device::{BackendFlags, Kind};
use crate::reference::decoder::memory;
use crate::reference::source::Choice;
use crate::tools::bisect::{Find, Hunt};

pub const EXAMPLES: &str = "\
Examples:
  logitdiff bisect my.toml --good 2.18.0 --bad 2.19.1
  logitdiff bisect my.toml --package transformers --good 4.40.0 --bad 4.46.3
  logitdiff bisect --versions a,b,c,d --setup './install {version}' --test ./check
  logitdiff bisect --options '-fa on' '-ctk q4_0' --setup './serve {options}' --test ./check

Exit codes: 0 a version, a range or options are named, 2 bad usage or input, 3 uv cannot be used, \
4 the ends are not one good and one bad, or repeats contradict each other";

#[derive(clap::Args)]
#[group(id = "bisect")]
pub struct Args {
    /// A version that works: a Neuron SDK release, or one of --package or --versions
    #[arg(long, value_name = "VERSION", requires = "bad", required_unless_present_any = ["versions", "searched"])]
    pub good: Option<String>,

    /// A version that does not. If it is the older one, the search is for the fix
    #[arg(long, value_name = "VERSION", requires = "good")]
    pub bad: Option<String>,

    /// The versions to search, oldest first
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    pub versions: Vec<String>,

    /// Search options, not versions, for a smallest set that is bad. They fill {options} in --setup,
    /// --test or --command [default: the scenario's compiler flags, engine and stack options]
    #[arg(
        long = "options", value_name = "OPTION", num_args = 0..,
        conflicts_with_all = ["good", "versions", "package", "manifest", "with"],
    )]
    pub searched: Option<Vec<String>>,

    /// Search the releases of this Python package, not those of the Neuron SDK
    #[arg(long, value_name = "NAME")]
    pub package: Option<String>,

    /// A shell command to run in place of a scenario: exit 0 is good, 1 is bad, and others skip.
    /// {version}, {python} and {out} are filled in
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["container", "scenario", "backend"])]
    pub test: Option<String>,

    /// A shell command to run before each version's test. If it fails, the version is skipped
    #[arg(long, value_name = "COMMAND")]
    pub setup: Option<String>,

    /// Run the scenario behind this prefix, and build no environment:
    /// 'docker run --rm --device /dev/neuron0 {mounts} IMAGE:{version}'
    #[arg(long, value_name = "COMMAND")]
    pub container: Option<String>,

    /// The change to look for [default: what the order of --good and --bad implies, or regression]
    #[arg(long, value_enum)]
    pub find: Option<Find>,

    /// What counts as bad
    #[arg(long, value_enum, default_value_t)]
    pub hunt: Hunt,

    /// Count only the bad end's Nth finding as bad [default with a scenario: its first new one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub finding: Option<u16>,

    /// With --test: count only the bad end's finding as bad. The test must save its run in {out}
    #[arg(long, conflicts_with = "any_failure")]
    pub same_finding: bool,

    /// With a scenario: count every failing verdict as bad
    #[arg(long, conflicts_with = "finding")]
    pub any_failure: bool,

    /// Compare each version with a recording of the good end, in place of a reference
    #[arg(long, conflicts_with = "test")]
    pub against_good: bool,

    /// With --against-good: the mean KL divergence up to which a whole batch size may differ
    #[arg(long, value_name = "X", requires = "against_good", value_parser = judge::max_kl)]
    pub max_kl: Option<f64>,

    /// Test each version this many times
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub repeat: u16,

    /// Skip a version whose set-up or test takes longer
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    pub probe_timeout: Option<u64>,

    /// Print the versions and what each would install, and stop
    #[arg(long)]
    pub dry_run: bool,

    /// The folder for the search [default: a new one under logitdiff-runs]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Go on with the search in --out, or else with the latest that had these arguments
    #[arg(long)]
    pub resume: bool,

    /// What runs the scenario [default: transformers for a --package that is not Neuron's, else neuron]
    #[arg(long, value_enum)]
    pub backend: Option<Kind>,

    /// Where the probes keep their goldens [default: the cache]
    #[arg(long, value_name = "DIR", conflicts_with = "test")]
    pub goldens: Option<PathBuf>,

    /// Call a version bad once its forced pass is not bit-identical to the accepted run's
    #[arg(long, conflicts_with = "test")]
    pub bit_identical: bool,

    /// Keep the reference within this much memory, such as 1500MB or 8GiB
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_size)]
    pub max_memory: Option<u64>,

    /// Print the answer as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub reference: Choice,

    #[command(flatten)]
    pub environments: EnvironmentArgs,

    #[command(flatten, next_help_heading = "Scenario")]
    pub scenario: scenario::Flags,

    #[command(flatten)]
    pub options: BackendFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Environments")]
pub struct EnvironmentArgs {
    /// Install this requirement for every version, in place of any pin of the same package
    #[arg(long, value_name = "SPEC")]
    pub with: Vec<String>,

    /// The index to use in place of PyPI and AWS's
    #[arg(long, value_name = "URL")]
    pub index_url: Option<String>,

    /// An index to look in first, in place of AWS's
    #[arg(long, value_name = "URL")]
    pub extra_index_url: Vec<String>,

    /// A folder or page of wheels to look in too
    #[arg(long, value_name = "PLACE")]
    pub find_links: Vec<String>,

    /// A copy of AWS's n2-manifest.json, for releases that `logitdiff releases` lacks
    #[arg(long, value_name = "FILE", conflicts_with = "package")]
    pub manifest: Option<PathBuf>,

    /// Stop at the version, without swapping packages to find the one to blame
    #[arg(long)]
    pub no_swap: bool,
}

/// Options usually look like flags. So each word after `bisect ... --options`, up to the next of
/// `bisect`'s own flags, is rewritten as `--options=WORD`.
pub fn attach_options(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments: Vec<OsString> = arguments.collect();
    if arguments.get(1).is_none_or(|command| command != "bisect") {
        return arguments;
    }
    let own = <Args as clap::Args>::augment_args(clap::Command::new("bisect"));
    let is_own = |word: &str| {
        let name = word.split('=').next().and_then(|flag| flag.strip_prefix("--"));
        name.is_some_and(|name| {
            name == "help" || own.get_arguments().any(|it| it.get_long() == Some(name))
        })
    };
    let mut is_listing = false;
    for argument in &mut arguments {
        match argument.to_str() {
            Some(word) if is_own(word) => is_listing = word.starts_with("--options"),
            Some(word) if is_listing => *argument = format!("--options={word}").into(),
            _ => {}
        }
    }
    arguments
}
