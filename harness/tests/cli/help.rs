//! Flags are kept for ever, so a change to any command's help must be deliberate.

use crate::bench::Bench;

/// The help of `command`, followed by that of each command that it lists.
fn help(bench: &Bench, command: &str) -> String {
    let output = bench.command(&format!("{command} --help")).env("COLUMNS", "100").output();
    let own = String::from_utf8(output.unwrap().stdout).unwrap();
    let listed = own.lines().skip_while(|line| *line != "Commands:").skip(1);
    let listed = listed.take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names = names.filter(|name| !["", "help"].contains(name));
    let rest: String = names.map(|name| help(bench, &format!("{command} {name}"))).collect();
    let own: Vec<&str> = own.lines().map(str::trim_end).collect();
    format!("$ logitdiff{command} --help\n{}\n\n{rest}", own.join("\n"))
}

#[test]
fn the_help_reads_as_it_did() {
    insta::assert_snapshot!("help", help(&Bench::new("llama"), ""));
}
