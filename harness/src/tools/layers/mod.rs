//! Finds where a finding's error enters: the module from the device's tensors, and the block from
//! its hidden states.

mod answer;
mod band;
mod compare;
mod modules;
mod spool;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use self::band::{Profile, Sample};
use self::spool::Spool;
use crate::data::{
    ALLOWANCE, Cell, FlaggedRow, Layers, Measured, Output, Scope, Shape, Sign, layers::Outcome,
    layers::Over, plan,
};
use crate::judge::{Judgement, Policy};
use crate::model::Model;
use crate::reference::measure::Reference;
use crate::support::{Error, Progress, Result};
use crate::tools::rerun::{Device, Failed};

const MOST_ROWS: usize = 6;
/// Steps from a row's onset on that are compared.
const WINDOW: usize = 16;
/// Rows after the first are captured only while their hidden states fit in this.
const CAPTURE_BYTES: usize = 256 << 20;
/// Tensors are far larger than hidden states, so fewer rows and steps give them.
const TENSOR_ROWS: usize = 2;
const TENSOR_WINDOW: usize = 8;
/// `logitdiff.run` sets this while its engine can be reached.
const ENGINE_SOCKET: &str = "LOGITDIFF_ENGINE_SOCKET";

/// Refuses what can be refused before a model is loaded or compiled. Gives the stored answer for an
/// engine that lived inside a Python program.
pub fn precheck(failed: &Failed, dump: Option<&Path>) -> Result<Option<Layers>> {
    if !failed.finding().rows.iter().any(FlaggedRow::has_wrong_logits) {
        return Err(Error::input(
            "this finding is about tokens or text, and not about the logits that the layers make",
            "look at the sampler and what follows it, or choose another --finding",
        ));
    }
    if let Some(dump) = dump {
        return std::fs::read_dir(dump).map(|_| None).map_err(|e| Error::file("read", dump, &e));
    }
    let command: Option<String> = failed.scenario.backend.get("command");
    let is_relayed = failed.manifest.backend.facts.contains_key("in_process")
        && command == failed.folder.saved_scenario()?.backend.get("command");
    if is_relayed && std::env::var_os(ENGINE_SOCKET).is_none() {
        return failed.report.layers_of(failed.index).cloned().map(Some).ok_or_else(|| {
            Error::input(
                "this run's engine lived inside a Python program, and cannot be started again",
                "set its `module` or call `logitdiff.tap`, and run that program again",
            )
        });
    }
    // The user's own worker may have learnt to show them since the run.
    let backend = &failed.manifest.backend;
    if command.is_none() && backend.shows.as_ref().is_some_and(BTreeSet::is_empty) {
        return Err(Error::input(
            format!("this run's {} backend shows no tensors and no hidden states", backend.name),
            "give --dump with tensors that the engine wrote, or use `logitdiff shrink`",
        ));
    }
    Ok(None)
}

pub fn find_in_dump(
    failed: &Failed,
    model: &Model,
    memory: Option<u64>,
    dump: &Path,
    progress: &dyn Progress,
) -> Result<Layers> {
    let (saved, _) = failed.folder.rows(&failed.manifest)?;
    let flagged = &failed.finding().rows;
    let rows = flagged.iter().filter_map(|it| Some(&saved.get(it.row?)?.row));
    let comparison =
        modules::compare(failed, model, memory, spool::dump_request(dump, rows), progress)?;
    Ok(comparison.refine(answer::found(failed.index, flagged[0].batch, 1, &Profile::default())))
}

pub fn find(
    failed: &Failed,
    model: &Model,
    memory: Option<u64>,
    progress: &dyn Progress,
) -> Result<Layers> {
    let reference = Reference::new(model, failed.manifest.numerics(), &failed.reference, memory)?;
    let logs = failed.folder.path().join("logs/layers");
    let mut device = Device::start(failed, model, memory, &logs, progress)?;
    let mut spool = Spool::create(failed.folder.path())?;
    let (blocks, request) = run_again(failed, &reference, &mut device, &mut spool, progress)?;
    // The comparison loads a model of its own.
    drop((device, reference));
    let Some(request) = request else { return Ok(blocks) };
    match modules::compare(failed, model, memory, request, progress) {
        Err(error @ Error::Input { .. }) if !blocks.blocks.is_empty() => {
            progress.note(&format!("No module can be named: {error}"));
            Ok(blocks)
        }
        comparison => Ok(comparison?.refine(blocks)),
    }
}

