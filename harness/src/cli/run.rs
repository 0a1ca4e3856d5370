//! `run`, and its first half `record`.

use std::path::{Path, PathBuf};

use super::Exit;
use super::console::{self, Console};
use super::judge::{self, Recorded};
use super::members::{Member, Members};
use crate::backend::{self, Job, Kind, Options};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::progress::Progress;
use crate::run::suite::{self, SuiteManifest};
use crate::run::{self, Folder, Manifest, ModelId, Shard, resume};
use crate::scenario::Scenario;
use crate::{escape, files};

#[derive(clap::Args)]
#[group(id = "run")]
pub struct Args {
    /// What runs the model
    #[arg(long, value_enum)]
    backend: Kind,

    #[command(flatten)]
    scenario: super::scenario::Flags,

    /// Where to save the run [default: a new folder under logitdiff-runs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Go on with the run in --out, or else the newest of this scenario, keeping finished work
    #[arg(long)]
    resume: bool,

    /// Run only this share of the batch sizes, for `merge` to join
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,

    /// Keep the device's logits once they are judged
    #[arg(long)]
    keep_traces: bool,

    #[command(flatten)]
    flags: judge::Flags,

    #[command(flatten)]
    options: Options,
}

type ByMember<T> = Vec<(String, Option<T>)>;

/// Where a job's members are saved.
struct Place {
    /// None leaves a lone scenario to get a new folder, once it is known to be able to start.
    out: Option<PathBuf>,
    /// Its folder stays locked until the job ends.
    suite: Option<(Folder, SuiteManifest)>,
}

impl Args {
    fn members(&self) -> Result<Members> {
        let settle = |mut scenario: Scenario| {
            scenario.backend = self.options.clone().or(scenario.backend);
            if let (Kind::Neuron, Some(dir)) = (self.backend, &scenario.backend.compiled) {
                backend::neuron::Compiled::read(dir)?.settle(&mut scenario);
            }
            scenario.label = self.flags.judging.label.clone().or(scenario.label);
            self.scenario.over(scenario)
        };
        let (rate, shard) =
            (self.flags.judging.false_alarm_rate, self.shard.unwrap_or(Shard::WHOLE));
        let members = Members::new(&self.scenario, rate, shard, settle)?;
        if members.own().next().is_none() {
            let units: usize = members.all.iter().map(|member| member.scenario.batch.len()).sum();
            return Err(Error::inconclusive(
                format!("shard {shard} has nothing to run"),
                format!("use at most {units} shards: one for each batch size of each scenario"),
            ));
        }
        Ok(members)
    }

    fn place(&self, members: &Members) -> Result<Place> {
        let name = members.suite.as_ref().unwrap_or(&members.all[0].name);
        let out = self.out.clone().or_else(|| Folder::newest(name).filter(|_| self.resume));
        if members.suite.is_none() {
            return Ok(Place { out, suite: None });
        }
        let names = members.all.iter().map(|member| member.name.clone()).collect();
        let own = members.own().map(|member| member.name.clone()).collect();
        let mut manifest = SuiteManifest::new(name, names, own, self.shard);
        let folder = match out {
            Some(out) if self.resume && out.join(suite::MANIFEST).exists() => {
                let (folder, saved) =
                    (Folder::at(out.clone()).locked()?, SuiteManifest::read(&out)?);
                if saved.shard != manifest.shard {
                    let was = saved.shard.map_or("not given".into(), |shard| shard.to_string());
                    return Err(resume::refusal(&out, format!("--shard was {was}")));
                } else if (&saved.name, &saved.members) != (&manifest.name, &manifest.members) {
                    let how = "the suite, --model or --dtype gave other members";
                    return Err(resume::refusal(&out, how));
                }
                manifest.id = saved.id;
                folder
            }
            out => Folder::create(out.as_deref(), name)?,
        };
        manifest.save(folder.path())?;
        Ok(Place { out: Some(folder.path().to_owned()), suite: Some((folder, manifest)) })
    }

