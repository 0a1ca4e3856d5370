//! Turns a run's traces into statistics, saving them one workload and pass at a time.

use std::collections::BTreeMap;

use super::{Folder, Manifest};
use crate::drive::CellId;
use crate::error::Result;
use crate::measure::{Reference, store};
use crate::progress::Progress;
use crate::trace::{self, Trace};

/// Measures every cell that has a trace and no statistics yet.
pub fn reduce(
    reference: &Reference,
    folder: &Folder,
    manifest: &Manifest,
    progress: &dyn Progress,
) -> Result<()> {
    let waiting = |cell: &&CellId| folder.trace(cell).exists() && !folder.stats(cell).exists();
    let open = |cell: &CellId| Ok((cell.clone(), trace::file::open(&folder.trace(cell))?));
    let traces = manifest.cells.iter().filter(waiting).map(open).collect::<Result<_>>()?;
    reduce_traces(reference, folder, traces, progress)
}

pub fn reduce_traces(
    reference: &Reference,
    folder: &Folder,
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
            let pieces = store::pieces(&rows, reference.model.tokenizer.as_ref());
            store::write(&folder.stats(cell), &rows, pieces)?;
        }
    }
    progress.end();
    Ok(())
}
