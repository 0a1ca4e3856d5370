//! Files of other tools in which the tokens were forced, not picked.

use super::fields::{Fields, check_size};
use super::layout::argmax_grid;
use super::logits::{Logits, best};
use super::rows::Prompt;
use super::{Capture, Draft, Reading, another_vocabulary, precision};
use crate::data::{Dtype, Pass, Row, Sampling, ScoreSource, Scores, Trace};
use crate::support::{Error, Result, container::llama_cpp::LogitsFile, interrupt};

fn forced(row: Row, fed: Vec<u32>) -> Row {
    Row { pass: Pass::Forced, forced: Some(fed), sampling: Sampling::GREEDY, ..row }
}

/// For each prompt, a vllm-neuron golden has the logits of an f32 run, and of a run in the device's
/// dtype that was fed the f32 run's tokens. The latter run is judged.
pub fn vllm_neuron(fields: &Fields, reading: &mut Reading) -> Result<Option<Draft>> {
    let (Some(input_ids), Some(teacher)) =
        (fields.find(&["input_ids"])?, fields.find(&["fp32_logits"])?)
    else {
        return Ok(None);
    };
    let name = reading.options.logits.as_deref().unwrap_or("dtype_logits");
    let judged = fields
        .find(&[name])?
        .ok_or_else(|| fields.missing(&format!("`{name}`"), "give --logits one of these"))?;
    let input_ids = input_ids.grid()?;
    let batch = input_ids.len();
    let teacher = Logits::new(teacher, reading.vocabulary)?;
    let logits = Logits::new(judged, reading.vocabulary)?;
    let fits = |logits: &Logits| logits.fits(logits.axes, batch);
    if !fits(&teacher) || !fits(&logits) || (0..batch).any(|r| teacher.steps(r) != logits.steps(r))
    {
        return Err(Error::input(
            format!(
                "`fp32_logits` and `{name}` do not both have the same steps of {batch} prompts"
            ),
            "give a golden.pt as vllm-neuron wrote it",
        ));
    }
    reading.note(format!("this is a vllm-neuron golden: judging its `{name}`"));
    let ids = |row: &Vec<i64>| row.iter().map(|&id| id as u32).collect();
    let (fed, picked) = (argmax_grid(&teacher, batch)?, argmax_grid(&logits, batch)?);
    let row = |slot: usize| {
        let prompt = Prompt::plain(&input_ids[slot], slot, reading.vocabulary)?;
        Ok(forced(prompt.into_row(slot, batch, ids(&picked[slot]), reading), ids(&fed[slot])))
    };
    Ok(Some(Draft { rows: (0..batch).map(row).collect::<Result<_>>()?, logits: Some(logits) }))
}

/// Each chunk of the text is a row, whose first half is the prompt.
pub fn llama_cpp(file: LogitsFile, mut reading: Reading) -> Result<Capture> {
    let vocabulary = reading.vocabulary;
    if file.vocabulary != vocabulary.size {
        let evidence = format!("it has {} values a step", file.vocabulary);
        return Err(another_vocabulary(evidence, vocabulary));
    }
    let batch = file.tokens.shape()[0];
    check_size(batch, batch * file.tokens.shape()[1])?;
    let row = |slot: usize| {
        let mut text = Prompt::plain(&file.tokens.select(0, slot).integers()?, slot, vocabulary)?;
        // llama.cpp evaluates each chunk with this token first, yet stores the original.
        text.tokens[0] = vocabulary.start_of_text.unwrap_or(text.tokens[0]);
        let fed = text.tokens.split_off(file.prompt_len);
        let pick = |step| {
            interrupt::check()?;
            let best =
                file.step(slot, step)?.into_iter().reduce(|a, b| if b.1 > a.1 { b } else { a });
            Ok(best.map_or(0, |(id, _)| id))
        };
        let picked = (0..file.steps).map(pick).collect::<Result<_>>()?;
        Ok(forced(text.into_row(slot, batch, picked, &reading), fed))
    };
    let rows = (0..batch).map(row).collect::<Result<_>>()?;
    let dtype = match reading.options.dtype {
        Some(claimed) => precision::at_least(Dtype::F16, claimed, &mut reading),
        None => {
            reading.note("this is llama.cpp's logits file: judging as f16; --dtype says otherwise");
            Dtype::F16
        }
    };
    Ok(reading.finish(Trace { rows, scores: Box::new(file) }, dtype))
}

impl ScoreSource for LogitsFile {
    fn read(&self, row: usize, step: usize) -> Result<Scores> {
        self.step(row, step).map(best)
    }
}
