//! `merge`: joins shards, and judges them as one run.

use std::path::{Path, PathBuf};

use super::Exit;
use super::console::Console;
use super::judge::{self, Judged, Recorded};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::report::{self, words};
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
    args.flags.show(&args.join(&parts, &missing, &folder, None, &progress)?)
}

impl Args {
    fn join(
        &self,
        parts: &[Part],
        missing: &[Shard],
        folder: &Folder,
        suite: Option<(&SuiteManifest, &str)>,
        progress: &dyn Progress,
    ) -> Result<Judged> {
        let id =
            suite.and_then(|(suite, name)| suite.run_id(name)).unwrap_or_else(crate::run::new_id);
        let members = suite.map_or(1, |(suite, _)| suite.members.len());
        let mut manifest = merge::join(parts, folder, id)?;
        if let Some(rate) = self.flags.judging.false_alarm_rate {
            manifest.false_alarm_rate = crate::judge::share_of_rate(rate, 1, members);
        }
        manifest.missing_shards = missing.to_vec();
        folder.save(&manifest)?;
        let recorded = Recorded::open(folder.clone(), self.model.as_deref(), progress)?;
        let judged = recorded.judge(&self.flags, suite.is_none(), progress)?;
        folder.drop_traces(&manifest);
        Ok(judged)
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
        let SuiteManifest { name, members, .. } = &shards[0].1;
        let whole = SuiteManifest::new(name, members.clone(), members.clone(), None);
        let parts_of = |name: &String| {
            let mut parts = Vec::new();
            for (dir, shard) in shards.iter().filter(|(_, it)| it.own_members.contains(name)) {
                parts.extend(shard.open(dir, name)?.map(|it| Part::open(it.path())).transpose()?);
            }
            merge::check(&parts).map(|()| parts)
        };
        let members = whole.members.iter().map(parts_of).collect::<Result<Vec<_>>>()?;
        let dir = Folder::create(self.out.as_deref(), &whole.name)?;
        whole.save(dir.path())?;
        let mut runs = Vec::new();
        for (name, parts) in whole.members.iter().zip(members) {
            progress.note(&format!("== {name}"));
            let join = || {
                let folder = Folder::create(Some(&suite::member(dir.path(), name)), name)?;
                self.join(&parts, &missing, &folder, Some((&whole, name)), progress)
            };
            runs.push((name.clone(), (!parts.is_empty()).then(join).transpose()?));
        }
        self.flags.show_suite(dir.path(), runs, Vec::new())
    }
}
