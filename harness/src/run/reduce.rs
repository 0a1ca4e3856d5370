//! Turns a run's traces into statistics, saving them one workload and pass at a time.

use std::collections::{BTreeMap, BTreeSet};

use super::{Folder, Manifest};
use crate::drive::CellId;
use crate::error::Result;
use crate::golden::REFERENCE_VERSION;
use crate::measure::Reference;
use crate::measure::store::{self, Statistics};
use crate::progress::Progress;
use crate::trace::Trace;

/// Measures every cell that has a trace and no usable statistics. Gives the versions of the
/// reference that the run's statistics then come from.
pub fn reduce(
    reference: &Reference,
    folder: &Folder,
    manifest: &Manifest,
    progress: &dyn Progress,
) -> Result<BTreeSet<u32>> {
    let (mut traces, mut versions) = (Vec::new(), BTreeSet::new());
    let version = |statistics: &Statistics| statistics.origin.reference.unwrap_or(1);
    for cell in &manifest.cells {
        let stored = folder.own_stats(manifest, cell);
        let is_current = matches!(&stored, Ok(Some(it)) if version(it) == REFERENCE_VERSION);
        if !is_current && let Some(trace) = folder.own_trace(manifest, cell)? {
            versions.insert(REFERENCE_VERSION);
            traces.push((cell.clone(), trace));
        } else if let Some(statistics) = stored? {
            versions.insert(version(&statistics));
            reference.check_goldens(&statistics.rows);
        }
    }
    reduce_traces(reference, folder, manifest, traces, progress).map(|()| versions)
}

pub fn reduce_traces(
    reference: &Reference,
    folder: &Folder,
    manifest: &Manifest,
    traces: Vec<(CellId, Trace)>,
    progress: &dyn Progress,
) -> Result<()> {
    // The batch sizes of one workload and pass see much the same tokens, so they go together.
    let mut groups: BTreeMap<_, (Vec<CellId>, Vec<Trace>)> = BTreeMap::new();
    for (cell, trace) in traces {
        let (cells, traces) = groups.entry((cell.workload.clone(), cell.pass)).or_default();
        cells.push(cell);
        traces.push(trace);
    }
    if groups.is_empty() {
        return Ok(());
    }
    groups.values_mut().try_for_each(|(_, traces)| reference.retokenize(traces, progress))?;
    let work = groups.values().map(|(_, traces)| reference.work(traces)).sum();
    progress.begin("Scoring on the reference", work);
    for (cells, traces) in groups.values() {
        for (cell, rows) in cells.iter().zip(reference.measure(traces, progress)?) {
            let tokenizer = reference.model.tokenizer.as_ref();
            store::write(
                &folder.stats(cell),
                &Statistics::new(rows, manifest.origin(), tokenizer),
            )?;
        }
    }
    progress.end();
    Ok(())
}
