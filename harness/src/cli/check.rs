//! `check`: judges logits or tokens that were captured elsewhere.

use std::path::PathBuf;

use super::Exit;
use super::console::Console;
use super::judging::{self, Judging, Precision, SamplingFlags};
use crate::capture::{self, Axes, Vocabulary};
use crate::decoder::{Decoder, Scored, Sequence};
use crate::drive::{CellId, PlannedCell};
use crate::error::Result;
use crate::measure::Reference;
use crate::model::Model;
use crate::precision::Recipe;
use crate::progress::{Progress, Silent};
use crate::run::{self, Folder, Manifest, ModelId};
use crate::sampling::Sampling;
use crate::scenario::{self, Scenario};

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors, npz or torch.save file, or another tool's saved logits
    capture: PathBuf,

    /// The model that the device ran: a Hub id or a folder
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: String,

    /// The model's branch, tag or commit on the Hub
    #[arg(long)]
    revision: Option<String>,

    #[command(flatten)]
    precision: Precision,

    #[command(flatten)]
    sampling: SamplingFlags,

    /// The order of the logits' axes, where their sizes do not tell
    #[arg(long, value_enum)]
    axes: Option<Axes>,

    /// The name of the logits, in a file that has several
    #[arg(long, value_name = "NAME")]
    logits: Option<String>,

    /// The prompts, for a file of logits alone
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,

    /// Where the prompts end, in a file of whole sequences alone
    #[arg(long, value_name = "N")]
    prompt_length: Option<usize>,

    /// Ids that end a row, besides the model's end-of-text
    #[arg(long, value_delimiter = ',', value_name = "IDS")]
    stop_tokens: Vec<u32>,

    /// Where to save the run [default: a new folder under logitdiff-runs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    judging: Judging,
}

pub fn run(args: &Args) -> Result<Exit> {
    let progress = Console::default();
    let sampling = args.sampling.over(Sampling::GREEDY);
    sampling.validate()?;
    capture::inspect(&args.capture)?;
    let model = Model::load(&args.model, args.revision.as_deref(), &progress)?;
    let options = capture::Options {
        sampling,
        dtype: args.precision.dtype,
        axes: args.axes,
        logits: args.logits.clone(),
        prompts: args.prompts.as_ref().map(|path| prompt_ids(path, &model)).transpose()?,
        prompt_length: args.prompt_length,
        stop_tokens: args.stop_tokens.clone(),
    };
    let exact = Decoder::new(&model, Recipe::EXACT).with_memory(args.judging.max_memory);
    let logits_of = |rows: &[Sequence]| {
        let steps = |row: &Scored| {
            Ok(exact.logits(row.hidden.view())?.outer_iter().map(|step| step.to_vec()).collect())
        };
        exact.score(rows, &Silent)?.iter().map(steps).collect()
    };
    progress.begin("Reading the capture", 0);
    let capture = capture::open(&args.capture, &vocabulary(&model), &options, &logits_of)?;
    drop(exact);
    capture.notes.iter().for_each(|note| progress.note(&format!("note: {note}")));

    let recipe =
        Recipe { dtype: capture.dtype, ..args.precision.over(Recipe::plain(capture.dtype)) };
    let name = args.capture.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let rate = args.judging.false_alarm_rate.unwrap_or(Scenario::default().false_alarm_rate);
    let command = judging::repeat_command("check");
    let mut manifest = Manifest::new(command, name, ModelId::of(&model)?, recipe, rate);
    manifest.backend.name = "capture".into();
    manifest.notes = capture.notes;
    let cell = capture.trace.rows.first().map(CellId::of);
    manifest.label = args.judging.label.clone();
    let planned = cell.clone().map(|cell| PlannedCell::new(cell, capture.planned_steps));
    manifest.set_plan(planned.into_iter().collect());
    let reference = Reference::new(&model, recipe, args.judging.max_memory)?;
    let folder = Folder::create(args.out.as_deref(), "check")?;
    folder.save(&manifest)?;
    let traces = cell.map(|cell| (cell, capture.trace)).into_iter().collect();
    run::reduce_traces(&reference, &folder, &manifest, traces, &progress)?;
    let report = run::conclude(Some(&reference), &folder, &manifest, &progress)?;
    judging::show(&report, &folder, args.judging.json)
}

fn prompt_ids(path: &std::path::Path, model: &Model) -> Result<Vec<Vec<u32>>> {
    let prompts = scenario::read_prompts(path)?;
    let scenario = Scenario { prompts, steps: 1, ..Scenario::default() };
    scenario.validate()?;
    Ok(scenario.tokenise(model)?.into_iter().map(|prompt| prompt.ids).collect())
}

fn vocabulary(model: &Model) -> Vocabulary {
    let encode = |text, marks| model.tokenizer.as_ref()?.encode(text, marks).ok();
    let mut usual_stops = model.tokenizer.as_ref().map(|t| t.special_ids()).unwrap_or_default();
    usual_stops.extend([".", "\n"].iter().filter_map(|text| encode(text, false)?.pop()));
    Vocabulary {
        size: model.config.vocabulary,
        end_of_text: model.config.eos.clone(),
        padding: model.config.pad,
        start_of_text: encode("", true).and_then(|marks| marks.first().copied()),
        usual_stops,
    }
}
