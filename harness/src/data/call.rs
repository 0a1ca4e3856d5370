//! What a server was asked for a row, beyond its prompt, and what it said of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::api::Conversation;

/// Messages for a server to make a prompt of.
pub struct Chat {
    pub conversation: Conversation,
    pub stop: Vec<String>,
}

/// The default describes a row that a device was taken through step by step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Call {
    /// Where the request starts in a log, from 1.
    pub line: Option<usize>,
    /// The id that the gateway or the server gave the request.
    pub id: Option<String>,
    pub picks: Picks,
    /// The row must end at any of these tokens,
    pub stop_tokens: Vec<u32>,
    /// and where its text reaches any of these.
    pub stop_strings: Vec<String>,
    /// The server ended the row at a stop string, or the client cut it off. So no step is missing,
    /// and its text may end before its tokens do.
    pub was_cut: bool,
    /// It was the server that would not send the rest, so those steps are still owed.
    pub was_withheld: bool,
    /// The text of the same request when it was streamed, if that is another.
    pub streamed_text: Option<String>,
    /// Set where the server was sent messages, and made the prompt itself.
    pub chat: Option<ChatPrompt>,
}

/// How far a row's `sampling` describes the way in which its tokens were picked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Picks {
    #[default]
    Modelled,
    /// More of the least likely tokens may have been ruled out, so only too wild a pick is wrong.
    Narrowed,
    Unknown,
}

/// A server's prompt, against the model's own rendering of the same messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ChatPrompt {
    Same,
    /// The server showed no ids, and no count that differs.
    Unseen,
    Differs(PromptDifference),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PromptDifference {
    /// The server's text was right, and it made the wrong tokens of it.
    pub in_tokenizer: bool,
    /// Where and how the two differ, in a sentence.
    pub detail: String,
}

impl Call {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn prompt_difference(&self) -> Option<&PromptDifference> {
        if let Some(ChatPrompt::Differs(difference)) = &self.chat { Some(difference) } else { None }
    }

    /// "line 17 (chatcmpl-9)", for a row of a log.
    pub fn place(line: usize, id: Option<&str>) -> String {
        id.map_or_else(|| format!("line {line}"), |id| format!("line {line} ({id})"))
    }
}
