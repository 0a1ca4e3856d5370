//! Flags are kept for ever, so a change to any command's help must be deliberate.

use crate::bench::Bench;

/// The help of `command`, followed by that of each command that it lists.
fn help(bench: &Bench, command: &str) -> String {
    let output = bench.command(&format!("{command} --help")).env("COLUMNS", "100").output();
    let own = String::from_utf8(output.unwrap().stdout).unwrap();
    let has_commands = |block: &&str| command.is_empty() || block.starts_with("Commands:");
    let listed = own.split("\n\n").filter(has_commands).flat_map(str::lines);
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names = names.filter(|name| !["", "help"].contains(name) && !name.starts_with('-'));
    let rest: String = names.map(|name| help(bench, &format!("{command} {name}"))).collect();
    let own: Vec<&str> = own.lines().map(str::trim_end).collect();
    format!("$ logitdiff{command} --help\n{}\n\n{rest}", own.join("\n"))
}

#[test]
fn the_help_reads_as_it_did() {
    insta::assert_snapshot!("help", help(&Bench::new("llama"), ""));
}

#[test]
fn the_main_commands_come_first_and_a_short_help_fits_one_screen() {
    let bench = Bench::new("llama");
    let short = |command: &str| {
        let output = bench.command(&format!("{command} -h")).env("COLUMNS", "80").output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let (all, run) = (short(""), short("run"));
    assert!(all.contains("<COMMAND>\n\nIs the backend wrong?\n  run "), "{all}");
    assert!(all.lines().chain(run.lines()).all(|line| line.len() <= 80), "{all}{run}");
    assert!(run.lines().count() <= 24 && run.contains("see more with '--help'"), "{run}");
    assert!(run.contains("--model") && !run.contains("--kv-cache"), "{run}");
}
