//! The state of reading a capture, and the result.

use super::logits::Logits;
use super::options::{Options, Vocabulary};
use crate::data::{Dtype, Row, Trace};
use crate::reference::decoder::Sequence;
use crate::support::Result;

/// One vector of logits for each step.
pub type Steps = Vec<Vec<f32>>;

/// The reference's logits for each row's steps, from one pass over the weights.
pub type Reference<'a> = &'a (dyn Fn(&[Sequence]) -> Result<Vec<Steps>> + 'a);

pub struct Capture {
    pub trace: Trace,
    /// The precision to judge by.
    pub dtype: Dtype,
    /// What was assumed in reading it.
    pub notes: Vec<String>,
    /// The steps that the file has room for in each row.
    pub planned_steps: Vec<usize>,
    /// What the file holds that cannot be judged, in a sentence each.
    pub not_checked: Vec<String>,
    /// Set if so much cannot be judged that the run must not pass.
    pub doubt: Option<String>,
}

/// A capture whose layout is understood, and whose contents are not yet trusted.
pub struct Draft {
    pub rows: Vec<Row>,
    pub logits: Option<Logits>,
}

/// What every stage of reading shares.
pub struct Reading<'a> {
    pub vocabulary: &'a Vocabulary<'a>,
    pub options: &'a Options,
    pub reference: Reference<'a>,
    pub notes: Vec<String>,
    /// Empty where no row can have ended early.
    pub planned_steps: Vec<usize>,
}

impl Reading<'_> {
    pub fn finish(self, trace: Trace, dtype: Dtype) -> Capture {
        let planned_steps = match self.planned_steps {
            steps if steps.is_empty() => trace.rows.iter().map(Row::steps).collect(),
            steps => steps,
        };
        Capture {
            trace,
            dtype,
            notes: self.notes,
            planned_steps,
            not_checked: Vec::new(),
            doubt: None,
        }
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// The reference's logits at the last `count` positions of `tokens`.
    pub fn expected(&self, tokens: &[u32], count: usize) -> Result<Steps> {
        let row = Sequence { tokens, prompt_len: tokens.len() + 1 - count };
        Ok((self.reference)(&[row])?.remove(0))
    }
}
