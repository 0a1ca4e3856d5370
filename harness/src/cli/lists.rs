//! `faults` and `scenarios`: what is built in.

use std::fmt::Write;

use super::{Exit, console};
use crate::data::Scenario;
use crate::reference::fault::{KINDS, Kind, Settings};
use crate::support::{Error, Result, files};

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
            let Settings { variants, strength, at, slot, .. } = about.settings;
            let variants = (!variants.is_empty()).then(|| variants.join(", "));
            let _ = writeln!(
                text,
                "  Try: {}\n\n--inject {}[:key=value,...]",
                about.advice, about.name
            );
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
