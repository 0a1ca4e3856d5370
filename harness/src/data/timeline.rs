//! What a row's neighbours were doing at each of its steps.
//!
//! Time is counted in the batch's decode calls: step `s` of a row is call `admitted_at + s`.

use crate::data::{Measured, Row};

#[derive(Clone, Copy)]
pub struct Timeline<'r>(pub &'r [Measured]);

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

    /// The other rows of the cell for which `test` holds, the nearest slots first.
    fn mates(self, index: usize, test: impl Fn(&Row) -> bool) -> Vec<usize> {
        let own = self.row(index);
        let is_mate = |&other: &usize| {
            other != index && self.row(other).shares_cell_with(own) && test(self.row(other))
        };
        let mut mates: Vec<usize> = (0..self.0.len()).filter(is_mate).collect();
        mates.sort_by_key(|&other| self.row(other).slot.abs_diff(own.slot));
        mates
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

    /// The row's first decode step on which some slot stood empty.
    pub fn first_idle_step(self, index: usize) -> Option<usize> {
        let own = self.row(index);
        let mates = self.mates(index, |other| other.admitted_at < last_call(own));
        (1..own.steps()).find(|&step| {
            let live = mates.iter().filter(|&&other| decodes_in(self.row(other), call(own, step)));
            1 + live.count() < own.batch
        })
    }

    /// Rows that the same loaded model ran earlier, the latest first.
    pub fn earlier(self, index: usize) -> impl Iterator<Item = usize> + 'r {
        (0..index).rev().filter(move |&other| self.row(other).batch == self.row(index).batch)
    }

    /// The row that had this one's slot before it.
    pub fn predecessor(self, index: usize) -> Option<usize> {
        let own = self.row(index);
        self.earlier(index).find(|&other| own.reused_slot && self.row(other).slot == own.slot)
    }
}
