//! `faults` and `scenarios`: what is built in.

use std::fmt::Write;

use super::{Exit, console};
use crate::error::{Error, Result};
use crate::fault::KINDS;
use crate::files;
use crate::scenario::Scenario;

#[derive(clap::Args)]
pub struct FaultsArgs {
    /// Show one kind in full, with its settings for --inject
    kind: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn faults(args: &FaultsArgs) -> Result<Exit> {
    let is_asked = |name: String| args.kind.as_ref().is_none_or(|kind| *kind == name);
    let kinds: Vec<_> = KINDS.iter().filter(|about| is_asked(about.name.to_string())).collect();
    if let (Some(kind), true) = (&args.kind, kinds.is_empty()) {
        return Err(Error::input(
            format!("there is no fault named {kind:?}"),
            "`logitdiff faults` lists them",
        ));
    }
    if args.json {
        console::print(&files::to_json(&kinds)?);
        return Ok(Exit::Pass);
    }
    let mut text = String::new();
    for about in kinds {
        let _ =
            writeln!(text, "{}\n  {}\n  Signature: {}", about.name, about.what, about.signature);
        if args.kind.is_some() {
            let variants = (!about.variants.is_empty()).then(|| about.variants.join(", "));
            let _ = writeln!(
                text,
                "  Try: {}\n\n--inject {}[:key=value,...]",
                about.advice, about.name
            );
            let settings = [&variants, &about.strength, &about.at, &about.slot];
            for (key, meaning) in ["variant", "strength", "at", "slot"].iter().zip(settings) {
                meaning.iter().for_each(|meaning| _ = writeln!(text, "  {key:9} {meaning}"));
            }
        }
    }
    console::print(&text);
    Ok(Exit::Pass)
}

pub fn scenarios(name: Option<&str>) -> Result<Exit> {
    let all = Scenario::built_in();
    match name.map(|name| (name, all.iter().find(|(known, _)| *known == name))) {
        Some((_, Some((_, toml)))) => console::print(toml),
        Some((name, None)) => {
            return Err(Error::input(
                format!("there is no built-in scenario named {name:?}"),
                "`logitdiff scenarios` lists them",
            ));
        }
        None => {
            for (name, toml) in all {
                console::print(&format!(
                    "{name:16} {}\n",
                    Scenario::parse(toml, name)?.description
                ));
            }
        }
    }
    Ok(Exit::Pass)
}
