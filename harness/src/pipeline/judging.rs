//! The reference's half of a run: measure, judge, replay, judge again, and explain.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use super::{Run, adapter, advice, baselines, examples, layers, reduce, reports};
use crate::data::{
    Description, Edges, Evidence, Known, Manifest, Measured, Owner, Question, ROUNDING, Report,
    Scope, Verdict, share_of_rate,
};
use crate::diagnose::{self, Replayer};
use crate::judge::{self, Judgement, Policy, Ruling, known};
use crate::model::Model;
use crate::reference::fault::KINDS;
use crate::reference::golden::{Store, Unusable};
use crate::reference::measure::Reference;
use crate::reference::source::Choice;
use crate::support::{Error, Progress, Result, words};

/// Unusable goldens that a report names one by one.
const GOLDENS_NAMED: usize = 3;
const UNFINISHED: &str =
    "The search for a cause did not finish; `logitdiff judge` on this run starts it again";

/// The flags of `logitdiff judge`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct JudgeOptions {
    /// Where the recorded model is on this machine, if it has moved.
    pub model: Option<String>,
    /// Where goldens and baselines are kept, if not in the cache.
    pub goldens: Option<PathBuf>,
    /// A TOML list of findings that do not fail the run.
    pub known_failures: Option<PathBuf>,
    /// Takes the place of the scenario's.
    pub false_alarm_rate: Option<f64>,
    /// In bytes.
    pub max_memory: Option<u64>,
    /// Names the set-up, for baselines and known failures.
    pub label: Option<String>,
    /// Any change in the logits of the accepted run's forced pass is a finding.
    pub bit_identical: bool,
    /// Whose baseline to use, if not the run's own.
    pub(crate) owner: Option<Owner>,
    /// An earlier recording of the same scenario, which takes the reference's place.
    pub against: Option<PathBuf>,
    /// With `against`: the mean KL divergence, in nats a step, up to which a whole batch size may differ.
    pub max_kl: Option<f64>,
    /// The most tokens that the search for a cause may replay.
    pub search_budget: Option<u64>,
    pub(crate) reference: Choice,
    /// How many members share the false-alarm rate, where the run is one of a suite.
    pub(crate) suite_size: Option<usize>,
}

impl JudgeOptions {
    pub(crate) fn known(&self) -> Result<Vec<Known>> {
        let causes: Vec<&str> = KINDS.iter().map(|kind| kind.name).chain([ROUNDING]).collect();
        self.known_failures.as_deref().map_or(Ok(Vec::new()), |path| Known::read(path, &causes))
    }
}