/// What the hidden states show, and the request that compares the tensors in `spool`.
fn run_again(
    failed: &Failed,
    reference: &Reference,
    device: &mut Device,
    spool: &mut Spool,
    progress: &dyn Progress,
) -> Result<(Layers, Option<serde_json::Value>)> {
    let prompts = reference.model.tokenise(&failed.scenario)?;
    let (saved, _) = failed.folder.rows(&failed.manifest)?;
    let target = Target::choose(failed, saved, reference)?;
    let first = &target.saved[target.cell.start].row;
    let mut cells = plan::cells(&failed.scenario, &prompts);
    cells.retain(|cell| cell.id.batch == first.batch);
    let is_ours = |cell: &Cell| cell.id.workload == first.workload && cell.id.pass == first.pass;
    let place = cells.iter().position(is_ours).ok_or_else(mismatch)?;
    if cells[place].requests.len() != target.cell.len() {
        return Err(mismatch());
    }
    // The session's earlier cells run again too, since a fault may come from the state that they
    // left.
    let session = [&cells[..place], &cells[place..=place]];
    let plain = failed.shape(first.batch, &prompts);
    let mut rerun = |shape: &Shape, watcher: crate::device::drive::Watcher| {
        device.tensor_steps = target.tensor_steps.clone();
        device.tensor_steps.retain(|_, _| shape.hidden_states);
        device.run(reference, shape, session, watcher, progress)?.map_err(|e| device.broke(e))
    };

    let mut captured: BTreeMap<usize, Vec<Vec<f32>>> = BTreeMap::new();
    let mut keep = |row: usize, output: &Output| {
        let Some(&steps) = target.captured_steps.get(&row) else { return Ok(()) };
        let states = captured.entry(row).or_default();
        if target.tensor_steps.get(&row).is_some_and(|&steps| states.len() < steps) {
            spool.push(row, output)?;
        }
        if states.len() < steps {
            states.push(output.hidden_states.clone().unwrap_or_default());
        }
        Ok(())
    };
    let rows = rerun(&Shape { hidden_states: true, ..plain.clone() }, &mut keep)?;
    let onsets = target.onsets(&rows);
    if onsets.is_empty() {
        progress.note("The fault is gone, so the rows run once more without the capture");
        let is_back = !target.onsets(&rerun(&plain, &mut |_, _| Ok(()))?).is_empty();
        let outcome = if is_back { Outcome::HiddenByCapture } else { Outcome::NotReproduced };
        return Ok((answer::without_fault(failed.index, first.batch, outcome), None));
    }
    let request =
        spool.request(&Vec::from_iter(onsets.keys().map(|&row| (row, &rows[row].row))))?;
    if captured.values().flatten().all(Vec::is_empty) {
        let request = request.ok_or_else(|| {
            Error::backend(
                "the engine showed no tensors for the wrong rows",
                "set its `module` or call `logitdiff.tap`; for long rows, run `logitdiff shrink` first",
            )
        })?;
        return Ok((
            answer::found(failed.index, first.batch, 1, &Profile::default()),
            Some(request),
        ));
    }

    progress.begin("Comparing the layers", onsets.len() as u64);
    let mut samples = Vec::new();
    for (&row, &onset) in &onsets {
        let states = captured.remove(&row).unwrap_or_default();
        let sets = steps_to_compare(&rows[row], onset..states.len());
        let steps: Vec<usize> = sets.keys().copied().collect();
        let ratios = compare::ratios(reference, &rows[row].row, &states, &steps)?;
        samples.extend(sets.into_values().zip(ratios).map(|(sets, blocks)| Sample {
            row,
            sets,
            blocks,
        }));
        progress.advance(1);
    }
    progress.end();
    Ok((
        answer::found(failed.index, first.batch, onsets.len(), &Profile::earliest(&samples)),
        request,
    ))
}

fn mismatch() -> Error {
    Error::input(
        "the run's report, statistics and scenario do not belong together",
        "copy the run's whole folder again, or repeat the run",
    )
}

/// The rows to capture, all from one cell.
struct Target {
    /// Every row of the saved run.
    saved: Vec<Measured>,
    cell: Range<usize>,
    /// By row of the cell.
    captured_steps: BTreeMap<usize, usize>,
    /// The same for tensors, which the shortest of those rows give.
    tensor_steps: BTreeMap<usize, usize>,
    policy: Policy,
    is_uniform: bool,
}

