//! One invocation of `run` or `record`: its share of a scenario or suite, and where that is saved.

use std::path::{Path, PathBuf};

use super::against::is_same_folder;
use super::members::{Member, Members};
use super::suite::{self, SuiteManifest};
use super::{Device, Done, Folder, JudgeOptions, Judged, Run, resume};
use crate::data::{Manifest, Scenario, Shard, share_of_rate};
use crate::device::Kind;
use crate::reference::source::Choice;
use crate::report::RUNS;
use crate::support::{Error, Progress, Result};

pub struct Job {
    pub members: Members,
    pub backend: Kind,
    pub out: Option<PathBuf>,
    pub resume: bool,
    pub shard: Option<Shard>,
    pub max_memory: Option<u64>,
}

impl Job {
    pub fn run(
        &self,
        options: &JudgeOptions,
        keeps_traces: bool,
        progress: &dyn Progress,
    ) -> Result<Done<Judged>> {
        // Each member's manifest already has its share of the false-alarm rate.
        let suite_size = self.members.suite.as_ref().map(|_| self.members.all.len());
        let options = JudgeOptions { false_alarm_rate: None, suite_size, ..options.clone() };
        let judge = |mut run: Run| {
            let report = run.judge(&options, progress)?;
            if !keeps_traces {
                run.folder.drop_traces(&run.manifest);
            }
            Ok((run, report))
        };
        if let Some(old) = options.against.as_ref().filter(|old| suite::folder(old).is_none()) {
            Folder::open(old)?;
        }
        self.each(Some(&options), judge, progress)
    }

    pub fn record(&self, progress: &dyn Progress) -> Result<Done<Run>> {
        self.each(None, |run| Ok(Run { model: None, ..run }), progress)
    }

    fn each<T>(
        &self,
        judging: Option<&JudgeOptions>,
        then: impl Fn(Run) -> Result<T>,
        progress: &dyn Progress,
    ) -> Result<Done<T>> {
        let Members { suite, all } = &self.members;
        let own: Vec<&Member> = all.iter().filter(|member| !member.batches.is_empty()).collect();
        if own.is_empty() {
            let units: usize = all.iter().map(|member| member.scenario.batch.len()).sum();
            return Err(Error::inconclusive(
                format!("shard {} has nothing to run", self.shard.unwrap_or(Shard::WHOLE)),
                format!("use at most {units} shards: one for each batch size of each scenario"),
            ));
        }
        let name = suite.as_ref().unwrap_or(&all[0].name);
        let out = self.out.clone().or_else(|| Folder::newest(name).filter(|_| self.resume));
        let resumes = self.resume
            && out.as_deref().is_some_and(|it| resume::is_unfinished(it, judging.is_some()));
        let out = out.filter(|_| resumes || self.out.is_some());
        let against = judging.and_then(|it| it.against.as_deref());
        out.as_deref().zip(against).map_or(Ok(()), |(out, old)| refuse_to_replace(out, old))?;
        let reference = judging.filter(|_| against.is_none()).map(|it| &it.reference);
        if suite.is_none() {
            let stopped =
                || Ok(out.as_deref().filter(|_| resumes).and_then(|out| Folder::open(out).ok()));
            return then(self.record_member(
                own[0],
                reference,
                None,
                out.as_deref(),
                stopped,
                progress,
            )?)
            .map(Done::alone);
        }
        let names = |members: &[&Member]| members.iter().map(|it| it.name.clone()).collect();
        let mut manifest =
            SuiteManifest::new(name, names(&Vec::from_iter(all)), names(&own), self.shard);
        let folder = Self::place_suite(out.as_deref(), resumes, &mut manifest)?;
        let (dir, mut members) = (folder.path(), own.into_iter());
        let work = |name: &str| {
            let (id, out) = (manifest.run_id(name), suite::member(dir, name));
            let record = |member| {
                self.record_member(
                    member,
                    reference,
                    Some(id),
                    Some(&out),
                    || manifest.open(dir, name),
                    progress,
                )
            };
            members.next().map(|member| then(record(member)?)).transpose()
        };
        Done::of_suite(folder.clone(), &manifest.own_members, work, progress)
    }

    fn place_suite(
        out: Option<&Path>,
        resumes: bool,
        manifest: &mut SuiteManifest,
    ) -> Result<Folder> {
        let folder = match out.filter(|_| resumes).and_then(suite::folder) {
            Some(out) => {
                let (folder, saved) =
                    (Folder::at(out.to_owned()).locked()?, SuiteManifest::read(out)?);
                if saved.shard != manifest.shard {
                    let was = saved.shard.map_or("not given".into(), |shard| shard.to_string());
                    return Err(resume::refusal(out, format!("--shard was {was}")));
                } else if (&saved.name, &saved.members) != (&manifest.name, &manifest.members) {
                    let how = "the suite, --model or --dtype gave other members";
                    return Err(resume::refusal(out, how));
                }
                manifest.id = saved.id;
                folder
            }
            None => Folder::create(out, &manifest.name)?,
        };
        manifest.save(folder.path()).map(|()| folder)
    }

    /// `stopped` finds the folder to resume.
    fn record_member(
        &self,
        Member { scenario, command, batches, .. }: &Member,
        reference: Option<&Choice>,
        id: Option<String>,
        out: Option<&Path>,
        stopped: impl FnOnce() -> Result<Option<Folder>>,
        progress: &dyn Progress,
    ) -> Result<Run> {
        let mut manifest = Manifest::of(scenario, self.backend.name, command.clone());
        manifest.false_alarm_rate =
            share_of_rate(scenario.false_alarm_rate, batches.len(), scenario.batch.len());
        (manifest.shard, manifest.id) = (self.shard, id.unwrap_or(manifest.id));
        manifest.cells.retain(|cell| batches.contains(&cell.batch));
        let place = |scenario: &Scenario, manifest: &mut Manifest| {
            let Some(folder) = self.resume.then(stopped).transpose()?.flatten() else {
                return Folder::create(out, &scenario.name);
            };
            let folder = folder.locked()?;
            *manifest = resume::take_up(&folder, scenario, manifest.clone())?;
            Ok(folder)
        };
        Run::record_on(
            Device::BuiltIn(self.backend, self.max_memory),
            scenario.clone(),
            manifest,
            reference,
            place,
            progress,
        )
    }
}

/// The run in `out` is about to move aside, and the new one would be compared with itself.
fn refuse_to_replace(out: &Path, old: &Path) -> Result<()> {
    let old = if old.is_file() { old.with_file_name(".") } else { old.to_owned() };
    if is_same_folder(out, &old) || is_same_folder(&out.join(RUNS), &old.join("..")) {
        return Err(Error::input(
            format!("--against names the run in --out, {}, which this one replaces", out.display()),
            "give the new run a folder of its own",
        ));
    }
    Ok(())
}
