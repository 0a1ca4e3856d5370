//! Arranges the help: commands by job, a short `-h`, and a `--help` with its flags by topic.

use std::fmt::Write;

use clap::{Arg, Command};

/// A command that is not named here is listed last.
const JOBS: [(&str, &[&str]); 4] = [
    ("Is the backend wrong?", &["run", "check", "scan"]),
    ("Where, why, and since when?", &["layers", "shrink", "bisect", "diff", "faults"]),
    ("Upgrades and nightly jobs:", &["record", "judge", "merge", "golden", "report"]),
    ("Setting up:", &["doctor", "scenarios", "numerics", "tiny-model", "conformance"]),
];
const OTHER_COMMANDS: &str = "Other:";

/// For each command with many flags, the ones that `-h` shows.
const MAIN_FLAGS: [(&str, &str); 9] = [
    ("run", "backend model url dtype batch steps prompts out json"),
    ("record", "backend model url dtype batch steps prompts out"),
    ("judge", "model against goldens history known-failures json"),
    ("merge", "model out goldens history known-failures json"),
    ("check", "model dtype temperature forced prompts out json"),
    ("bisect", "good bad versions options package test setup backend model dry-run json"),
    ("shrink", "finding model max-compiles out json"),
    ("layers", "finding model json"),
    ("conformance", "backend command model json"),
];

/// Headings in `--help`, for the other flags.
const TOPICS: [(&str, &str); 4] = [
    ("Numerics", "weights activations kv-cache modules tp stochastic-rounding long-rope numerics"),
    ("Sampling", "temperature top-k top-p"),
    ("Against a recording", "against against-good max-kl keep-traces"),
    ("Repeated runs", "goldens history known-failures label bit-identical shard member resume"),
];
const OTHER_FLAGS: &str = "More options";

pub fn arranged(cli: Command) -> Command {
    let commands = commands_by_job(&cli);
    let template =
        format!("{{about}}\n\n{{usage-heading}} {{usage}}\n\n{commands}{{options}}{{after-help}}");
    cli.help_template(template).mut_subcommands(|command| {
        match MAIN_FLAGS.iter().find(|(name, _)| *name == command.get_name()) {
            Some((_, main)) => command.mut_args(|flag| placed(flag, main)),
            None => command,
        }
    })
}

fn commands_by_job(cli: &Command) -> String {
    let (heading, literal) = (cli.get_styles().get_header(), cli.get_styles().get_literal());
    let names = || cli.get_subcommands().map(Command::get_name);
    let has_no_job = |name: &&str| !JOBS.iter().any(|(_, listed)| listed.contains(name));
    let others: Vec<&str> = names().filter(has_no_job).collect();
    let width = names().map(str::len).max().unwrap_or(0);
    let mut text = String::new();
    for (job, listed) in JOBS.into_iter().chain([(OTHER_COMMANDS, &others[..])]) {
        let _ = writeln!(text, "{heading}{job}{heading:#}");
        for command in listed.iter().filter_map(|name| cli.find_subcommand(name)) {
            let about = command.get_about().cloned().unwrap_or_default();
            let _ = writeln!(text, "  {literal}{:width$}{literal:#}  {about}", command.get_name());
        }
        text.push('\n');
    }
    text
}

fn placed(flag: Arg, main: &str) -> Arg {
    let is_among = |names: &str| names.split(' ').any(|name| Some(name) == flag.get_long());
    if flag.is_positional() || is_among(main) {
        return flag.help_heading(None);
    }
    let topic = TOPICS.iter().find(|(_, names)| is_among(names)).map(|(topic, _)| *topic);
    match (topic, flag.get_help_heading()) {
        (None, Some(_)) => flag,
        _ => flag.help_heading(topic.unwrap_or(OTHER_FLAGS)),
    }
    .hide_short_help(true)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_listed_command_and_flag_exists() {
        let cli = crate::cli::Cli::command();
        let command = |name: &str| cli.find_subcommand(name).unwrap_or_else(|| panic!("{name}"));
        let has = |it: &Command, flag| it.get_arguments().any(|own| own.get_long() == Some(flag));
        JOBS.iter().flat_map(|job| job.1).for_each(|name| _ = command(name));
        for (name, flags) in MAIN_FLAGS {
            flags.split(' ').for_each(|flag| assert!(has(command(name), flag), "{name} {flag}"));
        }
        for flag in TOPICS.iter().flat_map(|topic| topic.1.split(' ')) {
            assert!(cli.get_subcommands().any(|command| has(command, flag)), "{flag}");
        }
    }
}
