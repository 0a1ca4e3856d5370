//! `golden`: builds, lists, shows, verifies and prunes goldens, and accepts baselines.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::Exit;
use super::console::{self, Console};
use crate::data::{Recipe, Shard, baseline};
use crate::model::Model;
use crate::pipeline::{Members, baselines, goldens};
use crate::reference::decoder::memory;
use crate::reference::golden::{self, audit};
use crate::reference::measure::Reference;
use crate::reference::source::Choice;
use crate::support::{Error, Progress, Result, escape, files, words};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,

    /// Where goldens and baselines are kept [default: the cache]
    #[arg(long, value_name = "DIR", global = true)]
    goldens: Option<PathBuf>,

    /// Keep the reference within this much memory, such as 1500MB or 8GiB
    #[arg(long, value_name = "SIZE", global = true, value_parser = memory::parse_size)]
    max_memory: Option<u64>,

    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Compute the goldens of a scenario or suite, replacing any that are stale or damaged
    Build {
        /// Build only this share of the rows, such as 2/4. Shares cost about the same
        #[arg(long, value_name = "I/N", default_value = "1/1", hide_default_value = true)]
        shard: Shard,
        #[command(flatten)]
        flags: Box<super::scenario::Flags>,
        #[command(flatten)]
        choice: Choice,
    },
    /// List goldens and baselines
    List,
    /// Show one golden or baseline
    Show {
        /// The start of a key from `golden list`
        key: String,
    },
    /// Check every file, and exit 4 if one is stale or damaged
    Verify {
        /// Also compute this model's goldens again, and compare
        #[arg(long, value_name = "HUB_ID|DIR")]
        model: Option<String>,
        #[command(flatten)]
        choice: Choice,
    },
    /// Remove goldens that are damaged or from an earlier reference. Baselines stay
    Prune {
        /// Also remove those built more than this many days ago
        #[arg(long, value_name = "DAYS")]
        older_than: Option<u32>,
        /// Only say what would be removed
        #[arg(long)]
        dry_run: bool,
    },
    /// Accept a reviewed run as the baseline of its set-up
    Accept {
        run: PathBuf,
        /// Why its uniform error above the limit is healthy. Every later report shows this
        #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        reason: Option<String>,
        /// Take the place of an accepted baseline
        #[arg(long)]
        replace: bool,
    },
    /// Make an acceptance hold for the label, URL or command of a run
    Attach {
        /// The key that the run's notes name
        key: String,
        run: PathBuf,
        /// Take the place of an accepted baseline
        #[arg(long)]
        replace: bool,
    },
}

pub fn run(args: &Args) -> Result<Exit> {
    let (dir, progress) =
        (args.goldens.clone().unwrap_or_else(golden::default_dir), Console::default());
    match &args.action {
        Action::Build { shard, flags, choice } => {
            args.build(*shard, &dir, flags, choice, &progress)
        }
        Action::List => args.show_entries(&audit::entries(&dir)?, "No goldens or baselines"),
        Action::Show { key } => show(&dir, key),
        Action::Verify { model, choice } => args.verify(&dir, model.as_deref(), choice, &progress),
        Action::Prune { older_than, dry_run } => {
            let age = older_than.map(|days| Duration::from_secs(u64::from(days) * 86_400));
            let pruned = audit::prune(&dir, age, *dry_run)?;
            let verb = if *dry_run { "Would remove" } else { "Removed" };
            progress.note(&format!("{verb} {}", words::count(pruned.len(), "golden")));
            args.show_entries(&pruned, "")
        }
        Action::Accept { run, reason, replace } => {
            let (accepted, lines) = baselines::accept(run, &dir, reason.as_deref(), *replace)?;
            args.say(&lines.join("\n"), json!({"accepted": accepted}))
        }
        Action::Attach { key, run, replace } => {
            let attached = baselines::attach(&named(&dir, key)?, run, &dir, *replace)?;
            args.say(
                &format!("Attached to the set-up of {}", run.display()),
                json!({"accepted": [attached]}),
            )
        }
    }
}

impl Args {
    fn say(&self, text: &str, mut value: Value) -> Result<Exit> {
        value["schema"] = 1.into();
        let text = escape::terminal_block(text) + if text.is_empty() { "" } else { "\n" };
        console::print(&if self.json { files::to_json(&value)? } else { text });
        Ok(Exit::Pass)
    }

    fn show_entries(&self, entries: &[audit::Entry], when_none: &str) -> Result<Exit> {
        let lines: Vec<String> = entries.iter().map(audit::Entry::line).collect();
        let text = if lines.is_empty() { when_none.to_owned() } else { lines.join("\n") };
        self.say(&text, json!({"entries": entries}))
    }

    fn build(
        &self,
        shard: Shard,
        dir: &Path,
        flags: &super::scenario::Flags,
        choice: &Choice,
        progress: &dyn Progress,
    ) -> Result<Exit> {
        let members = Members::new(flags.source(), &[], None, Shard::WHOLE, |it| flags.over(it))?;
        let members = members.with_stand_ins(None, Shard::WHOLE, choice, progress)?;
        let (count, tokens, replaced) =
            goldens::build(&members, shard, dir, choice, self.max_memory, progress)?;
        let mut lines: Vec<String> =
            replaced.iter().map(|why| format!("Replaced: {why}")).collect();
        lines.push(format!("{} ready in {}", words::count(count, "golden"), dir.display()));
        self.say(
            &lines.join("\n"),
            json!({"goldens": count, "tokens": tokens, "replaced": replaced}),
        )
    }

    fn verify(
        &self,
        dir: &Path,
        model: Option<&str>,
        choice: &Choice,
        progress: &dyn Progress,
    ) -> Result<Exit> {
        let mut entries = audit::entries(dir)?;
        if let Some(source) = model {
            let model = Model::load(source, None, progress)?;
            let reference = Reference::new(&model, Recipe::EXACT, choice, self.max_memory)?;
            audit::recompute(&mut entries, &reference, progress)?;
        }
        let count = entries.len();
        entries.retain(|entry| entry.problem.is_some());
        let none = match count {
            0 => format!("Nothing to verify in {}", dir.display()),
            _ => format!("{} sound", words::count(count, "file")),
        };
        self.show_entries(&entries, &none)?;
        Ok(if entries.is_empty() && count > 0 { Exit::Pass } else { Exit::Inconclusive })
    }
}

fn show(dir: &Path, key: &str) -> Result<Exit> {
    let path = named(dir, key)?;
    console::print(&match baseline::list(dir)?.contains(&path) {
        true => files::to_json(&baseline::read(&path)?)?,
        false => files::to_json(&golden::read(&path)?.0)?,
    });
    Ok(Exit::Pass)
}

/// The one golden or baseline whose key starts with `key`.
fn named(dir: &Path, key: &str) -> Result<PathBuf> {
    let mut found = [golden::list(dir)?, baseline::list(dir)?].concat();
    found.retain(|path| golden::key(path).starts_with(key));
    if found.len() == 1 {
        return Ok(found.remove(0));
    }
    Err(Error::input(
        format!("{} in {} start with {key:?}", words::count(found.len(), "key"), dir.display()),
        "give one key from `logitdiff golden list`",
    ))
}
