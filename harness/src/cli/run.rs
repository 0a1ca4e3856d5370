//! `run`, and its two halves `record` and `judge`.

use std::path::PathBuf;

use super::Exit;
use super::console::{self, Console};
use super::judging::{self, Judging};
use crate::backend::{self, Job, Kind, Options};
use crate::error::Result;
use crate::measure::Reference;
use crate::model::Model;
use crate::progress::Progress;
use crate::run::{self, Folder, Manifest, ModelId};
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

    /// Keep the device's logits once they are judged
    #[arg(long)]
    keep_traces: bool,

    #[command(flatten)]
    judging: Judging,

    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct JudgeArgs {
    /// The folder that `record` wrote
    run: PathBuf,

    /// Where the recorded model is on this machine
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: Option<String>,

    #[command(flatten)]
    judging: Judging,
}

/// A run whose device work is done.
struct Recorded {
    folder: Folder,
    manifest: Manifest,
    /// None where the backend was found missing before the model was fetched.
    model: Option<Model>,
}

impl Args {
    fn record(&self, progress: &dyn Progress) -> Result<Recorded> {
        let mut scenario = self.scenario.load()?;
        scenario.backend = self.options.clone().or(scenario.backend);
        if let (Kind::Neuron, Some(dir)) = (self.backend, &scenario.backend.compiled) {
            backend::neuron::Compiled::read(dir)?.settle(&mut scenario);
        }
        let mut scenario = self.scenario.over(scenario)?;
        scenario.false_alarm_rate =
            self.judging.false_alarm_rate.unwrap_or(scenario.false_alarm_rate);
        let asked = ModelId {
            name: scenario.model.clone(),
            revision: scenario.revision.clone(),
            fingerprint: None,
        };
        let (command, rate) = (judging::repeat_command("run"), scenario.false_alarm_rate);
        let mut manifest =
            Manifest::new(command, scenario.name.clone(), asked, scenario.recipe(), rate);
        manifest.backend.name = self.backend.to_string();

        let present =
            run::check_backend(backend::precheck(self.backend, &scenario.backend), &mut manifest)?;
        let load = |()| Model::load(&scenario.model, scenario.revision.as_deref(), progress);
        let model = present.map(load).transpose()?;
        let mut prompts = Vec::new();
        if let Some(model) = &model {
            prompts = scenario.tokenise(model)?;
            manifest.model = ModelId::of(model)?;
            (scenario.model, scenario.revision) =
                (manifest.model.name.clone(), model.revision.clone());
        }
        let folder = Folder::create(self.out.as_deref(), &scenario.name)?;
        files::write(&folder.scenario(), scenario.to_toml()?.as_bytes())?;
        folder.save(&manifest)?;
        if let Some(model) = &model {
            let job = Job {
                kind: self.backend,
                scenario: &scenario,
                model,
                memory: self.judging.max_memory,
            };
            run::record(&job, &prompts, &folder, &mut manifest, progress)?;
        }
        Ok(Recorded { folder, manifest, model })
    }
}

impl Recorded {
    fn has_rows(folder: &Folder, manifest: &Manifest) -> bool {
        manifest.cells.iter().any(|cell| folder.trace(cell).exists() || folder.stats(cell).exists())
    }

    fn judge(&self, judging: &Judging, progress: &dyn Progress) -> Result<Exit> {
        let Self { folder, manifest, model } = self;
        let model = model.as_ref().filter(|_| Self::has_rows(folder, manifest));
        let reference =
            model.map(|m| Reference::new(m, manifest.precision, judging.max_memory)).transpose()?;
        if let Some(reference) = &reference {
            run::reduce(reference, folder, manifest, progress)?;
        }
        let report = run::conclude(reference.as_ref(), folder, manifest, progress)?;
        judging::show(&report, folder, judging.json)
    }
}

pub fn run(args: &Args) -> Result<Exit> {
    let progress = Console::default();
    let recorded = args.record(&progress)?;
    let exit = recorded.judge(&args.judging, &progress)?;
    if !args.keep_traces {
        recorded.folder.drop_traces(&recorded.manifest);
    }
    Ok(exit)
}

pub fn record(args: &Args) -> Result<Exit> {
    let progress = Console::default();
    let Recorded { folder, manifest, .. } = args.record(&progress)?;
    for failed in &manifest.failures {
        let at = failed.batch.map_or_else(String::new, |batch| format!("batch {batch}: "));
        let help =
            failed.failure.remedy.as_ref().map_or_else(String::new, |r| format!("\n  help: {r}"));
        progress.note(&format!("error: {at}{}{help}", failed.failure.message));
    }
    if args.judging.json {
        console::print(&files::to_json(&manifest)?);
    } else {
        let next = escape::shell_command(&["logitdiff", "judge", &folder.path().to_string_lossy()]);
        console::print(&format!(
            "Recorded, not yet judged. On any machine: {}\n",
            escape::terminal_line(&next)
        ));
    }
    Ok(match (manifest.failures.is_empty(), Recorded::has_rows(&folder, &manifest)) {
        (false, _) => Exit::Error,
        (true, false) => Exit::Inconclusive,
        (true, true) => Exit::Pass,
    })
}

pub fn judge(args: &JudgeArgs) -> Result<Exit> {
    let progress = Console::default();
    let folder = Folder::open(&args.run)?;
    let mut manifest = folder.manifest()?;
    manifest.false_alarm_rate = args.judging.false_alarm_rate.unwrap_or(manifest.false_alarm_rate);
    let mut model = None;
    if Recorded::has_rows(&folder, &manifest) {
        let source = args.model.as_ref().unwrap_or(&manifest.model.name);
        let revision =
            manifest.model.revision.as_deref().filter(|_| !std::path::Path::new(source).is_dir());
        manifest.model.check(model.insert(Model::load(source, revision, &progress)?))?;
    }
    Recorded { folder, manifest, model }.judge(&args.judging, &progress)
}
