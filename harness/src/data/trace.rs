//! What a device did in one pass at one batch size: its rows, and their scores on disk.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{Call, Sampling};
use crate::support::{Result, interrupt};

/// Raise this whenever the reference or the twin computes other numbers than before.
pub const REFERENCE_VERSION: u32 = 1;

pub struct Trace {
    pub rows: Vec<Row>,
    pub scores: Box<dyn ScoreSource>,
}

impl Trace {
    /// Reads every step, since damage shows only then.
    pub fn verify(&self) -> Result<()> {
        let verify_row = |(index, row): (usize, &Row)| {
            interrupt::check()?;
            (0..row.steps()).try_for_each(|step| self.scores.read(index, step).map(drop))
        };
        self.rows.iter().enumerate().try_for_each(verify_row)
    }
}

/// What made a stored trace or its statistics.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The id in the run's manifest.
    pub run: String,
    /// The version of the reference.
    pub reference: u32,
}

/// Scores are read one step at a time, so a trace can be larger than memory.
pub trait ScoreSource: Send + Sync {
    fn read(&self, row: usize, step: usize) -> Result<Scores>;
}

/// What a step's token was picked from. Adding a constant to several values changes nothing, so
/// log-probabilities serve as logits.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Scores {
    /// One value for each id; columns past the model's vocabulary are ignored.
    Full(Vec<f32>),
    /// The values of some ids, usually the best few.
    Top(Vec<(u32, f32)>),
    /// The log-probability of one id alone, in the distribution that `under` makes of the logits.
    Logprob { id: u32, value: f32, under: Sampling },
    #[default]
    Absent,
}

impl Scores {
    /// For log-probabilities that were taken under `settings`, and read as if they were raw.
    pub(crate) fn taken_under(mut self, settings: Sampling) -> Self {
        match &mut self {
            Self::Top(top) => top.iter_mut().for_each(|(_, value)| *value *= settings.temperature),
            Self::Logprob { under, .. } => *under = settings,
            Self::Full(_) | Self::Absent => {}
        }
        self
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    /// The device was fed fixed tokens.
    Forced,
    /// The device was fed its own picks.
    Free,
}

impl Pass {
    /// Follows "rows" or "prompts".
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Forced => "fed a fixed text",
            Self::Free => "generating freely",
        }
    }
}

impl std::fmt::Display for Pass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Forced => "forced",
            Self::Free => "free",
        })
    }
}

/// One request, from admission to release.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Row {
    pub workload: String,
    pub batch: usize,
    pub pass: Pass,
    pub slot: usize,
    /// False where the backend chooses slots itself, and `slot` only numbers the requests in flight.
    pub slot_known: bool,
    /// The prompt's name.
    pub prompt: String,
    /// Without padding.
    pub prompt_tokens: Vec<u32>,
    /// `tokens[s]` was picked from step `s`.
    pub tokens: Vec<u32>,
    /// In a forced row, `forced[s]` was fed after step `s` in place of `tokens[s]`.
    pub forced: Option<Vec<u32>>,
    pub sampling: Sampling,
    pub padding: Option<Padding>,
    /// How many decode calls the batch had made before this row's prefill.
    pub admitted_at: usize,
    /// An earlier row used this slot since the model was loaded.
    pub reused_slot: bool,
    /// The device ended the row before the steps that were asked for.
    pub ended_early: bool,
    /// The text that the device made of `tokens`.
    pub text: Option<String>,
    /// From this step on `tokens` are placeholders, until the reference finds them from `text`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text_only_from: Option<usize>,
    #[serde(default, skip_serializing_if = "Call::is_default")]
    pub call: Call,
}

impl Row {
    pub fn steps(&self) -> usize {
        self.tokens.len()
    }

    /// The tokens that followed the prompt into the device.
    pub fn fed(&self) -> &[u32] {
        let chosen = self.forced.as_deref().unwrap_or(&self.tokens);
        &chosen[..self.steps().saturating_sub(1).min(chosen.len())]
    }

    /// All the tokens that the device saw.
    pub fn context(&self) -> Vec<u32> {
        [&self.prompt_tokens[..], self.fed()].concat()
    }

    /// It comes from a log, whose lines stand in for the slots of one batch.
    pub fn is_logged(&self) -> bool {
        self.call.line.is_some()
    }

    pub fn is_padded(&self) -> bool {
        self.padding.is_some_and(|padding| padding.left + padding.right > 0)
    }

    pub fn left_padding(&self) -> usize {
        self.padding.map_or(0, |padding| padding.left)
    }

    /// Both rows ran in the same pass of the same workload, at the same batch size.
    pub fn shares_cell_with(&self, other: &Self) -> bool {
        (self.batch, self.pass, &self.workload) == (other.batch, other.pass, &other.workload)
    }

    /// A greedy free row at batch 4, with a prompt of its own.
    #[cfg(test)]
    pub fn example(slot: usize, steps: usize) -> Self {
        Self {
            workload: "ragged".into(),
            batch: 4,
            pass: Pass::Free,
            slot,
            slot_known: true,
            prompt: format!("prompt-{slot}"),
            prompt_tokens: vec![slot as u32; 3 + slot],
            tokens: (0..steps as u32).collect(),
            forced: None,
            sampling: Sampling::GREEDY,
            padding: None,
            admitted_at: 0,
            reused_slot: false,
            ended_early: false,
            text: None,
            text_only_from: None,
            call: Call::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Padding {
    pub left: usize,
    pub right: usize,
    /// The id that fills the padding.
    pub token: u32,
}