impl Run {
    /// Compares the run with the reference, looks for causes, and saves the report in every format.
    pub fn judge(&mut self, options: &JudgeOptions, progress: &dyn Progress) -> Result<Report> {
        let Self { folder, manifest, model, traces } = self;
        manifest.label = options.label.clone().or(manifest.label.take());
        options.false_alarm_rate.map_or(Ok(()), crate::data::check_false_alarm_rate)?;
        let rate = options
            .false_alarm_rate
            .map(|all| share_of_rate(all, 1, options.suite_size.unwrap_or(1)));
        let mut policy = Policy {
            known: options.known()?,
            doubts: manifest.doubts.clone(),
            requires_identical: options.bit_identical,
            ..Policy::new(rate.unwrap_or(manifest.false_alarm_rate), None)
        };
        if let Some(old) = &options.against {
            return self.judge_against(old, options, policy, progress);
        }
        let mut notes = known::unmatched(&policy.known, &[manifest]);
        notes.retain(|_| options.suite_size.is_none());
        let model = match model.take() {
            _ if traces.is_empty() && !folder.has_rows(manifest) => None,
            None => Some(Model::recorded(&manifest.model, options.model.as_deref(), progress)?),
            loaded => loaded,
        };
        let settled = reduce::settled_reference(folder, manifest)?;
        let choice = options.reference.or_named(&settled.unwrap_or_default());
        let model = model.map(|it| it.with_weights(None, progress)).transpose()?;
        let is_capture = manifest.backend.name == "capture";
        let open = |model| {
            Reference::new(model, manifest.numerics(), &choice, options.max_memory)?
                .with_goldens(options.goldens.as_deref())
                .map(|it| if is_capture { it.without_tokens_in_cache() } else { it })
        };
        let reference = model.as_ref().map(open).transpose()?;
        let owner = options.owner.clone().unwrap_or_else(|| Owner::of(manifest));
        match baselines::hold(&mut policy, &owner, options.goldens.as_deref(), reference.as_ref()) {
            Err(error @ Error::Input { .. }) => {
                policy.doubts.push(format!("The baseline was not used: {error}"))
            }
            Ok(unused) => notes.extend(unused),
            Err(error) => return Err(error),
        }
        let mut provenance = reduce::Provenance::default();
        if let Some(reference) = &reference {
            notes.extend(reference.notes());
            let (traces, accepted) = (std::mem::take(traces), policy.accepted.as_ref());
            provenance = reduce::reduce(reference, folder, manifest, traces, accepted, progress)?;
            policy.doubts.extend(provenance.doubt());
            reference
                .goldens
                .iter()
                .for_each(|it| note_unusable(it, &mut policy.doubts, &mut notes));
        }
        let (rows, pieces) = folder.rows(manifest)?;
        let scenario = folder.saved_scenario().unwrap_or_default();
        let edges = model.as_ref().map(|model| scenario.edges(model.edges(), &manifest.backend));
        policy.edges = edges.iter().flat_map(Edges::all).collect();
        policy.special_ids = model
            .iter()
            .flat_map(|it| it.config.eos.iter().chain(&it.config.pad))
            .copied()
            .collect();
        let covered = edges.and_then(|edges| judge::reach::covered(&rows, &edges));
        let complete = |mut report: Report| {
            report.covered.clone_from(&covered);
            report.notes.extend(notes.iter().cloned());
            report.not_checked.extend(model.iter().flat_map(Model::unused_parts));
            if let Some(measured_by) = provenance.reference() {
                report.reference = measured_by.clone();
                report.not_checked.extend(blind_spots(measured_by, &manifest.backend));
            }
            judge::repeats::add(&mut report, &rows);
            report
        };
        let mut announce = |report: Report| {
            let report = reports::save(folder, complete(report), (rows.clone(), pieces.clone()))?;
            progress.end();
            progress.note(&first_word(&report, folder.path(), !policy.known.is_empty()));
            Ok(())
        };
        let layers = layers::stored(folder)?;
        let search =
            Search { budget: options.search_budget, only: None, announce: Some(&mut announce) };
        let mut report =
            complete(examine(reference.as_ref(), manifest, &rows, &policy, search, progress)?);
        report.layers = layers.of(&report.findings);
        layers::locate(&mut report);
        if let Some(reference) = &reference {
            let (model, source) = (reference.model, Some(reference.source()));
            report.examples = match examples::choose(model, source, &rows, &report.findings) {
                Err(Error::Interrupted) => Vec::new(),
                examples => examples?,
            };
        }
        progress.end();
        reports::save(folder, report, (rows, pieces))
    }
}

/// How far to look for causes.
#[derive(Default)]
pub struct Search<'a> {
    pub budget: Option<u64>,
    /// Replays only this cause, and looks for no location. [`crate::data::NO_CAUSE`] replays none.
    pub only: Option<&'a str>,
    /// Gets the report of a failing run before the search begins. With it, Ctrl-C ends only the search.
    pub announce: Option<&'a mut dyn FnMut(Report) -> Result<()>>,
}

