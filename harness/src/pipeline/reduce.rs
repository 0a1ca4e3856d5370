//! Turns a run's traces into statistics, saving them one workload and pass at a time.

use std::collections::{BTreeMap, BTreeSet};

use super::Folder;
use crate::data::{CellId, Manifest, REFERENCE_VERSION, Statistics, Trace, stats_file};
use crate::reference::measure::{Reference, text};
use crate::support::{Progress, Result};

/// Measures `traces`, and every cell that has a trace on disk and no usable statistics. Gives the
/// versions of the reference that the run's statistics then come from.
pub fn reduce(
    reference: &Reference,
    folder: &Folder,
    manifest: &Manifest,
    mut traces: Vec<(CellId, Trace)>,
    progress: &dyn Progress,
) -> Result<BTreeSet<u32>> {
    let mut versions = BTreeSet::new();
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
    // The batch sizes of one workload and pass see much the same tokens, so they go together.
    let mut groups: BTreeMap<_, (Vec<CellId>, Vec<Trace>)> = BTreeMap::new();
    for (cell, trace) in traces {
        let (cells, traces) = groups.entry((cell.workload.clone(), cell.pass)).or_default();
        cells.push(cell);
        traces.push(trace);
    }
    if groups.is_empty() {
        return Ok(versions);
    }
    groups.values_mut().try_for_each(|(_, traces)| reference.retokenize(traces, progress))?;
    let work = groups.values().map(|(_, traces)| reference.work(traces)).sum();
    progress.begin("Scoring on the reference", work);
    for (cells, traces) in groups.values() {
        for (cell, rows) in cells.iter().zip(reference.measure(traces, progress)?) {
            let pieces = text::pieces(&rows, reference.model.tokenizer.as_ref());
            stats_file::write(
                &folder.stats(cell),
                &Statistics::new(rows, manifest.origin(), pieces),
            )?;
        }
    }
    progress.end();
    Ok(versions)
}
