//! `merge`: joins shards, and judges them as one run.

use std::path::{Path, PathBuf};

use super::console::Console;
use super::judge::{self, Recorded};
use super::{Exit, judging};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::report::{self, Report, words};
use crate::run::merge::{self, Part};
use crate::run::suite::{self, SuiteManifest};
use crate::run::{Folder, Shard};

#[derive(clap::Args)]
pub struct Args {
    /// The folders that `run --shard` or `record --shard` wrote
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,

    /// Where the recorded model is on this machine
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: Option<String>,

    /// Where to save the whole run [default: a new folder under logitdiff-runs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    flags: judge::Flags,
}

pub fn run(args: &Args) -> Result<Exit> {
    let progress = Console::default();
    args.flags.check()?;
    let out = args.out.as_ref().and_then(|out| out.canonicalize().ok());
    if out.is_some() && args.runs.iter().any(|run| run.canonicalize().ok() == out) {
        return Err(Error::input("--out is one of the shards", "merge into a folder of its own"));
    }
    if args.runs.iter().any(|run| report::suite::folder(run).is_some()) {
        return args.merge_suites(&progress);
    }
    let parts = args.runs.iter().map(|run| Part::open(run)).collect::<Result<Vec<_>>>()?;
    let shards = args.runs.iter().zip(&parts).map(|(run, part)| (&**run, part.manifest.shard));
    let missing = merge::missing(&shards.collect::<Vec<_>>())?;
    merge::check(&parts)?;
    let folder = Folder::create(args.out.as_deref(), &parts[0].manifest.scenario)?;
    let report = args.join(&parts, &missing, &folder, 1, &progress)?;
    judging::show(&report, &folder, args.flags.judging.json)
}

impl Args {
    fn join(
        &self,
        parts: &[Part],
        missing: &[Shard],
        folder: &Folder,
        members: usize,
        progress: &dyn Progress,
    ) -> Result<Report> {
        let mut manifest = merge::join(parts, folder)?;
        if let Some(rate) = self.flags.judging.false_alarm_rate {
            manifest.false_alarm_rate = crate::judge::share_of_rate(rate, 1, members);
        }
        manifest.missing_shards = missing.to_vec();
        folder.save(&manifest)?;
        let recorded = Recorded::open(folder.clone(), self.model.as_deref(), progress)?;
        let report = recorded.judge(&self.flags, progress)?;
        folder.drop_traces(&manifest);
        Ok(report)
    }

    fn merge_suites(&self, progress: &dyn Progress) -> Result<Exit> {
        let mut shards: Vec<(&Path, SuiteManifest)> = Vec::new();
        for run in &self.runs {
            let lone = || merge::foreign(run, &self.runs[0], "it is no suite's folder");
            let dir = report::suite::folder(run).ok_or_else(lone)?;
            let manifest = SuiteManifest::read(dir)?;
            if shards.first().is_some_and(|(_, first)| first.members != manifest.members) {
                return Err(merge::foreign(run, &self.runs[0], "it lists other runs"));
            }
            shards.push((dir, manifest));
        }
        let missing =
            merge::missing(&shards.iter().map(|(dir, m)| (*dir, m.shard)).collect::<Vec<_>>())?;
        if !missing.is_empty() {
            progress.note(&format!("warning: shard {} is missing", words::list(&missing)));
        }
        let whole = SuiteManifest { shard: None, ..shards[0].1.clone() };
        let parts_of = |name: &String| {
            let folders = shards.iter().map(|(dir, _)| suite::member(dir, name));
            let started = folders.filter(|folder| Folder::open(folder).is_ok());
            let parts = started.map(|folder| Part::open(&folder)).collect::<Result<Vec<_>>>()?;
            merge::check(&parts).map(|()| parts)
        };
        let members = whole.members.iter().map(parts_of).collect::<Result<Vec<_>>>()?;
        let dir = Folder::create(self.out.as_deref(), &whole.name)?;
        whole.save(dir.path(), &whole.members)?;
        for (name, parts) in
            whole.members.iter().zip(members).filter(|(_, parts)| !parts.is_empty())
        {
            progress.note(&format!("== {name}"));
            let folder = Folder::create(Some(&suite::member(dir.path(), name)), name)?;
            self.join(&parts, &missing, &folder, whole.members.len(), progress)?;
        }
        judge::show_suite(dir.path(), self.flags.judging.json)
    }
}
