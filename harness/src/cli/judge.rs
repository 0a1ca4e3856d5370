//! The reference's half of a run, which `run`, `judge` and `merge` share.

use std::path::{Path, PathBuf};

use super::Exit;
use super::console::{self, Console};
use super::judging::{self, Judging};
use crate::error::Result;
use crate::golden::baseline::Owner;
use crate::golden::{self, Store, Unusable};
use crate::measure::Reference;
use crate::model::Model;
use crate::progress::Progress;
use crate::report::{self, Report, words};
use crate::run::suite::{self, SuiteManifest};
use crate::run::{self, Folder, Manifest, known};
use crate::{escape, files};

/// Unusable goldens that a report names one by one.
const GOLDENS_NAMED: usize = 3;

#[derive(clap::Args)]
#[group(id = "judge-flags")]
pub struct Flags {
    #[command(flatten)]
    pub judging: Judging,

    /// Where goldens and baselines are kept; a stale or damaged one exits 4 [default: the cache]
    #[arg(long, value_name = "DIR")]
    goldens: Option<PathBuf>,

    /// Add the run to the history in this folder, and draw its trend page
    #[arg(long, value_name = "DIR")]
    history: Option<PathBuf>,

    /// A TOML list of findings that do not fail the job
    #[arg(long, value_name = "FILE")]
    known_failures: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Args {
    /// The folder that `record` wrote
    run: PathBuf,

    /// Where the recorded model is on this machine
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: Option<String>,

    #[command(flatten)]
    flags: Flags,
}

/// A run whose device work is done.
pub struct Recorded {
    pub folder: Folder,
    pub manifest: Manifest,
    /// None where there are no rows to judge.
    pub model: Option<Model>,
}

impl Flags {
    fn known(&self) -> Result<Vec<known::Known>> {
        self.known_failures.as_deref().map_or(Ok(Vec::new()), known::read)
    }

    /// Refuses what would otherwise be found wrong only after the device's work.
    pub fn check(&self) -> Result<()> {
        self.known()?;
        [&self.goldens, &self.history].into_iter().flatten().try_for_each(|d| files::create_dir(d))
    }
}

impl Recorded {
    /// `model` says where the recorded model is, if not where it was.
    pub fn open(folder: Folder, model: Option<&str>, progress: &dyn Progress) -> Result<Self> {
        let manifest = folder.manifest()?;
        if !folder.has_rows(&manifest) {
            return Ok(Self { folder, manifest, model: None });
        }
        let model = manifest.model.load(model, progress)?;
        Ok(Self { folder, manifest, model: Some(model) })
    }

    pub fn judge(&self, flags: &Flags, progress: &dyn Progress) -> Result<Report> {
        let Self { folder, manifest, model } = self;
        let mut terms = run::Terms { known: flags.known()?, ..run::Terms::default() };
        let mut reference = None;
        if let Some(model) = model.as_ref().filter(|_| folder.has_rows(manifest)) {
            let store = Store::open(flags.goldens.as_deref(), model, manifest.precision)?;
            let made = Reference::new(model, manifest.precision, flags.judging.max_memory)?;
            let reference = reference.insert(made.with_goldens(store));
            run::reduce(reference, folder, manifest, progress)?;
            reference.goldens.iter().for_each(|store| note_unusable(store, &mut terms));
        }
        let goldens = flags.goldens.clone().unwrap_or_else(golden::default_dir);
        match Owner::of(manifest).find(&goldens) {
            Ok(baseline) => terms.baseline = baseline,
            Err(error) => terms.doubts.push(format!("The baseline was not used: {error}")),
        }
        let report = run::conclude_on(&terms, reference.as_ref(), folder, manifest, progress)?;
        // A shard is only a part of the night's run, which `merge` adds whole.
        if let Some(history) = flags.history.as_ref().filter(|_| manifest.shard.is_none()) {
            report::history::add(history, &report, folder)?;
        }
        Ok(report)
    }
}

fn note_unusable(store: &Store, terms: &mut run::Terms) {
    let mut problems = store.problems();
    let more = problems.split_off(problems.len().min(GOLDENS_NAMED)).len();
    let (list, outcome) = match store.unusable {
        Unusable::Keep => (&mut terms.doubts, "`logitdiff golden build` replaces it"),
        Unusable::Replace => (&mut terms.notes, "it was made again"),
    };
    list.extend(problems.iter().map(|problem| format!("The golden {problem}; {outcome}")));
    list.extend(
        (more > 0).then(|| format!("The same holds for {}", words::count(more, "other golden"))),
    );
}

pub fn run(args: &Args) -> Result<Exit> {
    let progress = Console::default();
    args.flags.check()?;
    let judge = |folder: Folder, members: usize| {
        let mut recorded = Recorded::open(folder, args.model.as_deref(), &progress)?;
        if let Some(rate) = args.flags.judging.false_alarm_rate {
            recorded.manifest.false_alarm_rate = crate::judge::share_of_rate(rate, 1, members);
        }
        recorded.judge(&args.flags, &progress)
    };
    let Some(dir) = report::suite::folder(&args.run) else {
        let folder = Folder::open(&args.run)?;
        return judging::show(&judge(folder.clone(), 1)?, &folder, args.flags.judging.json);
    };
    let members = SuiteManifest::read(dir)?.members;
    for name in &members {
        if let Ok(folder) = Folder::open(&suite::member(dir, name)) {
            progress.note(&format!("== {name}"));
            judge(folder, members.len())?;
        }
    }
    show_suite(dir, args.flags.judging.json)
}

/// Saves and prints the summary of a suite's members.
pub fn show_suite(dir: &Path, json: bool) -> Result<Exit> {
    let members = report::suite::members(dir)?;
    report::suite::save(dir, &members)?;
    let summary = report::suite::as_json(&members);
    files::write_json(&dir.join("report.json"), &summary)?;
    if json {
        console::print(&files::to_json(&summary)?);
    } else {
        let (width, colour) = judging::screen();
        console::print(&report::suite::as_terminal(&members, width, colour));
        console::print(&format!("\nSaved in {}\n", escape::terminal_line(&dir.to_string_lossy())));
    }
    Ok(report::suite::verdict(&members).into())
}
