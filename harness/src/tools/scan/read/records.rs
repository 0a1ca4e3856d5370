//! Picks the outputs out of parsed values, by the names that servers and libraries give them.

use std::collections::HashMap;
use std::sync::Arc;

use super::literal::Value;
use super::{Text, is_prose};

/// The likeliest first.
pub const OUTPUT_KEYS: [&str; 28] = [
    "choices",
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
    "delta",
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
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
const NOT_OUTPUTS: [&str; 6] = ["request", "error", "logprobs", "usage", "tools", "tool_calls"];

#[derive(Default)]
pub struct Collector {
    pub texts: Vec<Text>,
    /// The texts that a stream is still adding to, by its id and the choice's index.
    open: HashMap<(String, usize), usize>,
}

/// What the values around an output say about it.
#[derive(Clone, Copy, Default)]
struct Context<'a> {
    prompt: Option<&'a str>,
    slot: Option<usize>,
    id: &'a str,
    index: usize,
    is_piece: bool,
    /// Whether a string here is an output.
    is_output: bool,
}

impl Collector {
    /// Takes the strings under known names, and those of a bare list if `takes_lists`.
    pub fn add(&mut self, value: &Value, is_streamed: bool, takes_lists: bool) {
        self.visit(
            value,
            Context { is_piece: is_streamed, is_output: takes_lists, ..Context::default() },
        );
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
            Value::Text { text, line } if context.is_output => self.push(text, *line, context),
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
        let text_of = |keys: &[&str]| keys.iter().find_map(|key| record.get(key)?.as_str());
        let context = Context {
            prompt: text_of(&PROMPT_KEYS).or(outer.prompt),
            slot: SLOT_KEYS.iter().find_map(|key| record.get(key)?.as_index()).or(outer.slot),
            id: text_of(&["id"]).unwrap_or(outer.id),
            index: record.get("index").and_then(Value::as_index).unwrap_or(outer.index),
            is_piece: outer.is_piece
                || record.get("delta").is_some()
                || record.get("done").is_some(),
            is_output: true,
        };
        let mut named = OUTPUT_KEYS.iter().filter_map(|key| record.get(key));
        let has_text =
            named.clone().any(|value| value.as_str().is_some_and(|text| !text.is_empty()));
        let reasoning = REASONING_KEYS
            .iter()
            .filter_map(|key| record.get(key))
            .find(|value| value.as_str().is_some_and(|text| !text.is_empty()));
        let calls_tools =
            matches!(record.get("tool_calls"), Some(Value::List(calls)) if !calls.is_empty());
        let before = self.texts.len();
        if let Some(Value::Text { text: thought, line }) = reasoning {
            let answer = text_of(&OUTPUT_KEYS).filter(|_| has_text);
            let whole = answer.map_or(thought.clone(), |answer| format!("{thought}\n{answer}"));
            self.push(&whole, *line, context);
        } else if has_text || !calls_tools {
            let is_taken = named.clone().any(|value| {
                self.visit(value, context);
                self.texts.len() > before || (context.is_piece && !matches!(value, Value::Bare(_)))
            });
            if !is_taken {
                others(entries)
                    .for_each(|value| self.visit(value, Context { is_output: false, ..context }));
            }
            if !is_taken && self.texts.len() == before && named.any(Value::is_null) {
                self.push("", self.last_line(), context);
            }
        }
        let is_true = |key| matches!(record.get(key), Some(Value::Bare("true" | "True")));
        if text_of(&["finish_reason"]).is_some() || is_true("done") || is_true("stop") {
            self.open.remove(&(context.id.to_owned(), context.index));
        }
    }

    fn last_line(&self) -> usize {
        self.texts.last().map_or(0, |text| text.line)
    }

    fn push(&mut self, text: &str, line: usize, context: Context) {
        if context.is_piece {
            let stream = (context.id.chars().take(80).collect(), context.index);
            let at = *self.open.entry(stream).or_insert(self.texts.len());
            if let Some(begun) = self.texts.get_mut(at) {
                return begun.text.push_str(text);
            }
        }
        // One prompt may serve any number of outputs.
        let last = self.texts.last().and_then(|text| text.prompt.clone());
        let shared = |prompt: &str| {
            last.filter(|last| **last == *prompt).unwrap_or_else(|| Arc::from(prompt))
        };
        let prompt = context.prompt.map(shared);
        self.texts.push(Text { text: text.to_owned(), prompt, slot: context.slot, line });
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
