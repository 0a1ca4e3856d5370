//! What a client asked for.

use serde_json::{Map, Value};

use super::conversation::Conversation;
use super::json::{self, ids, is_filled, items, one_or_many, under};

const PROMPTS: [&str; 6] =
    ["prompt_token_ids", "prompt_ids", "input_ids", "prompt", "messages", "inputs"];
/// Where APIs and their clients keep settings, besides at the top.
const GROUPS: [&str; 4] = ["extra_body", "options", "sampling_params", "parameters"];
/// A longer list is not a setting, but tokens or logprobs on the same line.
const LONGEST_SETTING: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Ids(Vec<u32>),
    Text(String),
    Chat(Conversation),
    Unreadable,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// One, or a batch.
    pub inputs: Vec<Input>,
    /// The request was saved apart from its reply, so a missing setting means the server's default.
    pub is_whole: bool,
    pub settings: Map<String, Value>,
}

impl Request {
    pub fn read(json: &Value, is_whole: bool) -> Self {
        // SGLang's own endpoint calls the prompt `text`, which on a bare line is the output.
        let text = if is_whole { &json["text"] } else { &Value::Null };
        let prompt = json::first([under(json, &PROMPTS), text]);
        let input = |prompt: &Value| match prompt {
            Value::String(text) => Input::Text(text.clone()),
            Value::Array(messages) if prompt[0]["role"].is_string() => {
                Input::Chat(Conversation::of_request(messages, json))
            }
            _ => ids(prompt).map_or(Input::Unreadable, Input::Ids),
        };
        let is_batch = !items(prompt).is_empty()
            && ids(prompt).is_none_or(|ids| ids.len() == 1)
            && items(prompt).iter().all(|item| item.is_string() || item.is_array());
        let inputs = match prompt {
            Value::Null => Vec::new(),
            _ if is_batch => items(prompt).iter().map(input).collect(),
            _ => vec![input(prompt)],
        };
        let groups = [json].into_iter().chain(GROUPS.map(|key| &json[key]));
        let settings = groups.filter_map(Value::as_object).flatten().filter(|(key, value)| {
            let is_bulk = PROMPTS.contains(&key.as_str())
                || !is_whole && ["response", "reply", "choices", "outputs"].contains(&key.as_str());
            !value.is_null() && !is_bulk
        });
        let shortened = |value: &Value| match value {
            Value::Array(list) => list[..list.len().min(LONGEST_SETTING)].into(),
            other => other.clone(),
        };
        let setting = |(key, value): (&String, &Value)| {
            let quoted = json::number(value).filter(|_| value.is_string() && key != "stop");
            (key.clone(), quoted.map_or_else(|| shortened(value), Value::from))
        };
        let settings = settings.map(setting).collect();
        Self { inputs, is_whole, settings }
    }

    pub fn get(&self, key: &str) -> &Value {
        self.settings.get(key).unwrap_or(&Value::Null)
    }

    /// The names of the settings that hold anything.
    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.settings.iter().filter(|(_, value)| is_filled(value)).map(|(key, _)| key.as_str())
    }

    /// The prompt of a completion. In a batch, each prompt has `n` consecutive completions.
    pub fn input(&self, choice: usize) -> Option<&Input> {
        match &self.inputs[..] {
            [only] => Some(only),
            batch => batch.get(choice / json::count(self.get("n")).unwrap_or(1).max(1)),
        }
    }

    pub fn stop_strings(&self) -> Vec<String> {
        let given = one_or_many(json::first(["stop", "stop_sequences"].map(|key| self.get(key))));
        given.iter().filter_map(Value::as_str).filter(|it| !it.is_empty()).map(Into::into).collect()
    }

    pub fn stop_tokens(&self, end_of_text: &[u32]) -> Vec<u32> {
        let ends = end_of_text.iter().copied().filter(|_| self.get("ignore_eos") != true);
        ends.chain(ids(self.get("stop_token_ids")).unwrap_or_default()).collect()
    }
}