    fn record(&self, member: &Member, place: &Place, progress: &dyn Progress) -> Result<Recorded> {
        let mut scenario = member.scenario.clone();
        let (name, revision) = (scenario.model.clone(), scenario.revision.clone());
        let asked = ModelId { name, revision, fingerprint: None };
        let (own, all) = (member.batches.len(), scenario.batch.len());
        let rate = crate::judge::share_of_rate(scenario.false_alarm_rate, own, all);
        let command = member.command.clone();
        let mut manifest =
            Manifest::new(command, scenario.name.clone(), asked, scenario.recipe(), rate);
        manifest.backend.name = self.backend.to_string();
        manifest.shard = self.shard;
        manifest.label = scenario.label.clone();
        if let Some((_, suite)) = &place.suite {
            manifest.id = suite.run_id(&member.name).or(manifest.id);
        }
        manifest.set_plan(crate::drive::outline(&scenario));
        manifest.cells.retain(|cell| member.batches.contains(&cell.batch));

        let present =
            run::check_backend(backend::precheck(self.backend, &scenario.backend), &mut manifest)?;
        let load = |()| Model::load(&scenario.model, scenario.revision.as_deref(), progress);
        let model = present.map(load).transpose()?;
        let (mut prompts, memory) = (Vec::new(), self.flags.judging.max_memory);
        if let Some(model) = &model {
            prompts = scenario.tokenise(model)?;
            run::check_memory(
                &Job { kind: self.backend, scenario: &scenario, model, memory },
                &prompts,
            )?;
            manifest.model = ModelId::of(model)?;
            (scenario.model, scenario.revision) =
                (manifest.model.name.clone(), model.revision.clone());
        }
        let out = place.of(member);
        let stopped = match (&place.suite, &out) {
            _ if !self.resume => None,
            (Some((dir, suite)), _) => suite.open(dir.path(), &member.name)?,
            (None, out) => out.as_deref().and_then(|out| Folder::open(out).ok()),
        };
        let folder = match stopped {
            Some(folder) => {
                let folder = folder.locked()?;
                manifest = resume::take_up(&folder, &scenario, manifest)?;
                folder
            }
            None => Folder::create(out.as_deref(), &scenario.name)?,
        };
        if !folder.has_rows(&manifest) {
            files::write(&folder.scenario(), scenario.to_toml()?.as_bytes())?;
        }
        folder.save(&manifest)?;
        let Some(model) = model else { return Recorded::open(folder, None, progress) };
        let job = Job { kind: self.backend, scenario: &scenario, model: &model, memory };
        run::record(&job, &prompts, &folder, &mut manifest, progress)?;
        Ok(Recorded { folder, manifest, model: Some(model) })
    }
}

impl Place {
    fn of(&self, member: &Member) -> Option<PathBuf> {
        self.suite().map(|dir| suite::member(dir, &member.name)).or(self.out.clone())
    }

    fn suite(&self) -> Option<&Path> {
        self.suite.as_ref().map(|(folder, _)| folder.path())
    }

    /// Does `work` on each member. Bad input in one of a suite's does not stop the others.
    fn each<T>(
        &self,
        members: &Members,
        progress: &dyn Progress,
        work: impl Fn(&Member) -> Result<T>,
    ) -> Result<(ByMember<T>, Vec<Error>)> {
        let (mut done, mut refusals) = (Vec::new(), Vec::new());
        for member in members.own() {
            if self.suite.is_some() {
                progress.note(&format!("== {}", member.name));
            }
            let result = match work(member) {
                Err(error @ Error::Input { .. }) if self.suite.is_some() => {
                    progress.end();
                    refusals.push(error.within(&member.name));
                    None
                }
                result => Some(result?),
            };
            done.push((member.name.clone(), result));
        }
        Ok((done, refusals))
    }
}

pub fn run(args: &Args) -> Result<Exit> {
    let (progress, members) = (Console::default(), args.members()?);
    args.flags.check()?;
    let place = args.place(&members)?;
    let (runs, refusals) = place.each(&members, &progress, |member| {
        let recorded = args.record(member, &place, &progress)?;
        let judged = recorded.judge(&args.flags, place.suite.is_none(), &progress)?;
        if !args.keep_traces {
            judged.folder.drop_traces(&judged.manifest);
        }
        Ok(judged)
    })?;
    match (place.suite(), &runs[..]) {
        (None, [(_, Some(run))]) => args.flags.show(run),
        (dir, _) => args.flags.show_suite(dir.unwrap_or(Path::new("")), runs, refusals),
    }
}

pub fn record(args: &Args) -> Result<Exit> {
    let (progress, members) = (Console::default(), args.members()?);
    let place = args.place(&members)?;
    let (recorded, refusals) = place.each(&members, &progress, |member| {
        let Recorded { folder, manifest, .. } = args.record(member, &place, &progress)?;
        for run::BatchFailure { batch, failure } in &manifest.failures {
            let at = batch.map_or_else(String::new, |batch| format!("batch {batch}: "));
            let help =
                failure.remedy.as_ref().map_or_else(String::new, |r| format!("\n  help: {r}"));
            progress.note(&format!("error: {at}{}{help}", failure.message));
        }
        Ok((folder, manifest))
    })?;
    let recorded: Vec<_> = recorded.into_iter().filter_map(|(_, run)| run).collect();
    let dir = place.suite().unwrap_or_else(|| recorded[0].0.path());
    console::print(&match (args.flags.judging.json, place.suite.is_some()) {
        (true, true) => {
            let mut json = serde_json::json!(SuiteManifest::read(dir)?);
            refusals.first().into_iter().for_each(|it| json["error"] = console::error_json(it));
            files::to_json(&json)?
        }
        (true, false) => files::to_json(&recorded[0].1)?,
        (false, _) => {
            let is_part = args.shard.is_some_and(|shard| shard.count > 1);
            let (verb, rest) = if is_part { ("merge", " OTHER_SHARDS...") } else { ("judge", "") };
            let next = escape::shell_command(&["logitdiff", verb, &dir.to_string_lossy()]) + rest;
            format!("Recorded, not yet judged. On any machine: {}\n", escape::terminal_line(&next))
        }
    });
    let exit = if recorded.iter().any(|(_, manifest)| !manifest.failures.is_empty()) {
        Exit::Error
    } else if recorded.iter().all(|(folder, manifest)| folder.has_rows(manifest)) {
        Exit::Pass
    } else {
        Exit::Inconclusive
    };
    Ok(exit.despite(&refusals))
}