impl Target {
    /// The smallest batch is the cheapest to compile, and in it the cell with most of the finding.
    fn choose(failed: &Failed, saved: Vec<Measured>, reference: &Reference) -> Result<Self> {
        let flagged = failed.finding().rows.iter().filter(|row| row.has_wrong_logits());
        let flagged: Vec<(usize, &FlaggedRow)> =
            flagged.filter_map(|row| Some((row.row?, row))).collect();
        let mut start = 0;
        let cells = saved.chunk_by(|a, b| a.row.shares_cell_with(&b.row)).map(|rows| {
            start += rows.len();
            start - rows.len()..start
        });
        let within = |cell: &Range<usize>| -> Vec<_> {
            flagged.iter().copied().filter(|(index, _)| cell.contains(index)).collect()
        };
        let cell = cells
            .filter(|cell| !within(cell).is_empty())
            .min_by_key(|cell| (saved[cell.start].row.batch, Reverse(within(cell).len())))
            .ok_or_else(mismatch)?;

        let mut clearest = within(&cell);
        let strength = |row: &FlaggedRow| row.ratio.unwrap_or(f32::INFINITY);
        clearest.sort_by(|a, b| strength(b.1).total_cmp(&strength(a.1)));
        let mut prompts = BTreeSet::new();
        clearest.retain(|(_, row)| prompts.insert(&row.prompt));
        let config = &reference.model.config;
        let (mut captured_steps, mut bytes) = (BTreeMap::new(), 0);
        let mut shortest = Vec::new();
        for (index, row) in clearest.into_iter().take(MOST_ROWS) {
            let steps = row.step.saturating_add(WINDOW).min(saved[index].steps.len());
            bytes += steps * config.layers * 2 * config.hidden * size_of::<f32>();
            if captured_steps.is_empty() || bytes <= CAPTURE_BYTES {
                captured_steps.insert(index - cell.start, steps);
                let steps = steps.min(row.step + TENSOR_WINDOW);
                shortest.push((
                    saved[index].row.prompt_tokens.len() + steps,
                    index - cell.start,
                    steps,
                ));
            }
        }
        shortest.sort_unstable();
        let tensor_steps = shortest.iter().take(TENSOR_ROWS).map(|it| (it.1, it.2)).collect();
        let policy = failed.policy(reference)?;
        Ok(Self {
            saved,
            cell,
            captured_steps,
            tensor_steps,
            policy,
            is_uniform: failed.finding().uniform,
        })
    }

    /// The captured rows that are wrong again in `rerun`, by their captured steps. They are judged
    /// in their old place in the run, so that a faint fault is pooled with the same rows.
    fn onsets(&self, rerun: &[Measured]) -> BTreeMap<usize, usize> {
        let Range { start, end } = self.cell;
        let rows = [&self.saved[..start], rerun, &self.saved[end..]].concat();
        Judgement::new(&rows, &self.policy)
            .flags()
            .filter(|flag| matches!(flag.sign, Sign::Logits | Sign::NonFinite))
            .filter(|flag| self.is_uniform || flag.scope != Scope::Uniform)
            .filter_map(|flag| Some((flag.row.checked_sub(start)?, flag.onset)))
            .filter(|(row, onset)| {
                *row < rerun.len() && self.captured_steps.get(row).is_some_and(|end| onset < end)
            })
            .collect()
    }
}

/// Each step that is worth comparing, with the sets that it is in.
fn steps_to_compare(row: &Measured, window: Range<usize>) -> BTreeMap<usize, Vec<Over>> {
    let wrong = telling_steps(row, window);
    let alone =
        wrong.first().into_iter().flat_map(|&first| [(0, Over::Prefill), (first, Over::Onset)]);
    let alone = alone.filter(|&(step, _)| !row.steps[step].is_fragile());
    let mut sets: BTreeMap<usize, Vec<Over>> = BTreeMap::new();
    for (step, set) in wrong.iter().map(|&step| (step, Over::Wrong)).chain(alone) {
        sets.entry(step).or_default().push(set);
    }
    sets
}

/// The steps of `window` whose logits show the fault. A fault can pass, and a NaN never does.
fn telling_steps(row: &Measured, window: Range<usize>) -> Vec<usize> {
    let window = window.start..window.end.min(row.steps.len());
    if !window.is_empty() && row.steps[window.start].non_finite {
        return vec![window.start];
    }
    let finite: Vec<usize> = window.take_while(|&step| !row.steps[step].non_finite).collect();
    let shows = |&step: &usize| {
        let errors = row.steps[step].errors.filter(|_| !row.steps[step].is_fragile());
        errors.is_some_and(|errors| errors.head.ratio().max(errors.plain.ratio()) > ALLOWANCE)
    };
    let telling: Vec<usize> = finite.iter().copied().filter(shows).collect();
    if telling.is_empty() { finite } else { telling }
}
