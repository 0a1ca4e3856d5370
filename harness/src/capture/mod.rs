//! Turns what someone saved on a device into a trace, and names mistakes of capturing so that the
//! device is not blamed for them.

mod container;
mod fields;
mod layout;
mod logits;
mod mistakes;
mod peers;
mod picks;
mod precision;
mod probe;
mod rows;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::Path;

use crate::decoder::Sequence;
use crate::error::{Error, Result};
use crate::precision::Dtype;
use crate::sampling::Sampling;
use crate::trace::{Row, Trace};
use container::{Bytes, Contents};
use fields::Fields;
use logits::{Logits, Source};

/// One vector of logits for each step.
type Steps = Vec<Vec<f32>>;

/// The reference's logits for each row's steps, from one pass over the weights.
pub type Reference<'a> = &'a (dyn Fn(&[Sequence]) -> Result<Vec<Steps>> + 'a);

/// What reading a capture needs to know of the model.
#[derive(Clone, Debug, Default)]
pub struct Vocabulary {
    pub size: usize,
    pub end_of_text: Vec<u32>,
    pub padding: Option<u32>,
    /// The token that the tokenizer puts before every text.
    pub start_of_text: Option<u32>,
    /// Other tokens that people stop on: special tokens, a full stop and a line break.
    pub usual_stops: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Axes {
    /// Batch, step, vocabulary
    Bsv,
    /// Step, batch, vocabulary
    Sbv,
}

/// What the user says about a capture.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub sampling: Sampling,
    pub dtype: Option<Dtype>,
    pub axes: Option<Axes>,
    /// The name of the logits.
    pub logits: Option<String>,
    /// For a file of logits alone.
    pub prompts: Option<Vec<Vec<u32>>>,
    /// For a file of whole sequences alone.
    pub prompt_length: Option<usize>,
    pub stop_tokens: Vec<u32>,
}

pub struct Capture {
    pub trace: Trace,
    /// The precision to judge by.
    pub dtype: Dtype,
    /// What was assumed in reading it.
    pub notes: Vec<String>,
    /// The steps that the file has room for in each row.
    pub planned_steps: Vec<usize>,
}

/// A capture whose layout is understood, and whose contents are not yet trusted.
struct Draft {
    rows: Vec<Row>,
    logits: Option<Logits>,
}

/// What every stage of reading shares.
struct Reading<'a> {
    vocabulary: &'a Vocabulary,
    options: &'a Options,
    reference: Reference<'a>,
    notes: Vec<String>,
    /// Empty where no row can have ended early.
    planned_steps: Vec<usize>,
}

impl Reading<'_> {
    fn finish(self, trace: Trace, dtype: Dtype) -> Capture {
        let planned_steps = match self.planned_steps {
            steps if steps.is_empty() => trace.rows.iter().map(Row::steps).collect(),
            steps => steps,
        };
        Capture { trace, dtype, notes: self.notes, planned_steps }
    }

    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// The reference's logits at the last `count` positions of `tokens`.
    fn expected(&self, tokens: &[u32], count: usize) -> Result<Steps> {
        let row = Sequence { tokens, prompt_len: tokens.len() + 1 - count };
        Ok((self.reference)(&[row])?.remove(0))
    }
}

/// Opens `path`, or the `golden.pt` in it if it is a folder. The reference is run on a few steps
/// of a few rows.
pub fn open(
    path: &Path,
    vocabulary: &Vocabulary,
    options: &Options,
    reference: Reference,
) -> Result<Capture> {
    let reading =
        Reading { vocabulary, options, reference, notes: Vec::new(), planned_steps: Vec::new() };
    interpret(contents(path)?, reading).map_err(|e| e.within(path.display()))
}

/// Refuses a damaged file, which needs no model.
pub fn inspect(path: &Path) -> Result<()> {
    contents(path).map(drop)
}

fn contents(path: &Path) -> Result<Contents> {
    let golden = path.join("golden.pt");
    let path = if golden.is_file() { &golden } else { path };
    let failed = |e| Error::file("read", path, &e);
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(Error::input(
            format!("{} is not a regular file", path.display()),
            "give the capture's file: it is read out of order, so it cannot be a pipe",
        ));
    }
    let bytes = File::open(path).and_then(Bytes::from_file).map_err(failed)?;
    container::read(&bytes).map_err(|e| e.within(path.display()))
}

fn interpret(contents: Contents, mut reading: Reading) -> Result<Capture> {
    let tree = match contents {
        Contents::LlamaCpp(file) => return peers::llama_cpp(file, reading),
        Contents::Tree(tree) => tree,
    };
    let fields = Fields::new(&tree);
    let draft = match peers::vllm_neuron(&fields, &mut reading)? {
        Some(draft) => draft,
        None => layout::read(&fields, &mut reading)?,
    };
    let probes = probe::take(&draft, &reading)?;
    mistakes::check(&draft, &probes, &reading)?;
    let end_suppressed = picks::survey(&draft, &mut reading)?;
    let dtype = precision::choose(draft.logits.as_ref(), &probes, &mut reading);
    let Draft { rows, logits } = draft;
    let end_of_text = reading.vocabulary.end_of_text.clone();
    let scores = Box::new(Source { logits, end_of_text, end_suppressed });
    Ok(reading.finish(Trace { rows, scores }, dtype))
}

fn another_vocabulary(evidence: impl std::fmt::Display, vocabulary: &Vocabulary) -> Error {
    Error::input(
        format!(
            "it comes from a model with another vocabulary: {evidence}, and --model has {} tokens",
            vocabulary.size
        ),
        "give --model the model that the device ran",
    )
}
