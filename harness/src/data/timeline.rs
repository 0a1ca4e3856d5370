//! What a row's neighbours were doing at each of its steps.
//!
//! Time is counted in the batch's decode calls: step `s` of a row is call `admitted_at + s`.

use std::collections::{HashMap, HashSet};

use crate::data::{Measured, Row};

#[derive(Clone, Copy)]
pub struct Timeline<'r>(pub &'r [Measured]);

/// What a prompt is padded to.
#[derive(Clone, Copy)]
pub enum PadRule {
    /// The longest of the prompts that are admitted together.
    Longest,
    PowerOfTwo,
    Multiple(usize),
}

impl PadRule {
    pub fn usual() -> impl Iterator<Item = Self> {
        [Self::Longest, Self::PowerOfTwo]
            .into_iter()
            .chain([8, 16, 32, 64, 128].map(Self::Multiple))
    }
}

pub fn call(row: &Row, step: usize) -> usize {
    row.admitted_at + step
}

fn last_call(row: &Row) -> usize {
    call(row, row.steps().saturating_sub(1))
}

fn decodes_in(row: &Row, call: usize) -> bool {
    (row.admitted_at + 1..=last_call(row)).contains(&call)
}

impl<'r> Timeline<'r> {
    pub fn row(self, index: usize) -> &'r Row {
        &self.0[index].row
    }

    /// The rows of the cell that ran at about the same time and pass `test`, the nearest slots first.
    fn mates(self, index: usize, test: impl Fn(&Row) -> bool) -> Vec<usize> {
        let own = self.row(index);
        // A log does not say which requests ran together.
        if own.is_logged() {
            return Vec::new();
        }
        // A cell's rows lie together, in the order of their admission.
        let later = (index + 1..self.0.len()).take_while(|&other| {
            self.row(other).shares_cell_with(own) && self.row(other).admitted_at <= last_call(own)
        });
        let mut searched = HashSet::new();
        let earlier = (0..index).rev().take_while(|&other| {
            let (other, is_over) = (self.row(other), searched.len() == own.batch);
            searched.extend((other.admitted_at + 1 < own.admitted_at).then_some(other.slot));
            other.shares_cell_with(own) && !is_over
        });
        let mut mates: Vec<usize> = earlier.chain(later).filter(|&it| test(self.row(it))).collect();
        mates.sort_unstable_by_key(|&other| (self.row(other).slot.abs_diff(own.slot), other));
        mates
    }

    /// The pads that a row would have under one of the usual rules, for a backend that reports none.
    pub fn likely_pads(self, index: usize, rule: PadRule) -> usize {
        let own = self.row(index);
        let length = own.prompt_tokens.len();
        let padded = match rule {
            PadRule::Longest => {
                let together = self.mates(index, |other| other.admitted_at == own.admitted_at);
                together.into_iter().map(|it| self.0[it].position(0)).fold(length, usize::max)
            }
            PadRule::PowerOfTwo => length.next_power_of_two(),
            PadRule::Multiple(bucket) => length.next_multiple_of(bucket),
        };
        padded - length
    }

    pub fn beside(self, index: usize, step: usize) -> Vec<usize> {
        let now = call(self.row(index), step.max(1));
        self.mates(index, |other| decodes_in(other, now))
    }

    pub fn just_ended(self, index: usize, step: usize) -> Vec<usize> {
        let now = call(self.row(index), step);
        self.mates(index, |other| last_call(other) + 1 == now)
    }

    pub fn just_admitted(self, index: usize, step: usize) -> Vec<usize> {
        let now = call(self.row(index), step);
        self.mates(index, |other| other.admitted_at + 1 == now)
    }

    /// Rows that ran beside this one and ended before its `step`.
    pub fn ended_before(self, index: usize, step: usize) -> Vec<usize> {
        let own = self.row(index);
        self.mates(index, |other| (own.admitted_at..call(own, step)).contains(&last_call(other)))
    }

    /// Each row's first decode step on which some slot stood empty.
    pub fn first_idle_steps(self) -> Vec<Option<usize>> {
        let of_cell = |cell: &'r [Measured]| {
            let mut live: HashMap<usize, usize> = HashMap::new();
            let calls = |own: &Measured| own.row.admitted_at + 1..=last_call(&own.row);
            cell.iter().flat_map(calls).for_each(|call| *live.entry(call).or_default() += 1);
            cell.iter().map(move |Measured { row, .. }| {
                (1..row.steps()).find(|&step| live[&call(row, step)] < row.batch)
            })
        };
        self.0.chunk_by(|a, b| a.row.shares_cell_with(&b.row)).flat_map(of_cell).collect()
    }

    /// Rows that the same loaded model ran earlier, the latest first.
    pub fn earlier(self, index: usize) -> impl Iterator<Item = usize> + 'r {
        (0..index).rev().filter(move |&other| self.row(other).batch == self.row(index).batch)
    }

    /// The row that had this one's slot before it.
    pub fn predecessor(self, index: usize) -> Option<usize> {
        let own = Some(self.row(index)).filter(|it| it.reused_slot)?;
        self.earlier(index).find(|&other| self.row(other).slot == own.slot)
    }
}
