//! The value of every feature at every step of a run.

use std::collections::HashMap;

use crate::data::{Feature, FeatureValue, Measured, Pass, Region, Row, timeline};

pub struct Features<'r> {
    pub rows: &'r [Measured],
    workloads: Vec<&'r str>,
    derived: Vec<Derived>,
}

/// What a row does not say of itself.
#[derive(Clone, Default)]
struct Derived {
    workload: usize,
    special_tokens: usize,
    shared_prefix: usize,
    turn: usize,
    /// By step.
    live: Vec<usize>,
}

impl<'r> Features<'r> {
    /// `special_ids` are the model's end-of-text and pad ids.
    pub fn new(rows: &'r [Measured], special_ids: &[u32]) -> Self {
        let mut workloads = Vec::from_iter(rows.iter().map(|it| &*it.row.workload));
        workloads.sort_unstable();
        workloads.dedup();
        let mut derived = Vec::with_capacity(rows.len());
        for session in rows.chunk_by(|a, b| a.row.batch == b.row.batch) {
            let mut earlier = Prefixes::default();
            for cell in session.chunk_by(|a, b| a.row.shares_cell_with(&b.row)) {
                let mut decoding: HashMap<usize, usize> = HashMap::new();
                for Measured { row, .. } in cell {
                    (1..row.steps().max(2)).for_each(|step| {
                        *decoding.entry(timeline::call(row, step)).or_default() += 1
                    });
                }
                for together in cell.chunk_by(|a, b| a.row.admitted_at == b.row.admitted_at) {
                    let first = derived.len();
                    derived.extend(together.iter().map(|Measured { row, steps, .. }| {
                        let (shared_prefix, turn) = earlier.follow(&row.prompt_tokens);
                        let live = |step: usize| {
                            decoding.get(&timeline::call(row, step.max(1))).map_or(1, |&it| {
                                it.min(if row.is_logged() { 1 } else { row.batch })
                            })
                        };
                        // Many models open every prompt with such an id.
                        let inside = row.prompt_tokens.iter().skip(1);
                        Derived {
                            workload: workloads.partition_point(|&name| name < &*row.workload),
                            special_tokens: inside.filter(|id| special_ids.contains(id)).count(),
                            shared_prefix,
                            turn,
                            live: (0..steps.len()).map(live).collect(),
                        }
                    }));
                    together
                        .iter()
                        .zip(&derived[first..])
                        .for_each(|(it, own)| earlier.add(&it.row, own.turn));
                }
            }
        }
        Self { rows, workloads, derived }
    }

    /// A workload or a pass is given by its number.
    pub fn number(&self, feature: Feature, index: usize, step: usize) -> usize {
        let (row, derived) = (&self.rows[index].row, &self.derived[index]);
        match feature {
            Feature::Batch => row.batch,
            Feature::Slot => row.slot,
            Feature::Step => step,
            Feature::Position => row.prompt_tokens.len() + step,
            Feature::Padding => row.padding.map_or(0, |it| it.left + it.right),
            Feature::SpecialTokens => derived.special_tokens,
            Feature::PromptLength => row.prompt_tokens.len(),
            Feature::Live => derived.live.get(step).copied().unwrap_or(1),
            Feature::Sampled => (!row.sampling.is_greedy()).into(),
            Feature::Pass => usize::from(row.pass == Pass::Free),
            Feature::ReusedSlot => row.reused_slot.into(),
            Feature::Turn => derived.turn,
            Feature::SharedPrefix => derived.shared_prefix,
            Feature::Workload => derived.workload,
        }
    }

    pub fn value(&self, feature: Feature, number: usize) -> FeatureValue {
        match feature {
            Feature::Pass => FeatureValue::Name([Pass::Forced, Pass::Free][number].to_string()),
            Feature::Workload => FeatureValue::Name(self.workloads[number].into()),
            _ => FeatureValue::Number(number),
        }
    }

    /// The steps of a row that lie in `region`.
    pub fn steps_in(&self, region: &Region, row: usize) -> impl Iterator<Item = usize> {
        let holds = move |step: usize, along: bool| {
            let mut terms =
                region.iter().filter(|(feature, _)| feature.changes_along_a_row() == along);
            terms.all(|(&feature, term)| {
                term.holds(&self.value(feature, self.number(feature, row, step)))
            })
        };
        let steps = if holds(0, false) { self.rows[row].steps.len().max(1) } else { 0 };
        (0..steps).filter(move |&step| holds(step, true))
    }
}

/// A trie of the tokens of earlier rows. Node 0 is its root.
#[derive(Default)]
struct Prefixes {
    children: HashMap<(usize, u32), usize>,
    /// The turn of the row whose output ends at a node.
    turns: HashMap<usize, usize>,
}

impl Prefixes {
    /// How many of the prompt's first tokens are known, and its turn.
    fn follow(&self, prompt: &[u32]) -> (usize, usize) {
        let (mut node, mut shared, mut turn) = (0, 0, 1);
        while let Some(&next) = prompt.get(shared).and_then(|&id| self.children.get(&(node, id))) {
            (node, shared) = (next, shared + 1);
            turn = self.turns.get(&node).map_or(turn, |earlier| earlier + 1);
        }
        (shared, turn)
    }

    fn add(&mut self, row: &Row, turn: usize) {
        let end = row.context().into_iter().fold(0, |node, id| {
            let next = self.children.len() + 1;
            *self.children.entry((node, id)).or_insert(next)
        });
        self.turns.extend((row.steps() > 1).then_some((end, turn)));
    }
}
