//! What one run checked and the other did not.

use std::collections::{BTreeMap, BTreeSet};

use crate::data::{CellId, Measured, Report, Step, Verdict};
use crate::report::setup::Setup;
use crate::report::{Loaded, phrases};
use crate::support::words;

const PROMPTS_NAMED: usize = 3;

/// One run, as far as a comparison needs it.
pub struct Side {
    pub report: Report,
    pub setup: Setup,
    /// None for a report without its run's statistics.
    pub coverage: Option<Coverage>,
}

impl From<Loaded> for Side {
    fn from(Loaded { report, setup, measured, .. }: Loaded) -> Self {
        Self { report, setup, coverage: measured.map(|(rows, _)| Coverage::of(&rows)) }
    }
}

pub struct Coverage(BTreeMap<CellId, Cell>);

/// The parts of a cell that are the same in every healthy run of a scenario.
#[derive(Default)]
struct Cell {
    prompts: BTreeSet<String>,
    slots: BTreeSet<usize>,
    /// Among the rows that the model did not end by itself.
    longest: Option<usize>,
    depth: Option<Depth>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Depth {
    Tokens,
    TopLogits,
    AllLogits,
}

impl Depth {
    fn of(step: &Step) -> Option<Self> {
        match step.errors {
            _ if step.non_finite => None,
            None => Some(Self::Tokens),
            Some(_) if step.sparse_errors.is_empty() => Some(Self::AllLogits),
            Some(_) => Some(Self::TopLogits),
        }
    }

    fn name(self) -> &'static str {
        ["tokens alone", "the top logits", "all logits"][self as usize]
    }
}

impl Coverage {
    pub fn of(rows: &[Measured]) -> Self {
        let mut cells: BTreeMap<CellId, Cell> = BTreeMap::new();
        for Measured { row, steps, .. } in rows {
            let id = CellId { batch: row.batch, workload: row.workload.clone(), pass: row.pass };
            let cell = cells.entry(id).or_default();
            cell.prompts.insert(row.prompt.clone());
            cell.slots.insert(row.slot);
            cell.longest = cell.longest.max((!row.ended_early).then_some(steps.len()));
            cell.depth = cell.depth.max(steps.iter().filter_map(Depth::of).max());
        }
        Self(cells)
    }
}

/// Each loss in words, with the batch sizes that it affects.
#[derive(Default)]
pub struct Lost(BTreeMap<String, BTreeSet<usize>>);

impl Lost {
    fn add(&mut self, what: impl Into<String>, batch: usize) {
        self.0.entry(what.into()).or_default().insert(batch);
    }

    pub fn touches(&self, batch: usize) -> bool {
        self.0.values().any(|sizes| sizes.contains(&batch))
    }

    pub fn sentences(&self) -> Vec<String> {
        let sentence = |(what, sizes)| format!("{}: {what}", phrases::batches(sizes));
        self.0.iter().map(sentence).map(|text| words::capitalised(&text)).collect()
    }
}

pub(super) fn lost(old: &Side, new: &Side) -> Lost {
    let mut lost = Lost::default();
    let cells = old.coverage.as_ref().zip(new.coverage.as_ref());
    for before in old.report.batches.iter().filter(|batch| batch.rows > 0) {
        let size = before.batch;
        let after = new.report.batches.iter().find(|batch| batch.batch == size && batch.rows > 0);
        let Some(after) = after else {
            lost.add("not checked at all", size);
            continue;
        };
        if let Some((old, new)) = cells {
            let mut gone = Vec::new();
            for (id, cell) in old.0.iter().filter(|(id, _)| id.batch == size) {
                match new.0.get(id) {
                    None => gone.push(id.in_words()),
                    Some(now) => shortfalls(cell, now).for_each(|what| lost.add(what, size)),
                }
            }
            if !gone.is_empty() {
                lost.add(format!("{} went unchecked", words::list(gone)), size);
            }
        } else if after.rows < before.rows {
            lost.add("fewer rows", size);
        } else if before.level.is_some() && after.level.is_none() && after.verdict != Verdict::Fail
        {
            lost.add("tokens alone, down from logits", size);
        } else if 4 * after.steps <= 3 * before.steps {
            // With only totals, a few shortened rows look like rows that ended normally.
            lost.add("fewer steps", size);
        }
        let was_settled = matches!(before.verdict, Verdict::Pass | Verdict::Fail);
        let is_unsettled = after.verdict == Verdict::Inconclusive
            || (old.report.verdict, new.report.verdict) == (Verdict::Pass, Verdict::Inconclusive)
                && new.report.batches.iter().all(|batch| batch.verdict == Verdict::Pass);
        if was_settled && is_unsettled && !lost.touches(size) {
            lost.add("no longer conclusive", size);
        }
    }
    lost
}

fn shortfalls(old: &Cell, new: &Cell) -> impl Iterator<Item = String> {
    let gone: Vec<&String> = old.prompts.difference(&new.prompts).collect();
    let prompts = (!gone.is_empty()).then(|| match gone.len() {
        1 => format!("the prompt {} is gone", gone[0]),
        ..=PROMPTS_NAMED => format!("the prompts {} are gone", words::list(gone)),
        many => format!("{many} prompts are gone"),
    });
    let slots = (new.slots.len() < old.slots.len()).then(|| {
        format!("{}, down from {}", words::count(new.slots.len(), "slot"), old.slots.len())
    });
    let steps = (old.longest.zip(new.longest).filter(|(old, new)| new < old))
        .map(|(old, new)| format!("rows of {}, down from {old}", words::count(new, "step")));
    let depth = (old.depth.zip(new.depth).filter(|(old, new)| new < old))
        .map(|(old, new)| format!("{}, down from {}", new.name(), old.name()));
    [prompts, slots, steps, depth].into_iter().flatten()
}
