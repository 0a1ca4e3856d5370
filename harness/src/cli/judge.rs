//! The reference's half of a run, which `run`, `judge` and `merge` share.

use std::path::{Path, PathBuf};

use super::Exit;
use super::console::{self, Console};
use super::judging::{self, Judging};
use crate::error::{Error, Result};
use crate::golden::baseline::Owner;
use crate::golden::{self, Store, Unusable};
use crate::measure::Reference;
use crate::model::Model;
use crate::progress::Progress;
use crate::report::suite::{Member, Summary};
use crate::report::{self, Report, words};
use crate::run::suite::SuiteManifest;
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
        let causes: Vec<String> =
            crate::fault::KINDS.iter().map(|it| it.name.to_string()).collect();
        self.known_failures.as_deref().map_or(Ok(Vec::new()), |path| known::read(path, &causes))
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

    /// `is_alone` unless the run is a member of a suite.
    pub fn judge(self, flags: &Flags, is_alone: bool, progress: &dyn Progress) -> Result<Judged> {
        let Self { folder, mut manifest, model } = self;
        manifest.label = flags.judging.label.clone().or(manifest.label);
        let (folder, manifest) = (&folder, &manifest);
        let mut terms = run::Terms { known: flags.known()?, ..run::Terms::default() };
        if is_alone {
            terms.notes = known::unmatched(&terms.known, &[manifest]);
        }
        let mut reference = None;
        if let Some(model) = model.as_ref().filter(|_| folder.has_rows(manifest)) {
            let store = Store::open(flags.goldens.as_deref(), model, manifest.precision)?;
            let made = Reference::new(model, manifest.precision, flags.judging.max_memory)?;
            let reference = reference.insert(made.with_goldens(store));
            let versions = run::reduce(reference, folder, manifest, progress)?;
            terms.doubts.extend((versions.len() > 1).then(|| {
                let versions = words::list(versions);
                format!("The rows together: versions {versions} of the reference measured them")
            }));
            reference.goldens.iter().for_each(|store| note_unusable(store, &mut terms));
        }
        let goldens = flags.goldens.clone().unwrap_or_else(golden::default_dir);
        match Owner::of(manifest).find(&goldens) {
            Ok(baseline) => terms.baseline = baseline,
            Err(error) => terms.doubts.push(format!("The baseline was not used: {error}")),
        }
        let report = run::conclude_on(&terms, reference.as_ref(), folder, manifest, progress)?;
        Ok(Judged { folder: folder.clone(), manifest: manifest.clone(), report })
    }
}

pub struct Judged {
    pub folder: Folder,
    pub manifest: Manifest,
    pub report: Report,
}

impl Flags {
    /// Adds runs to the history. What fails here must not hide their verdict.
    fn add_to_history<'j>(&self, runs: impl IntoIterator<Item = &'j Judged>) -> Vec<Error> {
        // A shard is only a part of the night's run, which `merge` adds whole.
        let whole = runs.into_iter().filter(|run| run.manifest.shard.is_none());
        let add = |run: &Judged| {
            report::history::add(self.history.as_ref()?, &run.report, &run.folder).err()
        };
        whole.filter_map(add).take(1).collect()
    }

    fn print_entries<'j>(&self, runs: impl IntoIterator<Item = &'j Judged>) {
        let findings = runs.into_iter().flat_map(|run| &run.report.findings);
        let entries = findings.filter_map(|finding| finding.known_failure_entry.as_ref());
        if let Some(list) = self.known_failures.as_ref().filter(|_| !self.judging.json) {
            for entry in entries {
                let text =
                    format!("\nTo pass until it is fixed, add to {}:\n\n{entry}", list.display());
                console::print(&(escape::terminal_block(&text) + "\n"));
            }
        }
    }

    pub fn show(&self, run: &Judged) -> Result<Exit> {
        let exit = judging::show(&run.report, &run.folder, self.judging.json)?;
        self.print_entries([run]);
        Ok(exit.despite(&self.add_to_history([run])))
    }

    /// Saves and prints the summary of a suite. `refusals` are those of members that could not run.
    pub fn show_suite(
        &self,
        dir: &Path,
        runs: Vec<(String, Option<Judged>)>,
        mut refusals: Vec<Error>,
    ) -> Result<Exit> {
        let judged = || runs.iter().filter_map(|(_, run)| run.as_ref());
        let manifests: Vec<&Manifest> = judged().map(|run| &run.manifest).collect();
        let mut notes = known::unmatched(&self.known()?, &manifests);
        notes.retain(|_| manifests.len() == runs.len());
        let member = |(name, run): &(String, Option<Judged>)| Member {
            name: name.clone(),
            judged: run.as_ref().map(|run| (run.folder.clone(), run.report.clone())),
        };
        let summary = Summary::new(runs.iter().map(member).collect(), notes);
        report::suite::save(dir, &summary)?;
        let mut json = report::suite::as_json(&summary);
        if let Some(refusal) = refusals.first() {
            json["error"] = console::error_json(refusal);
        }
        files::write_json(&dir.join("report.json"), &json)?;
        if self.judging.json {
            console::print(&files::to_json(&json)?);
        } else {
            let (width, colour) = judging::screen();
            console::print(&report::suite::as_terminal(&summary, width, colour));
            console::print(&format!("\nSaved in {}\n", judging::saved_in(dir)));
        }
        self.print_entries(judged());
        refusals.extend(self.add_to_history(judged()));
        Ok(Exit::from(summary.verdict()).despite(&refusals))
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
        recorded.judge(&args.flags, report::suite::folder(&args.run).is_none(), &progress)
    };
    let Some(dir) = report::suite::folder(&args.run) else {
        return args.flags.show(&judge(Folder::open(&args.run)?.locked()?, 1)?);
    };
    let (_lock, suite) = (Folder::at(dir.to_owned()).locked()?, SuiteManifest::read(dir)?);
    let mut runs = Vec::new();
    for name in &suite.own_members {
        progress.note(&format!("== {name}"));
        let judged = suite.open(dir, name)?.map(|folder| judge(folder, suite.members.len()));
        runs.push((name.clone(), judged.transpose()?));
    }
    args.flags.show_suite(dir, runs, Vec::new())
}