/// Asks the judge until it has no question left. There is no `reference` where no row ran.
pub fn examine(
    reference: Option<&Reference>,
    manifest: &Manifest,
    rows: &[Measured],
    policy: &Policy,
    Search { budget, only, mut announce }: Search,
    progress: &dyn Progress,
) -> Result<Report> {
    let (judgement, mut evidence) = (Judgement::new(rows, policy), Evidence::default());
    let views = [Scope::Rows, Scope::Local].map(|scope| {
        LazyCell::new({
            let judgement = &judgement;
            move || judgement.view(scope)
        })
    });
    let (mut replayers, mut budget) = ([None, None], budget);
    let (mut is_announced, is_gguf) = (false, reference.is_some_and(|it| it.model.dir.is_file()));
    loop {
        let Ruling { mut report, cases, open } = judge::rule(manifest, &judgement, &evidence);
        let is_local =
            matches!(&open, Some(Question::Cause(flags)) if flags[0].scope == Scope::Local);
        let mut findings = std::mem::take(&mut report.findings);
        for (case, finding) in cases.iter().zip(&mut findings) {
            diagnose::explain(rows, case, policy, &report, finding);
            finding.advice = advice::of(case, rows, manifest, &report.reference.name, is_gguf);
        }
        report.findings = findings;
        reports::add_meanings(&mut report);
        if adapter::take_blame(&mut report, rows) {
            return Ok(report);
        }
        let Some(question) = open else { return Ok(report) };
        let view = usize::from(is_local);
        let new = || Replayer::new(reference?, &views[view], budget, progress);
        if replayers[view].is_none() {
            replayers[view] = new();
        }
        let Some(replayer) = &mut replayers[view] else {
            diagnose::answer_by_pattern(rows, question, &mut evidence);
            continue;
        };
        (replayer.budget, replayer.only) = (budget.unwrap_or(replayer.budget), only);
        let fails = report.verdict == Verdict::Fail;
        report.notes.push(UNFINISHED.into());
        if let Some(announce) = announce.take_if(|_| fails) {
            announce(report.clone())?;
            is_announced = true;
        }
        match diagnose::answer(replayer, question, &mut evidence) {
            Err(Error::Interrupted) if is_announced && fails => return Ok(report),
            answered => answered?,
        }
        budget = Some(replayer.budget);
    }
}

/// What is lost with a reference other than our decoder.
fn blind_spots(reference: &Description, device: &Description) -> Vec<String> {
    if reference.name == Description::of_candle().name {
        return Vec::new();
    }
    let replays = "Causes in the cache and the masks, and faults within the noise: only the candle \
        reference can replay those";
    let is_shared = |name: &&String| *name != "python" && device.versions.contains_key(*name);
    let shared = words::list(reference.versions.keys().filter(is_shared));
    let shared = (!shared.is_empty()).then(|| {
        format!("Faults in code that the device shares with the reference: both use {shared}")
    });
    [replays.to_owned()].into_iter().chain(shared).collect()
}

fn first_word(report: &Report, dir: &Path, has_known: bool) -> String {
    let findings = report.findings.iter().map(|finding| format!("\n      {}", finding.summary));
    let unless = if has_known { ", which may make it a known failure" } else { "" };
    format!(
        "FAIL  {}{}\nSaved in {}. Looking for the cause{unless}; Ctrl-C keeps this verdict.",
        report.summary,
        findings.collect::<String>(),
        dir.display()
    )
}

fn note_unusable(store: &Store, doubts: &mut Vec<String>, notes: &mut Vec<String>) {
    let mut problems = store.problems();
    let more = problems.split_off(problems.len().min(GOLDENS_NAMED)).len();
    let (list, outcome) = match store.unusable {
        Unusable::Keep => (doubts, "`logitdiff golden build` replaces it"),
        Unusable::Replace => (notes, "it was made again"),
    };
    list.extend(problems.iter().map(|problem| format!("The golden {problem}; {outcome}")));
    list.extend(
        (more > 0).then(|| format!("The same holds for {}", words::count(more, "other golden"))),
    );
}
