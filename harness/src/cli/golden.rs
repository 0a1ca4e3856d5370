//! `golden`: builds, lists, shows, verifies and prunes goldens, and accepts baselines.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::Exit;
use super::console::{self, Console};
use super::members::Members;
use crate::decoder::memory;
use crate::error::{Error, Result};
use crate::golden::baseline::{self, Baseline};
use crate::golden::{self, Store, Unusable, audit};
use crate::measure::Reference;
use crate::model::Model;
use crate::progress::Progress;
use crate::report::{self, words};
use crate::run::{Folder, Shard};
use crate::trace::Pass;
use crate::verdict::Verdict;
use crate::{drive, escape, files};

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
    Build(Box<super::scenario::Flags>),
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
    /// Accept a reviewed run that passed as the baseline of its set-up
    Accept {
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
        Action::Build(flags) => args.build(&dir, flags, &progress),
        Action::List => args.show_entries(&audit::entries(&dir)?, "No goldens or baselines"),
        Action::Show { key } => show(&dir, key),
        Action::Verify { model } => args.verify(&dir, model.as_deref(), &progress),
        Action::Prune { older_than, dry_run } => {
            let age = older_than.map(|days| Duration::from_secs(u64::from(days) * 86_400));
            let pruned = audit::prune(&dir, age, *dry_run)?;
            let verb = if *dry_run { "Would remove" } else { "Removed" };
            progress.note(&format!("{verb} {}", words::count(pruned.len(), "golden")));
            args.show_entries(&pruned, "")
        }
        Action::Accept { run, replace } => args.accept(&dir, run, *replace),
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
        dir: &Path,
        flags: &super::scenario::Flags,
        progress: &dyn Progress,
    ) -> Result<Exit> {
        let (mut count, mut replaced) = (0, Vec::new());
        for member in Members::new(flags, None, Shard::WHOLE, |scenario| flags.over(scenario))?.all
        {
            let scenario = &member.scenario;
            let model = Model::load(&scenario.model, scenario.revision.as_deref(), progress)?;
            let prompts = scenario.tokenise(&model)?;
            let cells = drive::plan(scenario, &prompts);
            let forced = cells.iter().filter(|cell| cell.id.pass == Pass::Forced);
            let rows: BTreeSet<_> = (forced.flat_map(|cell| &cell.requests))
                .map(|drive::Request { prompt, steps, .. }| {
                    ([&prompt.ids[..], &prompt.forced[..steps - 1]].concat(), prompt.ids.len())
                })
                .collect();
            count += rows.len();
            let mut store = Store::open(Some(dir), &model, scenario.recipe())?;
            store.unusable = Unusable::Replace;
            let reference =
                Reference::new(&model, scenario.recipe(), self.max_memory)?.with_goldens(store);
            reference.build_goldens(rows.into_iter().collect(), progress)?;
            replaced.extend(reference.goldens.iter().flat_map(Store::problems));
        }
        progress.end();
        let mut lines: Vec<String> =
            replaced.iter().map(|why| format!("Replaced: {why}")).collect();
        lines.push(format!("{} ready in {}", words::count(count, "golden"), dir.display()));
        self.say(&lines.join("\n"), json!({"goldens": count, "replaced": replaced}))
    }

    fn verify(&self, dir: &Path, model: Option<&str>, progress: &dyn Progress) -> Result<Exit> {
        let mut entries = audit::entries(dir)?;
        if let Some(source) = model {
            let model = Model::load(source, None, progress)?;
            audit::recompute(&mut entries, &model, self.max_memory, progress)?;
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

    fn accept(&self, dir: &Path, run: &Path, replace: bool) -> Result<Exit> {
        let folders = match report::suite::folder(run) {
            Some(suite) => {
                let members = report::suite::load(suite)?.members.into_iter();
                members.map(|member| crate::run::suite::member(suite, &member.name)).collect()
            }
            None => vec![run.to_owned()],
        };
        let (mut accepted, mut lines) = (Vec::new(), Vec::new());
        for folder in &folders {
            let new = reviewed(&Folder::open(folder)?)?;
            let old = new.owner.find(dir).or_else(|e| if replace { Ok(None) } else { Err(e) })?;
            let was =
                old.as_ref().map(|old| format!(" (it was {:.2} on {})", old.level, old.started));
            let change = format!("{:.2} times rounding{}", new.level, was.unwrap_or_default());
            if old.is_some_and(|old| old != new) && !replace {
                return Err(Error::input(
                    format!("{} would change an accepted baseline to {change}", folder.display()),
                    "add --replace if that is intended",
                ));
            }
            lines.push(format!("Accepted {}: {change}", folder.display()));
            accepted.push(new);
        }
        accepted.iter().try_for_each(|baseline| baseline.save(dir))?;
        self.say(&lines.join("\n"), json!({"accepted": accepted}))
    }
}

/// A run that failed only by being held to the old baseline is judged again without it first.
fn reviewed(folder: &Folder) -> Result<Baseline> {
    let report = report::load(folder)?;
    let manifest = crate::run::Manifest { label: report.label.clone(), ..folder.manifest()? };
    let (rows, _) = folder.rows(&manifest)?;
    let settings =
        crate::judge::Settings { false_alarm_rate: report.false_alarm_rate, accepted_level: None };
    let only_drifted = report.verdict == Verdict::Fail
        && report.errors.is_empty()
        && report.baseline.is_some()
        && report.findings.iter().all(|finding| finding.cause.is_none())
        && crate::judge::judge(&rows, &settings).flags.is_empty();
    let is_clean = report.verdict == Verdict::Pass && report.findings.is_empty() || only_drifted;
    match crate::judge::level(&rows) {
        Some(level) if is_clean && manifest.shard.is_none() => Ok(Baseline::new(&manifest, level)),
        _ => Err(Error::input(
            format!("{} cannot be a baseline", folder.path().display()),
            "accept a whole run that compared logits and passed without findings",
        )),
    }
}

fn show(dir: &Path, key: &str) -> Result<Exit> {
    let (goldens, baselines) = (golden::list(dir)?, baseline::list(dir)?);
    let matching =
        goldens.iter().chain(&baselines).filter(|path| golden::key(path).starts_with(key));
    match matching.collect::<Vec<_>>()[..] {
        [path] if baselines.contains(path) => {
            console::print(&files::to_json(&baseline::read(path)?)?)
        }
        [path] => console::print(&files::to_json(&golden::read(path)?.0)?),
        ref found => {
            return Err(Error::input(
                format!(
                    "{} in {} start with {key:?}",
                    words::count(found.len(), "key"),
                    dir.display()
                ),
                "give one key from `logitdiff golden list`",
            ));
        }
    }
    Ok(Exit::Pass)
}
