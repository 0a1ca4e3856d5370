//! Prompts, as users give them and as token ids.

use serde::{Deserialize, Serialize};

use crate::support::{Error, Result};

/// Exactly one of `text`, `ids`, `messages` and `passage` is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompt {
    pub name: String,
    pub text: Option<String>,
    /// Sends `text` as a user's message, if the model has a chat template.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub chat: bool,
    pub ids: Option<Vec<u32>>,
    pub messages: Option<Vec<Message>>,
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
    /// How many of the first ids are the tokenizer's own start marks.
    pub marks: usize,
}

impl Tokenised {
    /// A second turn: this prompt, `steps` tokens of output, and then `next`.
    pub fn then(&self, steps: usize, next: &Self) -> Self {
        let output = self.forced.iter().take(steps);
        let ids = self.ids.iter().chain(output).chain(&next.ids[next.marks..]).copied().collect();
        let name = format!("{}, then {}", self.name, next.name);
        Self { name, ids, forced: next.forced.clone(), marks: self.marks }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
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

    pub fn refusal(&self, problem: &str, remedy: &str) -> Error {
        Error::input(format!("the prompt {:?} {problem}", self.name), remedy)
    }
}
