//! What `scan --json` prints. It has the verdict, findings and rows of every other report.
//! Fields are only ever added.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::detect::{Defect, Shape};
use super::likelihood::Decoding;
use super::read::Form;
use super::{Output, Scanned};
use crate::data::{Symptom, Verdict};
use crate::support::words;

const CHARS_BEFORE: usize = 40;
const CHARS_AFTER: usize = 80;
const CHARS_OF_PROMPT: usize = 200;
const SLOT_RUNS_NAMED: usize = 8;

#[derive(Serialize)]
pub struct Report {
    schema: u32,
    pub verdict: Verdict,
    pub summary: String,
    pub findings: Vec<Finding>,
    pub files: Vec<File>,
    pub not_checked: Vec<String>,
    model: Option<String>,
    logitdiff: &'static str,
}

#[derive(Serialize)]
pub struct File {
    pub name: String,
    pub read_as: Form,
    pub outputs: usize,
    pub natural_loops: usize,
    decoding: Option<Decoding>,
}

/// The outputs of one file that went wrong in one way.
#[derive(Serialize)]
pub struct Finding {
    pub summary: String,
    /// Text alone confirms none.
    cause: Option<String>,
    shape: Shape,
    file: String,
    pub advice: &'static str,
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    batch: usize,
    pub slot: usize,
    prompt: String,
    /// In tokens with a model, and else in words.
    step: usize,
    position: usize,
    symptom: Option<Symptom>,
    pub line: usize,
    pub onset_char: usize,
    pub detail: String,
    pub before: String,
    pub after: String,
}

impl Report {
    pub fn new(scanned: &[Scanned], model: Option<&str>) -> Self {
        let findings: Vec<Finding> =
            scanned.iter().flat_map(|file| findings(file, model.is_some())).collect();
        let outputs = words::count(scanned.iter().map(|file| file.outputs.len()).sum(), "output");
        let (verdict, summary) = match findings.iter().map(|finding| finding.rows.len()).sum() {
            0 if scanned.iter().any(|file| file.has_suspect_line) => (
                Verdict::Inconclusive,
                format!(
                    "No degeneration in {outputs}, but some in a line that could not be placed"
                ),
            ),
            0 => (Verdict::Pass, format!("No degeneration in {outputs}")),
            flagged => (Verdict::Fail, format!("Something is wrong with {flagged} of {outputs}")),
        };
        let mut not_checked: Vec<String> =
            scanned.iter().flat_map(|file| file.not_checked.clone()).collect();
        if model.is_none() {
            not_checked.push("whether fluent text is what the model would say; add --model".into());
        }
        let file = |file: &Scanned| File {
            name: file.name.clone(),
            read_as: file.form,
            outputs: file.outputs.len(),
            natural_loops: file.natural_loops,
            decoding: file.decoding,
        };
        Self {
            schema: crate::data::Report::SCHEMA,
            verdict,
            summary,
            findings,
            files: scanned.iter().map(file).collect(),
            not_checked,
            model: model.map(str::to_owned),
            logitdiff: env!("CARGO_PKG_VERSION"),
        }
    }
}

fn findings(file: &Scanned, has_model: bool) -> Vec<Finding> {
    let slot = |(index, output): (usize, &Output)| output.text.slot.unwrap_or(index);
    let slots: Vec<usize> = file.outputs.iter().enumerate().map(slot).collect();
    let mut by_shape = BTreeMap::<Shape, Vec<Row>>::new();
    let mut outputs = file.outputs.iter();
    // In a log of several batches, the slots start again with each.
    for batch in slots.chunk_by(|slot, next| slot < next) {
        for (&slot, output) in batch.iter().zip(outputs.by_ref()) {
            if let Some(defect) = output.defects.first() {
                by_shape.entry(defect.shape).or_default().push(row(
                    output,
                    defect,
                    batch.len(),
                    slot,
                ));
            }
        }
    }
    let finding = |(shape, rows): (Shape, Vec<Row>)| Finding {
        summary: summary(shape, &rows, &file.name),
        cause: None,
        shape,
        file: file.name.clone(),
        advice: advice(shape, has_model),
        rows,
    };
    by_shape.into_iter().map(finding).collect()
}

fn row(output: &Output, defect: &Defect, batch: usize, slot: usize) -> Row {
    let text = &output.text.text;
    // Without its prompt, where a text leaves the model is less sure than where it visibly breaks.
    let is_placed = |other: &&Defect| {
        other.shape != Shape::Unlikely || output.scores.as_ref().is_some_and(|s| s.has_prompt)
    };
    let onset_char = output
        .defects
        .iter()
        .filter(is_placed)
        .map(|other| other.span.start)
        .min()
        .unwrap_or(defect.span.start);
    let (before, after) =
        text.split_at(text.char_indices().nth(onset_char).map_or(text.len(), |(byte, _)| byte));
    let prompt = output.text.prompt.as_deref().unwrap_or_default();
    let (step, prompt_len) = match &output.scores {
        Some(scores) => (scores.step_at(onset_char), scores.prompt_len),
        None => (before.split_whitespace().count(), prompt.split_whitespace().count()),
    };
    let symptom = match defect.shape {
        Shape::Salad | Shape::BrokenEncoding => Some(Symptom::Gibberish),
        Shape::Loop | Shape::Stutter | Shape::Flood | Shape::SpecialTokens => {
            Some(Symptom::Repetition)
        }
        Shape::Empty => Some(Symptom::Empty),
        Shape::Unlikely => {
            output.scores.as_ref().filter(|s| s.is_salad(defect)).map(|_| Symptom::Gibberish)
        }
    };
    Row {
        batch,
        slot,
        prompt: prompt.chars().take(CHARS_OF_PROMPT).collect(),
        step,
        position: prompt_len + step,
        symptom,
        line: output.text.line,
        onset_char,
        detail: defect.detail.clone(),
        before: before.chars().skip(onset_char.saturating_sub(CHARS_BEFORE)).collect(),
        after: after.chars().take(CHARS_AFTER).collect(),
    }
}

fn summary(shape: Shape, rows: &[Row], file: &str) -> String {
    let slots: BTreeSet<usize> = rows.iter().map(|row| row.slot).collect();
    let place = match words::runs(&slots) {
        runs if runs.len() > SLOT_RUNS_NAMED => words::count(slots.len(), "slot"),
        runs => format!("slot{} {}", if slots.len() == 1 { "" } else { "s" }, words::list(runs)),
    };
    let what = match shape {
        Shape::Salad => "Salad",
        Shape::BrokenEncoding => "A broken encoding",
        Shape::Loop => "A loop",
        Shape::Stutter => "A stutter",
        Shape::Flood => "A flood of one character",
        Shape::SpecialTokens => "A flood of special tokens",
        Shape::Empty => "No output",
        Shape::Unlikely => "Text that the model would not say",
    };
    format!("{what} in {place} of {file}")
}

fn advice(shape: Shape, has_model: bool) -> &'static str {
    match shape {
        Shape::Loop if !has_model => "healthy models loop too: add --model to tell",
        Shape::BrokenEncoding => {
            "see whether tokens are decoded one at a time, and how the text was saved"
        }
        Shape::Flood | Shape::SpecialTokens | Shape::Empty => {
            "look for NaN logits, which often pick token 0: give a capture to `logitdiff check`"
        }
        Shape::Unlikely => {
            "if the outputs were sampled, add --temperature; else find the cause with `logitdiff run`"
        }
        _ => "find the cause with `logitdiff run`, or give a capture to `logitdiff check`",
    }
}
