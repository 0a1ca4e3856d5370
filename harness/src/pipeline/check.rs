//! Makes a run of logits or tokens that were captured elsewhere.

use std::path::{Path, PathBuf};

use super::capture::{self, Axes, Vocabulary};
use super::{Folder, Run};
use crate::data::{
    CellId, Declared, Dtype, Manifest, PlannedCell, Recipe, Sampling, Scenario, read_prompts,
};
use crate::model::Model;
use crate::reference::decoder::Sequence;
use crate::reference::measure::Reference;
use crate::reference::source::Choice;
use crate::support::{Progress, Result};

/// The flags of `logitdiff check` that say how to read a capture.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// The model's branch, tag or commit on the Hub.
    pub revision: Option<String>,
    /// The precision that the device claims, if not that of the logits.
    pub dtype: Option<Dtype>,
    /// How the device picked its tokens.
    pub sampling: Sampling,
    /// Ids that end a row, besides the model's end-of-text.
    pub stop_tokens: Vec<u32>,
    /// The tokens were fed to the device, whatever it would have picked.
    pub forced: bool,
    /// Where to save the run, if not in a new folder under `logitdiff-runs`.
    pub out: Option<PathBuf>,
    /// `sampling` is meant even where it is the default.
    pub(crate) states_sampling: bool,
    pub(crate) numerics: Declared,
    pub(crate) axes: Option<Axes>,
    pub(crate) logits: Option<String>,
    pub(crate) prompts: Option<PathBuf>,
    pub(crate) prompt_length: Option<usize>,
    pub(crate) max_memory: Option<u64>,
    pub(crate) reference: Choice,
    pub(crate) command: String,
}

impl Run {
    /// Reads a capture of `model`, which is a Hub id or a folder. Its logits stay where they are,
    /// so [judge](Self::judge) the run before dropping it.
    ///
    /// ```no_run
    /// use logitdiff::{Run, Silent};
    ///
    /// let model = "HuggingFaceTB/SmolLM2-135M";
    /// let mut run = Run::check("capture.npz".as_ref(), model, &Default::default(), &Silent)?;
    /// for finding in run.judge(&Default::default(), &Silent)?.findings {
    ///     println!("{}", finding.summary);
    /// }
    /// # Ok::<(), logitdiff::Error>(())
    /// ```
    pub fn check(
        path: &Path,
        model: &str,
        given: &CheckOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        given.sampling.validate()?;
        capture::inspect(path)?;
        let model = Model::load(model, given.revision.as_deref(), progress)?;
        let options = capture::Options {
            sampling: given.sampling,
            states_sampling: given.states_sampling || given.sampling != Sampling::GREEDY,
            dtype: given.dtype.or(given.numerics.dtype),
            axes: given.axes,
            logits: given.logits.clone(),
            prompts: given.prompts.as_ref().map(|path| prompt_ids(path, &model)).transpose()?,
            prompt_length: given.prompt_length,
            stop_tokens: given.stop_tokens.clone(),
            forced: given.forced,
        };
        let exact = Reference::new(&model, Recipe::EXACT, &given.reference, given.max_memory)?;
        let logits_of = |rows: &[Sequence]| exact.logits(rows);
        progress.begin("Reading the capture", 0);
        let capture = capture::open(path, &vocabulary(&model), &options, &logits_of)?;
        drop(exact);
        capture.notes.iter().for_each(|note| progress.note(&format!("note: {note}")));

        let recipe = Recipe { dtype: capture.dtype, ..given.numerics.over(Recipe::EXACT) };
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let rate = Scenario::default().false_alarm_rate;
        let mut manifest = Manifest::new(given.command.clone(), name, model.id()?, recipe, rate);
        (manifest.backend.name, manifest.notes) = ("capture".into(), capture.notes);
        manifest.backend.not_checked.extend(capture.not_checked);
        manifest.doubts.extend(capture.doubt);
        manifest.checkpoint_numerics = model.numerics();
        let cell = capture.trace.rows.first().map(CellId::of);
        manifest.set_plan(Vec::from_iter(
            cell.clone().map(|it| PlannedCell::new(it, capture.planned_steps)),
        ));
        let folder = Folder::create(given.out.as_deref(), "check")?;
        folder.save(&manifest)?;
        let traces = Vec::from_iter(cell.map(|cell| (cell, capture.trace)));
        Ok(Self { folder, manifest, model: Some(model), traces })
    }
}

fn prompt_ids(path: &Path, model: &Model) -> Result<Vec<Vec<u32>>> {
    let prompts = read_prompts(path)?;
    let scenario = Scenario { prompts, steps: 1, ..Scenario::default() };
    scenario.validate()?;
    Ok(model.tokenise(&scenario)?.into_iter().map(|prompt| prompt.ids).collect())
}

fn vocabulary(model: &Model) -> Vocabulary<'_> {
    let encode = |text, marks| model.tokenizer.as_ref()?.encode(text, marks).ok();
    let mut usual_stops = model.tokenizer.as_ref().map(|t| t.special_ids()).unwrap_or_default();
    usual_stops.extend([".", "\n"].iter().filter_map(|text| encode(text, false)?.pop()));
    let generation = std::fs::read(model.dir.join("generation_config.json"));
    Vocabulary {
        model: model.name.clone(),
        sampling_defaults: generation
            .ok()
            .and_then(|it| serde_json::from_slice(&it).ok())
            .unwrap_or_default(),
        size: model.config.vocabulary,
        context: model.config.context,
        end_of_text: model.config.eos.clone(),
        padding: model.config.pad,
        start_of_text: encode("", true).and_then(|marks| marks.first().copied()),
        usual_stops,
        media_placeholders: model.media_placeholders(),
        tokenizer: model.tokenizer.as_ref(),
    }
}
