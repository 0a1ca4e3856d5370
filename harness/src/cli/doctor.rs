//! `logitdiff doctor`: what is installed, and which backends can run.

use std::path::PathBuf;

use indicatif::HumanBytes;

use super::{Exit, console};
use crate::data::Options;
use crate::device::doctor::{self, Diagnosis, Status};
use crate::support::{Result, escape, files};

#[derive(clap::Args)]
pub struct Args {
    /// The Python to examine [default: the first python3 on PATH]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<Exit> {
    let found = doctor::examine(&Options::of(
        serde_json::json!({"python": args.python.as_ref().map(|it| it.to_string_lossy())}),
    ))?;
    console::print(&if args.json { files::to_json(&found)? } else { render(&found) });
    Ok(Exit::Pass)
}

fn render(found: &Diagnosis) -> String {
    let row = |name: &str, value: &str| (name.to_owned(), value.to_owned());
    let python =
        found.python.as_ref().map(|p| format!("{} at {}", p.version, p.executable.display()));
    let machine = vec![
        row("logitdiff", found.logitdiff),
        row("Python", python.as_deref().unwrap_or("none")),
        row("Neuron SDK", found.sdk.as_deref().unwrap_or("no known release")),
        row("Instance", found.host.instance_type.as_deref().unwrap_or("not known")),
        row("Devices", &devices(found)),
        row("Cache", &found.cache.to_string_lossy()),
    ];
    let mut text = [
        section("Machine", machine),
        section("Packages", found.packages.clone()),
        section("Variables", found.variables.clone()),
        section("Backends", found.backends.iter().flat_map(status_rows)),
        section("Neuron stacks", found.stacks.iter().flat_map(status_rows)),
    ]
    .concat();
    for warning in &found.warnings {
        text += &format!("warning: {}\n", escape::terminal_line(warning));
    }
    text.trim_end().to_owned() + "\n"
}

fn devices(found: &Diagnosis) -> String {
    let host = &found.host;
    if host.devices.is_empty() {
        return "none".into();
    }
    let cores: usize = host.devices.iter().map(|device| device.cores).sum();
    let memory = host.memory_per_core().map(|bytes| format!(" of {} each", HumanBytes(bytes)));
    let (count, memory, usable) =
        (host.devices.len(), memory.unwrap_or_default(), host.usable_cores);
    format!("{count}, with {cores} cores{memory}; {usable} visible")
}

fn status_rows(status: &Status) -> Vec<(String, String)> {
    let state = if status.ready { "ready" } else { "cannot run" };
    let remedy = status.remedy.iter().map(|remedy| (String::new(), format!("help: {remedy}")));
    [(status.name.clone(), format!("{state}: {}", status.detail))]
        .into_iter()
        .chain(remedy)
        .collect()
}

fn section(title: &str, rows: impl IntoIterator<Item = (String, String)>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let Some(width) = rows.iter().map(|(name, _)| name.len()).max() else { return String::new() };
    let line = |(name, value): &(String, String)| {
        escape::terminal_line(&format!("  {name:width$}  {value}")) + "\n"
    };
    format!("{title}\n{}\n", rows.iter().map(line).collect::<String>())
}
