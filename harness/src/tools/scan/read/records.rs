//! Picks the outputs out of parsed values, by the names that servers and libraries give them.

use std::iter::repeat;
use std::sync::Arc;

use super::literal::Value;
use super::{Text, is_prose};
use crate::data::api::{self, Ending, Reply, SERVER_KEYS, Streams};

/// The likeliest first.
pub const OUTPUT_KEYS: [&str; 26] = [
    "candidates",
    "generated_text",
    "text",
    "output_text",
    "text_output",
    "completion",
    "output",
    "response",
    "generation",
    "generated",
    "content",
    "parts",
    "outputs",
    "completions",
    "responses",
    "generations",
    "generated_texts",
    "texts",
    "model_output",
    "prediction",
    "predictions",
    "resps",
    "decoded",
    "answer",
    "result",
    "results",
];
pub const PROMPT_KEYS: [&str; 8] =
    ["prompt", "prompts", "input", "inputs", "input_text", "question", "instruction", "query"];
pub const SLOT_KEYS: [&str; 3] = ["slot", "row", "user"];
const NOT_OUTPUTS: [&str; 6] = ["request", "error", "logprobs", "usage", "tools", "tool_calls"];

#[derive(Default)]
pub struct Collector {
    pub texts: Vec<Text>,
    streams: Streams,
    /// Outputs and parts of outputs so far.
    taken: usize,
}

/// What the values around an output say about it.
#[derive(Clone, Copy, Default)]
struct Context<'a> {
    prompt: Option<&'a str>,
    slot: Option<usize>,
    is_streamed: bool,
    /// Whether a string here is an output.
    is_output: bool,
}

impl Collector {
    /// Takes the strings under known names, and those of a bare list if `takes_lists`.
    pub fn add(&mut self, value: &Value, is_streamed: bool, takes_lists: bool) {
        self.visit(value, Context { is_streamed, is_output: takes_lists, ..Context::default() });
    }

    /// Takes every string that reads as text, whatever its name.
    pub fn add_prose(&mut self, value: &Value) {
        match value {
            Value::Text { text, line } if is_prose(text) => {
                self.push(text, *line, Context::default())
            }
            Value::List(items) => items.iter().for_each(|item| self.add_prose(item)),
            Value::Map(entries) => others(entries).for_each(|value| self.add_prose(value)),
            _ => {}
        }
    }

    fn visit<'a>(&mut self, value: &'a Value, context: Context<'a>) {
        match value {
            Value::Text { text, line } if context.is_output => match api::replies_in_text(text) {
                Some(replies) => replies.into_iter().for_each(|it| self.reply(it, *line, context)),
                None => self.push(text, *line, context),
            },
            Value::List(items) if items.first().is_some_and(is_asking) => self.chat(items, context),
            Value::List(items) => {
                for item in items {
                    match item.is_null() && context.is_output {
                        true => self.push("", self.last_line(), context),
                        false => self.visit(item, context),
                    }
                }
            }
            Value::Map(entries) if !is_asking(value) => self.record(value, entries, context),
            _ => {}
        }
    }

    fn chat<'a>(&mut self, messages: &'a [Value], mut context: Context<'a>) {
        for message in messages {
            match is_asking(message) {
                true => context.prompt = message.get("content").and_then(Value::as_str),
                false => self.visit(message, context),
            }
        }
    }

    fn record<'a>(
        &mut self,
        record: &'a Value,
        entries: &'a [(String, Value)],
        outer: Context<'a>,
    ) {
        let context = Context {
            prompt: PROMPT_KEYS.iter().find_map(|key| record.get(key)?.as_str()).or(outer.prompt),
            slot: SLOT_KEYS.iter().find_map(|key| record.get(key)?.as_index()).or(outer.slot),
            is_output: true,
            ..outer
        };
        let is_from_server = SERVER_KEYS.iter().any(|key| record.get(key).is_some());
        let pieces = if is_from_server { api::pieces(&record.to_json()) } else { Vec::new() };
        if !pieces.is_empty() {
            let choices = record.get("choices").map_or(&[][..], Value::items).iter();
            for (piece, source) in pieces.into_iter().zip(choices.chain(repeat(record))) {
                let line = source.line_of(&piece.text).unwrap_or(self.last_line());
                self.reply(piece, line, context);
            }
            return;
        }
        // OpenAI's Responses API ends a stream with events that repeat all of it.
        let event = record.get("type").and_then(Value::as_str).unwrap_or_default();
        if event.ends_with(".done") || event.ends_with(".completed") && context.is_streamed {
            return;
        }
        let mut named = OUTPUT_KEYS.iter().filter_map(|key| record.get(key));
        let before = self.taken;
        let is_taken = named.clone().any(|value| {
            self.visit(value, context);
            self.taken > before
        });
        if !is_taken {
            others(entries)
                .for_each(|value| self.visit(value, Context { is_output: false, ..context }));
        }
        if self.taken == before && named.any(Value::is_null) {
            self.push("", self.last_line(), context);
        }
    }

    fn last_line(&self) -> usize {
        self.texts.last().map_or(0, |text| text.line)
    }

    fn push(&mut self, text: &str, line: usize, context: Context) {
        self.reply(Reply::of_text(text), line, context);
    }

    fn reply(&mut self, mut piece: Reply, line: usize, context: Context) {
        let gap = if piece.reasoning.is_empty() || piece.text.is_empty() { "" } else { "\n" };
        piece.text = [&piece.reasoning, gap, &piece.text].concat();
        piece.is_streamed |= context.is_streamed;
        // A call of a tool is no empty output, nor is a chunk that only opens or counts a stream.
        let is_frame = piece.calls_tools || piece.is_streamed && piece.ending == Ending::Unstated;
        self.taken += 1;
        if is_frame && piece.text.is_empty() {
            return;
        }
        let at = self.streams.place(&piece, self.texts.len());
        if let Some(begun) = self.texts.get_mut(at) {
            begun.text.truncate(if piece.is_cumulative { 0 } else { usize::MAX });
            return begun.text.push_str(&piece.text);
        }
        // One prompt may serve any number of outputs.
        let last = self.texts.last().and_then(|text| text.prompt.clone());
        let shared = |prompt: &str| {
            last.filter(|last| **last == *prompt).unwrap_or_else(|| Arc::from(prompt))
        };
        let prompt = context.prompt.map(shared);
        self.texts.push(Text { text: piece.text, prompt, slot: context.slot, line });
    }
}

/// A chat message that the model did not write.
fn is_asking(message: &Value) -> bool {
    let role = message.get("role").and_then(Value::as_str);
    matches!(role, Some("user" | "system" | "developer" | "tool"))
}

/// The values that are known to be neither prompts nor settings.
fn others<'a, 'b>(entries: &'a [(String, Value<'b>)]) -> impl Iterator<Item = &'a Value<'b>> {
    let is_known =
        |key: &str| PROMPT_KEYS.iter().chain(&NOT_OUTPUTS).any(|k| k.eq_ignore_ascii_case(key));
    entries.iter().filter(move |(key, _)| !is_known(key)).map(|(_, value)| value)
}
