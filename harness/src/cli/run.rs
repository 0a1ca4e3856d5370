//! `run`, and its first half `record`.

use std::path::PathBuf;

use super::console::{self, Console};
use super::exit::Exit;
use super::{judge, judging};
use crate::data::{BatchFailure, Scenario, Shard};
use crate::device::{BackendFlags, Kind};
use crate::pipeline::suite::SuiteManifest;
use crate::pipeline::{Job, Members, Run};
use crate::support::{Progress, Result, escape, files};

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

    /// Go on with the run in --out, or else the newest of this scenario, if it is unfinished
    #[arg(long)]
    resume: bool,

    /// Run only this share of the batch sizes, for `merge` to join
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,

    /// Run only this member of a suite, by the name that its report gives
    #[arg(long, value_name = "NAME", conflicts_with = "shard", allow_hyphen_values = true)]
    member: Option<String>,

    /// Keep the device's logits once they are judged
    #[arg(long)]
    keep_traces: bool,

    #[command(flatten)]
    against: judge::Against,

    #[command(flatten)]
    flags: judge::Flags,

    #[command(flatten)]
    options: BackendFlags,
}

impl Args {
    fn job(&self, progress: &dyn Progress) -> Result<Job> {
        let Self { backend, resume, shard, flags: judge::Flags { ref judging, .. }, .. } = *self;
        let settle = |mut scenario: Scenario| {
            backend.settle(&self.options, &mut scenario)?;
            scenario.label = judging.label.clone().or(scenario.label);
            self.scenario.over(scenario)
        };
        let (words, share) = (judging::repeat_words("run"), shard.unwrap_or(Shard::WHOLE));
        let mut members =
            Members::new(self.scenario.source(), &words, judging.false_alarm_rate, share, settle)?
                .with_stand_ins(self.member.as_deref(), share, &judging.reference, progress)?;
        if let Some(name) = &self.member {
            members = members.only(name)?;
        }
        if let Some(command) = judging::calling_command() {
            members.all.iter_mut().for_each(|member| member.command.clone_from(&command));
        }
        let mut for_backend = self.options.clone();
        if members.all.iter().any(|member| member.scenario.awaits_sweep()) {
            for_backend.0.set("seq_len", false);
        }
        backend.ignored(&for_backend).iter().for_each(|warning| progress.note(warning));
        Ok(Job {
            members,
            backend,
            out: self.out.clone(),
            resume,
            shard,
            max_memory: judging.max_memory,
        })
    }
}

pub fn run(args: &Args) -> Result<Exit> {
    let progress = Console::default();
    let (job, options) = (args.job(&progress)?, args.against.over(args.flags.options(None)?));
    args.flags.show(job.run(&options, args.keep_traces, &progress)?, &options)
}

pub fn record(args: &Args) -> Result<Exit> {
    let progress = Console::default();
    for flag in args.flags.given().chain(args.against.given()) {
        progress.note(&format!("warning: `record` ignores {flag}; give it to `judge` or `merge`"));
    }
    let done = args.job(&progress)?.record(&progress)?;
    let runs: Vec<&Run> = done.finished().collect();
    for BatchFailure { batch, failure } in runs.iter().flat_map(|run| &run.manifest.failures) {
        let at = batch.map_or_else(String::new, |batch| format!("batch {batch}: "));
        let help = failure.remedy.as_ref().map_or_else(String::new, |r| format!("\n  help: {r}"));
        progress.note(&format!("error: {at}{}{help}", failure.message));
    }
    let dir = done.suite.as_ref().map_or_else(|| runs[0].path(), |folder| folder.path());
    console::print(&match (args.flags.judging.json, done.suite.is_some()) {
        (true, true) => {
            let mut json = serde_json::json!(SuiteManifest::read(dir)?);
            done.refusals
                .first()
                .into_iter()
                .for_each(|it| json["error"] = console::error_json(it));
            files::to_json(&json)?
        }
        (true, false) => files::to_json(&runs[0].manifest)?,
        (false, _) => {
            let is_part = args.shard.is_some_and(|shard| shard.count > 1);
            let (verb, rest) = if is_part { ("merge", " OTHER_SHARDS...") } else { ("judge", "") };
            let next = escape::shell_command(&["logitdiff", verb, &dir.to_string_lossy()]) + rest;
            format!("Recorded, not yet judged. On any machine: {}\n", escape::terminal_line(&next))
        }
    });
    let exit = if runs.iter().any(|run| !run.manifest.failures.is_empty()) {
        Exit::Error
    } else if runs.iter().all(|run| run.folder.has_rows(&run.manifest)) {
        Exit::Pass
    } else {
        Exit::Inconclusive
    };
    Ok(exit.despite(&done.refusals))
}
