//! The flagged rows that explanations are chosen on, and the others that they are then tested on.

use std::collections::HashSet;

use super::fit::Probe;
use super::replay::Replayer;
use crate::data::{Flag, Measured, Timeline, timeline};
use crate::reference::fault::Stretch;
use crate::support::median;

/// Below this multiple of the twin's error, a fault needs more steps to show its direction.
const FAINT: f32 = 4.0;
/// From this multiple on, a trained model's error may no longer show where it entered.
const LARGE: f32 = 12.0;
/// From this share of the logits' spread on, errors of any origin look much alike.
const GROSS: f32 = 0.4;
const MOST_ROWS: usize = 8;
/// A longer row costs as much as many short ones.
const LONG_ROW: usize = 100;

/// How much of the error a test needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Enough to tell an exact match from none.
    Glance,
    Fit,
    /// Enough to tell a part of the error from chance.
    Share,
}

pub struct Probes<'a> {
    rows: &'a [Measured],
    vocabulary: usize,
    /// Cheap rows with different prompts, early enough that the fault had spoiled nothing else.
    flags: Vec<Flag>,
    /// How many numbers a step's error has.
    width: usize,
    pub is_long: bool,
    pub is_plain: bool,
    pub is_large: bool,
    pub is_gross: bool,
    /// Of the error's power.
    pub share_above_noise: f32,
    /// The steps before the onsets are clean, so the fault acts only from there on.
    is_late: bool,
    /// The position at which all rows go wrong that reach it by decoding.
    edge: Option<usize>,
}

fn is_plain(flag: &Flag) -> bool {
    flag.ratio.is_some_and(|ratio| ratio >= FAINT)
}

impl<'a> Probes<'a> {
    /// None where no flagged row has logits to explain.
    pub fn new(replayer: &Replayer<'a>, all: &[Flag]) -> Option<Self> {
        let (rows, vocabulary) = (replayer.rows, replayer.reference.model.config.vocabulary);
        let mut flags = all.to_vec();
        let hit = HashSet::<_>::from_iter(all.iter().map(|flag| flag.row));
        flags.sort_by_cached_key(|flag| {
            let (row, length) = (&rows[flag.row].row, rows[flag.row].position(flag.onset));
            let call = timeline::call(row, flag.onset) / 8;
            (
                row.prompt_tokens.len() < 3,
                length / 48,
                !is_plain(flag),
                flag.pooled,
                Timeline(rows).predecessor(flag.row).is_some_and(|it| hit.contains(&it)),
                call,
                length / 4,
            )
        });
        let probe =
            |flag: &Flag| Probe::new(rows, flag.row, flag.onset, flag.onset + 5, vocabulary);
        let mut prompts = HashSet::new();
        let distinct =
            flags.into_iter().filter(|flag| prompts.insert(&rows[flag.row].row.prompt_tokens));
        let usable = distinct
            .filter(|flag| probe(flag).shows_fault() && replayer.fits(flag.row, flag.onset + 14));
        let mut flags = Vec::from_iter(usable.take(MOST_ROWS));
        let length = |flag: &Flag| rows[flag.row].position(flag.onset + 5);
        let (is_long, mut cost) = (length(flags.first()?) > LONG_ROW, 0);
        flags.retain(|flag| {
            let is_first = cost == 0;
            cost += replayer.cost_afresh(flag.row, flag.onset + 5);
            is_first
                || if is_long { cost <= replayer.budget / 10 } else { length(flag) < 4 * LONG_ROW }
        });
        let probes = Vec::from_iter(flags.iter().map(probe));
        let sizes = probes.iter().flat_map(|it| {
            it.faulty().filter_map(|seen| {
                let step = &rows[it.row].steps[seen.step];
                Some(step.errors?.head.error / step.spread)
            })
        });
        let noises = probes.iter().flat_map(Probe::faulty).map(|seen| seen.noise / seen.power);
        let mut late = all
            .iter()
            .filter(|flag| flag.onset > 1)
            .map(|flag| rows[flag.row].position(flag.onset));
        let edge = late.next().filter(|&first| late.all(|it| it == first));
        Some(Self {
            rows,
            vocabulary,
            width: probes[0].seen[0].error.len(),
            is_long,
            is_plain: all.iter().any(is_plain),
            is_large: median(all.iter().filter_map(|flag| flag.ratio)) > Some(LARGE),
            is_gross: median(sizes) > Some(GROSS),
            share_above_noise: 1.0 - median(noises).unwrap_or(0.0).min(0.75),
            is_late: 2 * probes.iter().filter(|it| it.starts_clean()).count() > probes.len(),
            edge,
            flags,
        })
    }

    fn steps(&self, flag: &Flag, depth: Depth) -> usize {
        let (numbers, fewest) = match depth {
            Depth::Glance if is_plain(flag) => (300, 2),
            Depth::Fit if is_plain(flag) => (300, 5),
            Depth::Glance | Depth::Fit => (600, 14),
            Depth::Share => (7000, 12),
        };
        (numbers / self.width.max(1)).clamp(fewest, 32)
    }

    /// How many of the prompts an explanation may be chosen on.
    fn open(&self) -> usize {
        (self.flags.len() / 2).clamp(1, if self.width < 256 { 3 } else { 2 })
    }

    pub fn has_several_prompts(&self) -> bool {
        self.flags.len() > 1
    }

    /// With a single prompt, only the first half of its steps.
    pub fn choosing(&self, most: usize, depth: Depth) -> Vec<Probe> {
        let probe = |flag: &Flag| {
            let left = self.rows[flag.row].steps.len() - flag.onset;
            let steps = self.steps(flag, depth).min(if self.has_several_prompts() {
                left
            } else {
                left.div_ceil(2)
            });
            Probe::new(self.rows, flag.row, flag.onset, flag.onset + steps, self.vocabulary)
        };
        self.flags[..self.open().min(most)].iter().map(probe).collect()
    }

    /// The other prompts or, with a single prompt, its later steps.
    pub fn testing(&self, depth: Depth) -> Vec<Probe> {
        let probe = |flag: &Flag, from: usize| {
            Probe::new(
                self.rows,
                flag.row,
                flag.onset,
                from + self.steps(flag, depth),
                self.vocabulary,
            )
        };
        if let [only] = &self.flags[..] {
            let held_out = self.choosing(1, depth)[0].steps;
            return vec![Probe { held_out, ..probe(only, held_out) }];
        }
        let most = if self.width < 256 && depth == Depth::Share { 5 } else { 3 };
        self.flags[self.open()..].iter().take(most).map(|flag| probe(flag, flag.onset)).collect()
    }

    /// The first position at which the fault acts in a row: an edit applies within the finding's region.
    pub fn start(&self) -> impl Fn(Stretch) -> usize + Copy + use<'a> {
        let (rows, is_late, edge) = (self.rows, self.is_late, self.edge);
        move |Stretch { row, onset }| match onset {
            _ if !is_late => 0,
            0 => edge.filter(|&at| at <= rows[row].position(0)).map_or(0, |at| at - 1),
            _ => rows[row].position(onset) - 1,
        }
    }
}
