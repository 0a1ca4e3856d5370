//! What a device may have done to a row, in a form that a reference can replay.

use std::ops::Range;
use std::rc::Rc;

use ndarray::ArrayView2;

use super::edits::Edited;
use crate::data::Row;
use crate::reference::fault::{Hypothesis, Portion};

/// In a replay, attending to this many keys costs as much as the rest of a token.
const KEYS_A_TOKEN: usize = 512;

#[derive(Clone, PartialEq)]
pub enum Explanation {
    /// A fault of the cache, the masks or the scheduler. Only our own decoder replays these.
    Fault(Hypothesis, Portion),
    /// The model is edited for the tokens from this position on.
    Edit(Rc<Edited>, usize),
    /// The logits have nothing to do with the hidden state.
    NoHead,
}

/// An explanation of the first `steps` steps of a row.
#[derive(Clone)]
pub struct Replay {
    pub row: usize,
    pub steps: usize,
    pub explanation: Explanation,
    /// An edited model also rounds as the device claims to.
    pub of_twin: bool,
}

/// What a replay gave for its last steps, and what all its steps should be. Earlier ones are unchanged.
pub struct States<'s> {
    pub replayed: ArrayView2<'s, f32>,
    pub right: ArrayView2<'s, f32>,
}

impl Explanation {
    pub fn fault(&self) -> Option<Hypothesis> {
        if let Self::Fault(hypothesis, _) = self { Some(*hypothesis) } else { None }
    }

    pub fn edited(&self) -> Option<&Edited> {
        if let Self::Edit(edited, _) = self { Some(edited) } else { None }
    }

    /// Whether it is a fault of which `test` holds.
    pub fn is(&self, test: fn(Hypothesis) -> bool) -> bool {
        self.fault().is_some_and(test)
    }

    /// Otherwise it is a fault in a part of the model.
    pub fn is_whole(&self) -> bool {
        !matches!(self, Self::Fault(_, portion) if *portion != Portion::Whole)
    }

    /// Such a fault cannot be told from a gain on some module, so it names no cause.
    pub fn is_ambiguous(&self) -> bool {
        matches!(self, Self::Fault(hypothesis, portion) if hypothesis.is_ambiguous(*portion))
    }

    /// The first position that it can change.
    pub fn first_position(&self, row: &Row) -> usize {
        match self {
            Self::Fault(hypothesis, _) if !hypothesis.changes_prefill() => {
                hypothesis.first_position(row)
            }
            Self::Edit(_, from) => *from,
            _ => 0,
        }
    }

    /// The first step that it changes in any row that it hits, where the mechanism tells.
    pub fn onset(&self, row: &Row) -> Option<usize> {
        match self {
            Self::Fault(hypothesis, _) => hypothesis.onset(row),
            // Some keys, such as a window's, matter only from some length on.
            Self::Edit(edited, 0)
                if edited.place.config.as_ref().is_none_or(|key| key.contains("rope_theta")) =>
            {
                Some(0)
            }
            _ => None,
        }
    }

    /// Completes "the effect of ...".
    pub fn noun(&self) -> String {
        self.fault().map_or_else(|| format!("a {}", self.words()), Hypothesis::words)
    }

    /// Completes "The reference ...".
    pub fn words(&self) -> String {
        match self {
            Self::Fault(hypothesis, portion) => {
                format!("with {}{}", hypothesis.words(), portion.words())
            }
            Self::Edit(edited, 0) => format!("run as if {}", edited.words),
            Self::Edit(edited, _) => format!("run from the onset as if {}", edited.words),
            Self::NoHead => "with a random output head".into(),
        }
    }
}

impl Replay {
    pub fn new(row: usize, steps: usize, explanation: Explanation) -> Self {
        Self { row, steps, explanation, of_twin: false }
    }
}

/// Of computing these positions in every layer, in tokens.
pub fn cost(positions: Range<usize>) -> u64 {
    (positions.len() * (KEYS_A_TOKEN + (positions.start + positions.end) / 2) / KEYS_A_TOKEN) as u64
}
