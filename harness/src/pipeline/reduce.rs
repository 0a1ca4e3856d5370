//! Turns a run's traces into statistics, saving them one workload at a time.

use std::collections::{BTreeMap, BTreeSet};

use super::Folder;
use crate::data::{
    Accepted, CellId, Description, Manifest, Measured, REFERENCE_VERSION, Statistics, Trace,
    stats_file,
};
use crate::reference::measure::{Reference, text};
use crate::support::{Error, Progress, Result, words};

/// Workloads with prompts longer than this are measured together, since they may share a prefix.
const LONG_PROMPT: usize = 256;

/// What a run's statistics come from.
#[derive(Default)]
pub struct Provenance {
    versions: BTreeSet<u32>,
    references: Vec<Description>,
}

impl Provenance {
    fn add(&mut self, version: u32, reference: Description) {
        self.versions.insert(version);
        if !self.references.contains(&reference) {
            self.references.push(reference);
        }
    }

    pub fn reference(&self) -> Option<&Description> {
        self.references.first()
    }

    /// Why the rows may not be comparable.
    pub fn doubt(&self) -> Option<String> {
        let what = match (self.versions.len(), self.references.len()) {
            (2.., _) => format!("versions {} of the reference", words::list(&self.versions)),
            (_, 2..) => "different references, or different versions of one,".into(),
            _ => return None,
        };
        Some(format!("The rows together: {what} measured them"))
    }
}

/// The name of the reference that measured a cell whose logits are gone, if there is such a cell.
pub fn settled_reference(folder: &Folder, manifest: &Manifest) -> Result<Option<String>> {
    let is_settled = |cell: &&CellId| !folder.trace(cell).exists() && folder.stats(cell).exists();
    let Some(cell) = manifest.cells.iter().find(is_settled) else { return Ok(None) };
    Ok(folder.own_stats(manifest, cell)?.map(|it| it.measured_by.name))
}

/// Measures `traces`, and every cell that has a trace on disk and no usable statistics.
pub fn reduce(
    reference: &Reference,
    folder: &Folder,
    manifest: &Manifest,
    mut traces: Vec<(CellId, Trace)>,
    accepted: Option<&Accepted>,
    progress: &dyn Progress,
) -> Result<Provenance> {
    let mut provenance = Provenance::default();
    let version = |statistics: &Statistics| statistics.origin.reference;
    // A worker reference has no version to check, so its statistics are always measured again.
    let is_current = |it: &Statistics| {
        let is_same = reference.candle().is_some() && it.measured_by == Description::of_candle();
        is_same && version(it) == REFERENCE_VERSION
    };
    for cell in &manifest.cells {
        let stored = folder.own_stats(manifest, cell);
        if !matches!(&stored, Ok(Some(it)) if is_current(it))
            && let Some(trace) = folder.own_trace(manifest, cell)?
        {
            traces.push((cell.clone(), trace));
        } else if let Some(statistics) = stored? {
            if statistics.measured_by.name != reference.kind.name() {
                return Err(Error::input(
                    format!(
                        "{} was measured against {}, and its logits were not kept",
                        folder.path().display(),
                        statistics.measured_by.name
                    ),
                    "to judge one run in two ways, make it with `record` or with --keep-traces",
                ));
            }
            reference.check_goldens(&statistics.rows);
            provenance.add(version(&statistics), statistics.measured_by);
        }
    }
    // A workload's batch sizes and passes have mostly the same tokens, so they are measured
    // together.
    let mut groups: BTreeMap<_, (Vec<CellId>, Vec<Trace>)> = BTreeMap::new();
    let save = |cell: &CellId, rows: Vec<Measured>, measured_by: &Description| {
        let pieces = text::pieces(&rows, reference.model.tokenizer.as_ref());
        let statistics = Statistics::new(rows, manifest.origin(), measured_by.clone(), pieces);
        stats_file::write(&folder.stats(cell), &statistics)
    };
    for (cell, trace) in traces {
        if let Some(accepted) = accepted.filter(|_| reference.candle().is_some())
            && let Some(rows) = accepted.statistics_of(&trace, manifest)?
        {
            reference.check_goldens(rows);
            save(&cell, rows.to_vec(), &Description::of_candle())?;
            provenance.add(REFERENCE_VERSION, Description::of_candle());
            continue;
        }
        let is_long = trace.rows.iter().any(|row| row.prompt_tokens.len() > LONG_PROMPT);
        let workload = (!is_long).then(|| cell.workload.clone());
        let (cells, traces) = groups.entry(workload).or_default();
        cells.push(cell);
        traces.push(trace);
    }
    if groups.is_empty() {
        return Ok(provenance);
    }
    let measured_by = reference.source().describe()?;
    groups.values_mut().try_for_each(|(_, traces)| reference.retokenize(traces, progress))?;
    let work = groups.values().map(|(_, traces)| reference.work(traces)).sum();
    progress.begin("Scoring on the reference", work);
    for (cells, traces) in groups.values() {
        for (cell, rows) in cells.iter().zip(reference.measure(traces, progress)?) {
            save(cell, rows, &measured_by)?;
        }
    }
    progress.end();
    provenance.add(REFERENCE_VERSION, measured_by);
    Ok(provenance)
}
