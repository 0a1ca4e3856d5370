//! What the judge asks of replays, and what they answer.

use std::collections::BTreeMap;

use crate::data::layers::Location;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sign {
    /// Logits are too far from the reference's.
    Logits,
    NonFinite,
    /// Without logits to compare, the tokens are not what the reference would give.
    Tokens,
    /// The tokens are not fair picks from the device's own logits.
    Picks,
    /// The text is not that of the tokens.
    Text,
    /// The row goes on after it was to stop.
    Stop,
    /// The server makes another text of the messages than the model's template does,
    Template,
    /// or other tokens of that text.
    Tokenizer,
    /// The logits or the numerics are not those of the accepted run.
    Changed,
}

impl Sign {
    /// It is about the request as a whole, whatever its place in a batch.
    pub fn is_of_request(self) -> bool {
        matches!(self, Self::Stop | Self::Template | Self::Tokenizer)
    }
}

/// What a row's error is held against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The twin's error, or the accepted one.
    Rows,
    /// The same, where every row exceeds it alike.
    Uniform,
    /// The device's own uniform error.
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Flag {
    /// An index into the judged rows.
    pub row: usize,
    pub sign: Sign,
    pub onset: usize,
    /// The typical error of the wrong steps, as a multiple of what the `scope` holds it against,
    pub ratio: Option<f32>,
    /// and of the twin's.
    pub level: Option<f32>,
    /// The row shows the fault only together with others.
    pub pooled: bool,
    pub scope: Scope,
}

impl Flag {
    pub fn new(row: usize, sign: Sign, onset: usize) -> Self {
        Self { row, sign, onset, ratio: None, level: None, pooled: false, scope: Scope::Rows }
    }
}

pub enum Question {
    /// What is wrong with these rows?
    Cause(Vec<Flag>),
    /// Does the error of these rows point the way of a known fault?
    Direction { rows: Vec<usize>, false_alarm_rate: f64 },
}

/// The answers so far.
#[derive(Default)]
pub struct Evidence {
    pub diagnoses: Vec<(Vec<Flag>, Diagnosis)>,
    pub direction: Option<Direction>,
}

#[derive(Clone, Debug, Default)]
pub struct Diagnosis {
    /// The kind of fault that was confirmed.
    pub cause: Option<&'static str>,
    pub location: Option<Location>,
    /// The kind that the evidence points to, where none was confirmed.
    pub suspected: Option<&'static str>,
    /// What confirms or suggests it, in a sentence.
    pub reason: Option<String>,
    pub advice: Option<String>,
    /// As in [`Finding`](super::Finding).
    pub declare: Vec<String>,
    /// How many kinds were replayed in vain.
    pub tried: usize,
    /// The kinds that the budget or the memory did not allow to be replayed in full.
    pub untried: Vec<&'static str>,
    /// By row: where the confirmed mechanism says that the fault begins.
    pub onsets: BTreeMap<usize, usize>,
    /// Of rows that were not flagged, with the confirmed fault.
    pub alignments: Vec<Alignment>,
}

/// How rows line up with the one fault that a few of them suggested. Empty if they suggested none.
#[derive(Default)]
pub struct Direction {
    /// Completes "the effect of ...".
    pub fault: String,
    /// How many faults it was chosen from.
    pub candidates: usize,
    /// The least share of its effect that rounding cannot account for.
    pub least_share: f32,
    /// The rows that test it.
    pub sample: Vec<Alignment>,
    /// All rows that may carry it, once the sample shows it.
    pub all: Vec<Alignment>,
    pub onsets: BTreeMap<usize, usize>,
    /// No row could be replayed.
    pub is_untested: bool,
}

/// How one row's error lines up with a replayed fault, step by step.
#[derive(Clone, Debug)]
pub struct Alignment {
    pub row: usize,
    pub cosines: Vec<f32>,
    /// The multiple of the replayed fault that each step's error holds.
    pub shares: Vec<f32>,
}
