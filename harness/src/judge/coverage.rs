//! Holds the measured rows against the plan: every planned step is compared, follows a
//! legitimate stop token, or is counted as not checked.

use std::collections::{BTreeMap, BTreeSet};

use crate::data::{Cell, CellId, Manifest, Measured, Step};
use crate::support::words;

/// A cell that lacks more than one step in this many is too thin to pass.
const TOLERATED_ONE_IN: usize = 10;
/// A stop token this far below the reference's best, as a share of the logits' spread, is no near-tie.
const UNLIKELY_REGRET: f32 = 0.5;
/// Nor is a sampled one plausible that is this many nats more surprising than the reference expects.
const UNLIKELY_SURPRISE: f32 = 3.0;

pub struct Coverage {
    /// The batch sizes that have a runnable cell of which too much is missing.
    pub too_thin: BTreeSet<usize>,
    /// What was not checked, in a sentence each.
    pub gaps: Vec<String>,
}

pub fn of(manifest: &Manifest, rows: &[Measured]) -> Coverage {
    let mut by_cell: BTreeMap<CellId, Vec<&Measured>> = BTreeMap::new();
    rows.iter().for_each(|row| by_cell.entry(CellId::of(&row.row)).or_default().push(row));
    let mut by_reason: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for (cell, reason) in manifest.skipped.iter().filter(|(_, why)| why != Cell::NEEDLESS) {
        by_reason.entry(reason).or_default().insert(cell.in_words());
    }
    let (mut too_thin, mut shortfalls) = (BTreeSet::new(), BTreeMap::<usize, usize>::new());
    let mut absent: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
    let mut planned_in: BTreeMap<usize, usize> = BTreeMap::new();
    for cell in manifest.cells.iter().filter(|cell| !manifest.is_skipped(cell)) {
        let Some(rows) = by_cell.get(cell) else {
            let is_partial = by_cell.keys().any(|it| it.batch == cell.batch);
            absent.entry(if is_partial { "some" } else { "all" }).or_default().insert(cell.batch);
            too_thin.insert(cell.batch);
            continue;
        };
        let planned: Vec<usize> = manifest.planned(cell).iter().flat_map(|it| it.steps()).collect();
        let total = planned.iter().fold(0usize, |sum, &steps| sum.saturating_add(steps));
        let missing = missing_steps(rows, &planned);
        if missing > total / TOLERATED_ONE_IN {
            too_thin.insert(cell.batch);
        }
        for (sums, more) in [(&mut planned_in, total), (&mut shortfalls, missing)] {
            let sum = sums.entry(cell.batch).or_default();
            *sum = sum.saturating_add(more);
        }
    }
    for (which, sizes) in absent {
        let what = format!("{which} rows at batch {}", words::list(sizes));
        by_reason.entry("this run has no results for them").or_default().insert(what);
    }
    let sentence = |(reason, what)| words::capitalised(&format!("{}: {reason}", words::list(what)));
    let mut gaps: Vec<String> = by_reason.into_iter().map(sentence).collect();
    let short = shortfalls.iter().filter(|(_, missing)| **missing > 0);
    let short = words::list(short.map(|(batch, missing)| {
        format!("{missing} of {} at batch {batch}", words::count(planned_in[batch], "step"))
    }));
    if !short.is_empty() {
        gaps.push(format!(
            "{short}: rows ended without a likely stop token, could not be read, or lost their logits"
        ));
    }
    gaps.extend(limits(manifest, rows));
    Coverage { too_thin, gaps }
}

fn missing_steps(rows: &[&Measured], planned: &[usize]) -> usize {
    // A backend may keep the logits of sampled rows to itself, but not those of only some steps.
    let gives_logits = [false, true].map(|greedy| {
        let mut alike = rows.iter().filter(|row| row.row.sampling.is_greedy() == greedy);
        alike.any(|row| row.steps.iter().any(Step::has_all_logits))
    });
    let missing = |(row, &planned): (&&Measured, &usize)| {
        let given = &row.steps[..row.row.steps().min(row.steps.len())];
        let needs_logits = gives_logits[usize::from(row.row.sampling.is_greedy())];
        let is_thin = |step: &&Step| needs_logits && step.errors.is_none() && !step.non_finite;
        let has_parted = given.last().is_some_and(|step| step.parts);
        let was_ended = row.row.call.was_cut && !row.row.call.was_withheld;
        let is_whole = has_parted || was_ended || stops_legitimately(row);
        let owed = if is_whole { given.len() } else { planned };
        owed.saturating_sub(given.len() - given.iter().filter(is_thin).count())
    };
    rows.iter().zip(planned).map(missing).fold(0, usize::saturating_add)
}

/// The row's last step is a stop token, given or implied, that a healthy device could pick.
fn stops_legitimately(row: &Measured) -> bool {
    let Some(last) = row.steps.last().filter(|step| step.ends_text) else { return false };
    let is_given = row.steps.len() == row.row.steps();
    match row.row.sampling.is_greedy() {
        true => last.regret <= UNLIKELY_REGRET * last.spread,
        false => is_given || last.surprise <= last.entropy + UNLIKELY_SURPRISE,
    }
}

/// What this kind of run or backend cannot show, however complete it is.
fn limits(manifest: &Manifest, rows: &[Measured]) -> Vec<String> {
    let steps = || rows.iter().flat_map(|row| row.steps.iter().take(row.row.steps()));
    let unplaced = rows.iter().filter(|it| !it.row.slot_known && !it.row.is_logged()).count();
    let moved = format!(
        "Which slot {unplaced} of {} rows ran in: the backend moved them, so their slots here only \
         number the requests",
        rows.len()
    );
    let limits = [
        (
            manifest.cells.is_empty(),
            "Everything: no workload runs at these batch sizes; see its min_batch and max_batch",
        ),
        (
            rows.iter().any(|it| it.row.is_logged()),
            "Which requests ran together: a log does not say, so the batch here is the whole log",
        ),
        (0 < unplaced && unplaced < rows.len(), &moved),
        (
            0 < unplaced && unplaced == rows.len(),
            "Which slot a row ran in: the backend chooses, so slots here only number the requests",
        ),
        (
            steps().any(|step| !step.sparse_errors.is_empty() && !step.is_lone()),
            "Logits beyond the best few: the backend gives only those",
        ),
        (
            steps().any(Step::is_lone),
            "Other tokens' logits, where the backend gave one log-probability for each token",
        ),
        (
            steps().any(|step| step.errors.is_none() && !step.non_finite && !step.is_lone()),
            "Logits, where the backend gave only tokens: a fault that seldom changes a token goes unseen there",
        ),
    ];
    let shard = manifest.shard.map(|shard| format!("Other shards: this is only {shard}"));
    let holding = limits.into_iter().filter(|(holds, _)| *holds).map(|(_, limit)| limit.to_owned());
    shard.into_iter().chain(manifest.backend.not_checked.iter().cloned()).chain(holding).collect()
}
