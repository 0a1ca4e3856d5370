//! What became of a lone run, or of each member of a suite.

use std::path::Path;

use super::suite::{self, SuiteManifest};
use super::{Folder, JudgeOptions, Run, reports};
use crate::data::{Manifest, Report};
use crate::judge::known;
use crate::report::suite::{Member, Summary};
use crate::support::{Error, Progress, Result};

pub type Judged = (Run, Report);

pub struct Done<T> {
    /// Stays locked until this is dropped.
    pub suite: Option<Folder>,
    /// By name. None for a member that did not run.
    pub runs: Vec<(String, Option<T>)>,
    /// Bad input that stopped one member of a suite, and not the others.
    pub refusals: Vec<Error>,
}

impl<T> Done<T> {
    pub fn alone(run: T) -> Self {
        Self { suite: None, runs: vec![(String::new(), Some(run))], refusals: Vec::new() }
    }

    /// Does `work` on each named member of the suite in `folder`.
    pub fn of_suite<'n>(
        folder: Folder,
        names: impl IntoIterator<Item = &'n String>,
        mut work: impl FnMut(&str) -> Result<Option<T>>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut done = Self { suite: Some(folder), runs: Vec::new(), refusals: Vec::new() };
        for name in names {
            progress.note(&format!("== {name}"));
            let run = work(name).or_else(|error| match error {
                Error::Input { .. } => {
                    progress.end();
                    done.refusals.push(error.within(name));
                    Ok(None)
                }
                error => Err(error),
            });
            done.runs.push((name.clone(), run?));
        }
        Ok(done)
    }

    pub fn finished(&self) -> impl Iterator<Item = &T> {
        self.runs.iter().filter_map(|(_, run)| run.as_ref())
    }
}

impl Done<Judged> {
    pub fn summary(&self, options: &JudgeOptions) -> Result<Summary> {
        let manifests: Vec<&Manifest> = self.finished().map(|(run, _)| &run.manifest).collect();
        let mut notes = known::unmatched(&options.known()?, &manifests);
        notes.retain(|_| manifests.len() == self.runs.len());
        let missing = manifests.first().map_or(&[][..], |it| &it.missing_shards);
        notes.extend(missing.iter().map(|shard| format!("Shard {shard} is missing")));
        let member = |(name, run): &(String, Option<Judged>)| Member {
            name: name.clone(),
            report: run.as_ref().map(|(_, report)| report.clone()),
        };
        Ok(Summary::new(self.runs.iter().map(member).collect(), notes))
    }

    pub fn add_to_history(&mut self, dir: &Path) -> Result<()> {
        // A shard is only a part of the night's run, which `merge` adds whole.
        let finished = self.runs.iter_mut().filter_map(|(_, run)| run.as_mut());
        let mut whole = finished.filter(|(run, _)| run.manifest.shard.is_none());
        whole.try_for_each(|(run, report)| reports::add_to_history(dir, &run.folder, report))
    }
}

/// Judges the run or the suite that is saved at `path`.
pub fn judge_saved(
    path: &Path,
    options: &JudgeOptions,
    progress: &dyn Progress,
) -> Result<Done<Judged>> {
    let judge = |mut run: Run, options: &JudgeOptions| {
        run.judge(options, progress).map(|report| (run, report))
    };
    let Some(dir) = suite::folder(path) else {
        return judge(Run::open(path)?, options).map(Done::alone);
    };
    let (folder, suite) = (Folder::at(dir.to_owned()).locked()?, SuiteManifest::read(dir)?);
    let options = JudgeOptions { suite_size: Some(suite.members.len()), ..options.clone() };
    let member =
        |name: &str| suite.open(dir, name)?.map(|it| judge(Run::at(it)?, &options)).transpose();
    Done::of_suite(folder, &suite.own_members, member, progress)
}
