//! Saved API replies, as JSON Lines: a row on each line.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::fields::MAX_ROWS;
use super::reading::Reading;
use super::reply_shapes::{self, Exchange};
use super::rows::Prompt;
use super::{Capture, precision};
use crate::data::{Message, Row, Sampling, ScoreSource, Scores, Trace};
use crate::device::openai::reply::{Logprobs, Reply};
use crate::device::openai::spelling::Spelling;
use crate::model::Tokenizer;
use crate::support::{Error, Result, input, words};

const LARGEST_FILE: u64 = 1 << 30;
/// In one line. Parsed, each takes about 100 bytes.
const MOST_VALUES: usize = 1 << 22;
/// More than any model's tokens average.
const BYTES_A_TOKEN: usize = 16;
const HOW_TO_SAVE: &str =
    "save one JSON object on each line, such as {\"request\": ..., \"response\": ...}";

struct Saved(Vec<Vec<Scores>>);

impl ScoreSource for Saved {
    fn read(&self, row: usize, step: usize) -> Result<Scores> {
        Ok(self.0[row].get(step).cloned().unwrap_or_default())
    }
}

/// Whether the file starts as a JSON object does, in UTF-8 or UTF-16.
pub fn is_json(path: &Path) -> bool {
    let mut head = Vec::new();
    let read = path.is_file().then(|| std::fs::File::open(path)?.take(64).read_to_end(&mut head));
    // A safetensors file starts with a length, which may look like a brace.
    let is_safetensors = matches!(head[..], [_, _, _, _, 0, 0, 0, 0, ..]);
    let mut visible = head.iter().filter(|byte| byte.is_ascii_graphic());
    read.is_some()
        && !is_safetensors
        && head.first() != Some(&0x80)
        && visible.next() == Some(&b'{')
}

pub fn read(path: &Path, mut reading: Reading) -> Result<Capture> {
    let text = input::read_text(path, LARGEST_FILE)?;
    let tokenizer = reading.vocabulary.tokenizer.ok_or_else(|| {
        Error::input(
            "replies cannot be read without the model's tokenizer.json",
            "add it to the model's folder",
        )
    })?;
    let spelling = Spelling::new(tokenizer.inner().clone());
    if let Some(line) = text.lines().position(|line| line.matches(',').nth(MOST_VALUES).is_some()) {
        let cause = format!("line {} is past the limit of {MOST_VALUES} values", line + 1);
        return Err(Error::input(cause, "leave it out"));
    }
    let (mut rows, mut scores, mut encoded) = (Vec::new(), Vec::new(), 0);
    for (index, line) in serde_json::Deserializer::from_str(&text).into_iter::<Value>().enumerate()
    {
        let line =
            line.map_err(|e| Error::input(format!("it is not JSON Lines: {e}"), HOW_TO_SAVE))?;
        if index == MAX_ROWS {
            return Err(Error::input(
                format!("it has more than {MAX_ROWS} replies"),
                "split the file",
            ));
        }
        let exchange = reply_shapes::exchange(&line);
        encoded += usize::from(exchange.prompt.is_some_and(|prompt| !prompt[0].is_number()));
        let (row, own) = row(index, exchange, (tokenizer, &spelling), &reading)
            .map_err(|error| error.within(format!("reply {}", index + 1)))?;
        rows.push(row);
        scores.push(own);
    }
    let batch = rows.len();
    rows.iter_mut().for_each(|row| row.batch = batch);
    if encoded > 0 {
        let prompts = words::count(encoded, "prompt");
        reading.note(format!("{prompts} had no token ids, so the server is taken to tokenise as the model's files say"));
    }
    let dtype = precision::choose(None, &[], &mut reading);
    Ok(reading.finish(Trace { rows, scores: Box::new(Saved(scores)) }, dtype))
}

fn row(
    index: usize,
    Exchange { prompt, settings, completion }: Exchange,
    (tokenizer, spelling): (&Tokenizer, &Spelling),
    reading: &Reading,
) -> Result<(Row, Vec<Scores>)> {
    let reply = completion.as_ref().and_then(Reply::parse);
    let reply = reply.ok_or_else(|| Error::input("it has neither tokens nor text", HOW_TO_SAVE))?;
    let (made, context) =
        (reply.made(reply.text.len() / BYTES_A_TOKEN), reading.vocabulary.context);
    if made > context {
        let cause = format!("it has {made} tokens, and the model's context only {context}");
        return Err(Error::input(cause, "leave it out"));
    }
    let ids: Vec<i64> = match (prompt, &reading.options.prompts) {
        (Some(prompt), _) => prompt_ids(prompt, tokenizer)?,
        (None, Some(given)) if index < given.len() => {
            given[index].iter().map(|&id| id.into()).collect()
        }
        _ => {
            return Err(Error::input(
                "it has no prompt",
                format!("give --prompts, or {HOW_TO_SAVE}"),
            ));
        }
    };
    let sampling = sampling(settings, reading.options.sampling)?;
    // Servers differ over whether log-probabilities come before the temperature or after it.
    let is_unscaled = sampling.temperature == 0.0 || sampling.temperature == 1.0;
    let outputs = spelling.outputs(&reply, reply.logprobs == Logprobs::Real && is_unscaled);
    let mut tokens: Vec<u32> = outputs.iter().filter_map(|output| output.token).collect();
    let (named, spelled) = (tokens.len(), tokenizer.encode(&reply.text, false)?.len());
    let text_only_from = reply.has_more_than(named, spelled).then_some(named);
    if text_only_from.is_some() {
        tokens.resize(reply.made(spelled).max(named + 1), 0);
    }
    if tokens.is_empty() {
        return Err(Error::input("it is empty", "leave empty replies out"));
    }
    let row = Prompt::plain(&ids, index, reading.vocabulary)?.into_row(index, 1, tokens, reading);
    let text = text_only_from.map(|_| reply.text);
    let row = Row { slot_known: false, sampling, text, text_only_from, ..row };
    Ok((row, outputs.into_iter().map(|output| output.scores).collect()))
}

fn prompt_ids(prompt: &Value, tokenizer: &Tokenizer) -> Result<Vec<i64>> {
    let ids = match (prompt.as_str(), Vec::<Message>::deserialize(prompt)) {
        (Some(text), _) => tokenizer.encode(text, true)?,
        (None, Ok(messages)) => tokenizer.encode_chat(&messages)?,
        (None, Err(_)) => {
            let cause = "its prompt is not a text, a list of ids, or chat messages of plain text";
            return Vec::deserialize(prompt).map_err(|_| Error::input(cause, HOW_TO_SAVE));
        }
    };
    Ok(ids.into_iter().map(i64::from).collect())
}

/// The request's own settings outrank the flags.
fn sampling(settings: &Value, flags: Sampling) -> Result<Sampling> {
    for (key, neutral) in
        [("repetition_penalty", 1.0), ("frequency_penalty", 0.0), ("presence_penalty", 0.0)]
    {
        if settings[key].as_f64().is_some_and(|value| value != neutral) {
            let cause =
                format!("its request sets {key}, so its tokens were picked from processed scores");
            return Err(Error::input(cause, "send the request again without it"));
        }
    }
    let number = |key: &str| settings[key].as_f64().map(|value| value as f32);
    let unstated = if settings["do_sample"] == true { 1.0 } else { flags.temperature };
    let sampling = Sampling {
        temperature: number("temperature").unwrap_or(unstated),
        top_k: number("top_k").map_or(flags.top_k, |count| count as usize),
        top_p: number("top_p").unwrap_or(flags.top_p),
        ..flags
    };
    sampling.validate().map(|()| sampling)
}
