//! The flagged rows as a kind of fault sees them, and the hypotheses that it puts forward.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::change::{AttentionFault, Change};
use super::hypothesis::Hypothesis;
use crate::data::{Flag, Row, Timeline};
use crate::model::Config;
use crate::support::median;

/// A row from its onset on, which a hypothesis is to explain.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub row: usize,
    pub onset: usize,
}

/// For one row, at one size of the fault.
pub type Alternatives<'a> = Rc<dyn Fn(Stretch, f32) -> Vec<Hypothesis> + 'a>;

pub struct Lineup<'a> {
    pub config: &'a Config,
    pub time: Timeline<'a>,
    pub flags: &'a [Flag],
    /// In some flagged rows the fault may reach back to the prefill.
    pub maybe_prefill: bool,
    /// Each replay of a prefill is costly, so fewer settings are tried.
    pub is_long: bool,
    /// Each with the sizes to try first, where 0 is no fault. With none, there is no size to fit.
    pub proposed: Vec<(Vec<f32>, Alternatives<'a>)>,
}

impl<'a> Lineup<'a> {
    /// Other rows that are tried as the source of a wrong token or cache.
    pub const SOURCES: usize = 8;
    /// The most values of an unknown position that are tried.
    pub const SCANNED: usize = 64;
    /// A fault that spares every prompt below this length depends on the length.
    pub const LONG_PROMPT: usize = 100;

    pub fn add(&mut self, sizes: &[f32], each: impl Fn(Stretch, f32) -> Vec<Hypothesis> + 'a) {
        self.proposed.push((sizes.to_vec(), Rc::new(each)));
    }

    pub fn fault(&mut self, sizes: &[f32], fault: impl Fn(f32) -> AttentionFault + 'a) {
        self.add(sizes, move |_, size| vec![Hypothesis::Attention(fault(size))]);
    }

    /// A change in decode alone, and in the prefill too where that may be hit.
    pub fn either_way(&mut self, sizes: &[f32], change: impl Fn(f32) -> Change + Copy + 'a) {
        self.fault(sizes, move |size| change(size).in_decode());
        if self.maybe_prefill {
            self.fault(sizes, move |size| change(size).everywhere());
        }
    }

    /// A change of no size that reaches the prefill wherever that may be hit.
    pub fn fixed(&mut self, change: Change) {
        let fault = change.in_prefill_if(self.maybe_prefill);
        self.fault(&[], move |_| fault);
    }

    /// A change that is switched on in mid-row.
    pub fn late(&mut self, sizes: &[f32], change: impl Fn(f32) -> Change + 'a) {
        let time = self.time;
        self.add(sizes, move |Stretch { row, onset }, size| {
            let fault = AttentionFault {
                from: time.0[row].position(onset) - 1,
                ..change(size).in_decode()
            };
            (onset > 1).then_some(Hypothesis::Attention(fault)).into_iter().collect()
        });
    }

    pub fn flagged(&self) -> impl Iterator<Item = &'a Row> + use<'a> {
        let time = self.time;
        self.flags.iter().map(move |flag| time.row(flag.row))
    }

    pub fn is_mostly_padded(&self) -> bool {
        2 * self.flagged().filter(|row| row.is_padded()).count() > self.flags.len()
    }

    /// The tokens that a backend may pad with.
    pub fn pad_tokens(&self) -> BTreeSet<u32> {
        let reported = self.flagged().find_map(|row| Some(row.padding?.token));
        let tokens = [reported, self.config.pad, self.config.eos.first().copied(), Some(0)];
        tokens.into_iter().flatten().filter(|&id| (id as usize) < self.config.vocabulary).collect()
    }

    pub fn is_mostly_early(&self) -> bool {
        2 * self.flags.iter().filter(|flag| flag.onset <= 1).count() >= self.flags.len()
    }

    /// The mantissa bits that a coarse rounding may keep.
    pub fn widths(&self) -> &'static [u32] {
        if self.is_long { &[7, 6] } else { &[7, 6, 5, 4] }
    }

    /// The earliest position of any onset, and the usual one among late onsets.
    pub fn onset_positions(&self) -> [usize; 2] {
        let place = |flag: &Flag| self.time.0[flag.row].position(flag.onset);
        let first = self.flags.iter().map(place).min().unwrap_or(1);
        let late = self.flags.iter().filter(|flag| flag.onset > 1).map(|flag| place(flag) as f32);
        [first, median(late).map_or(first, |position| position as usize)]
    }

    /// The lengths between the longest prompt that is spared and the shortest that is hit, where
    /// a fault begins with some length of prompt.
    pub fn thresholds(&self) -> Vec<usize> {
        let hit = self.flagged().map(|row| row.prompt_tokens.len()).min().unwrap_or(0);
        let lengths = self.time.0.iter().map(|row| row.position(0));
        let spared = lengths.filter(|&length| length < hit).max().unwrap_or(1);
        let stride = (hit.saturating_sub(spared) / 16).max(1).next_power_of_two();
        let mut between: Vec<usize> = (spared..hit).filter(|at| at % stride == 0).collect();
        between.sort_by_key(|at| std::cmp::Reverse(at.trailing_zeros()));
        between
    }

    /// The positions that the onsets point to, for a fault that begins at one.
    pub fn edges(&self) -> BTreeSet<usize> {
        let [first, usual] = self.onset_positions();
        let before = [first, usual].into_iter().flat_map(|at| at.saturating_sub(3)..at);
        before.chain([1 << (usual.max(2) - 1).ilog2()]).filter(|&at| at > 1).collect()
    }
}
