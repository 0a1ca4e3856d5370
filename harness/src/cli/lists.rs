//! `faults`, `scenarios` and `numerics`: what is built in.

use std::fmt::Write;

use super::{Exit, console};
use crate::data::{PRESETS, Scenario};
use crate::reference::fault::{KINDS, Kind, Settings};
use crate::support::{Error, Result, files};

pub const FORMATS: &str = "\
--weights, --activations and --kv-cache take FORMAT[:SCALE].
  FORMAT  int8 int4 uint8 uint4 fp8 fp8-240 fp8-e5m2 bfp8 bfp4 mxfp8 mxfp4 nvfp4 tf32 bf16 f16
          q4_0 q5_0 q4_k q6_k q8_k q4_k_m
  SCALE   row (by output channel or token), tensor, N (groups), NxN (blocks) or none";

#[derive(clap::Args)]
pub struct FaultsArgs {
    /// Show one kind in full, with its settings for --inject
    kind: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn faults(args: &FaultsArgs) -> Result<Exit> {
    let kinds = args
        .kind
        .as_ref()
        .map_or(Ok(KINDS.clone()), |name| Kind::named(name).map(|it| vec![it]))?;
    if args.json {
        console::print(&files::to_json(&kinds)?);
        return Ok(Exit::Pass);
    }
    let mut text = String::new();
    for about in kinds {
        let _ =
            writeln!(text, "{}\n  {}\n  Signature: {}", about.name, about.what, about.signature);
        if args.kind.is_some() {
            let Settings { can_inject, variants, strength, at, slot, .. } = about.settings;
            let variants = (!variants.is_empty()).then(|| variants.join(", "));
            let _ = writeln!(text, "  Try: {}", about.advice);
            if can_inject {
                let _ = writeln!(text, "\n--inject {}[:key=value,...]", about.name);
            }
            let settings = [variants.as_deref(), strength, at, slot];
            for (key, meaning) in ["variant", "strength", "at", "slot"].iter().zip(settings) {
                meaning.iter().for_each(|meaning| _ = writeln!(text, "  {key:9} {meaning}"));
            }
        }
    }
    console::print(&text);
    Ok(Exit::Pass)
}

pub fn scenarios(name: Option<&str>) -> Result<Exit> {
    let about = |name: &str, toml: &str| Ok(Scenario::parse(toml, name)?.description);
    list_or_print(["built-in scenario", "scenarios"], Scenario::built_in(), name, about)
}

pub fn numerics(name: Option<&str>) -> Result<Exit> {
    let about = |_: &str, toml: &str| Ok(toml.lines().take(1).map(|line| &line[2..]).collect());
    let exit = list_or_print(["preset of numerics", "numerics"], PRESETS, name, about)?;
    if name.is_none() {
        console::print(&format!("\n{FORMATS}\n"));
    }
    Ok(exit)
}

fn list_or_print(
    [what, command]: [&str; 2],
    all: &[(&str, &str)],
    name: Option<&str>,
    about: fn(&str, &str) -> Result<String>,
) -> Result<Exit> {
    let Some(name) = name else {
        let width = all.iter().map(|(name, _)| name.len() + 1).fold(16, usize::max);
        for (name, toml) in all {
            console::print(&format!("{name:width$} {}\n", about(name, toml)?));
        }
        return Ok(Exit::Pass);
    };
    let unknown = || {
        Error::input(
            format!("there is no {what} named {name:?}"),
            format!("`logitdiff {command}` lists them"),
        )
    };
    console::print(all.iter().find(|(known, _)| *known == name).ok_or_else(unknown)?.1);
    Ok(Exit::Pass)
}
