//! Prompts, as users give them and as token ids.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::data::api::Conversation;
use crate::support::{Error, Result};

/// Exactly one of `text`, `ids`, `messages` and `passage` is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompt {
    pub name: String,
    pub text: Option<String>,
    /// Sends `text` as a user's message, if the model has a chat template. With `messages`, sends
    /// only the last question if the template has no place for the rest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub chat: bool,
    pub ids: Option<Vec<u32>>,
    pub messages: Option<Vec<Message>>,
    /// With `messages`. Each is JSON, since the order of its keys shows in the prompt.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<String>,
    /// The number of an endless built-in text. The prompt is its start, and is forced along it.
    pub passage: Option<u64>,
    /// Cuts the prompt to this many tokens, or puts prose before it to reach that many.
    pub length: Option<usize>,
    /// What the forced pass feeds after the prompt, before going on with built-in prose.
    pub forced_ids: Option<Vec<u32>>,
    /// Takes the place of the prompt's middle token.
    pub special: Option<Special>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Special {
    EndOfText,
    Pad,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tokenised {
    pub name: String,
    pub ids: Vec<u32>,
    /// As long as the longest workload that uses the prompt.
    pub forced: Vec<u32>,
    /// What the chat endpoint is sent.
    pub conversation: Conversation,
    /// How many of the first ids are the tokenizer's own start marks.
    pub marks: usize,
}

impl Tokenised {
    /// A second turn: this prompt, `steps` tokens of output, and then `next`.
    pub fn then(&self, steps: usize, next: &Self) -> Self {
        let output = self.forced.iter().take(steps);
        let ids = self.ids.iter().chain(output).chain(&next.ids[next.marks..]).copied().collect();
        let name = format!("{}, then {}", self.name, next.name);
        Self { name, ids, forced: next.forced.clone(), ..self.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Such as `tool_calls`.
    #[serde(flatten, deserialize_with = "without_nulls")]
    pub more: Map<String, Value>,
}

impl Message {
    pub fn of_user(content: &str) -> Self {
        Self { role: "user".into(), content: content.into(), more: Map::new() }
    }
}

/// A scenario is saved as TOML, which has none.
fn without_nulls<'de, D: Deserializer<'de>>(given: D) -> Result<Map<String, Value>, D::Error> {
    Ok(Map::deserialize(given)?.into_iter().filter(|(_, value)| !value.is_null()).collect())
}

pub fn name_the_unnamed(prompts: &mut [Prompt]) {
    for (index, prompt) in prompts.iter_mut().enumerate().filter(|(_, p)| p.name.is_empty()) {
        prompt.name = format!("prompt-{index}");
    }
}

impl Prompt {
    pub(super) fn validate(&self) -> Result<()> {
        let sizes = [
            self.text.as_ref().map(String::len),
            self.ids.as_ref().map(Vec::len),
            self.messages.as_ref().map(Vec::len),
            self.passage.map(|_| self.length.unwrap_or(0)),
        ];
        match sizes.into_iter().flatten().collect::<Vec<_>>()[..] {
            [size] if size > 0 && self.length != Some(0) => Ok(()),
            [_] if self.passage.is_some() => Err(self.refusal("is empty", "give it a `length`")),
            [_] => Err(self.refusal("is empty", "give it at least one token, or remove it")),
            _ => Err(self.refusal(
                "does not have exactly one of `text`, `ids`, `messages` and `passage`",
                "give it one of the four",
            )),
        }
    }

    /// Its text as a user's message, or its messages and tools.
    pub fn conversation(&self) -> Result<Conversation> {
        let asked = self.text.as_deref().map(Message::of_user);
        let messages = self.messages.iter().flatten().chain(&asked).map(|it| json!(it)).collect();
        let tools =
            self.tools.iter().map(|tool| serde_json::from_str(tool)).collect::<Result<_, _>>();
        let tools = tools.map_err(|e| {
            self.refusal(&format!("has a tool that is not JSON: {e}"), "correct it")
        })?;
        Ok(Conversation { messages, tools, ..Conversation::default() })
    }

    pub fn refusal(&self, problem: &str, remedy: &str) -> Error {
        Error::input(format!("the prompt {:?} {problem}", self.name), remedy)
    }
}
