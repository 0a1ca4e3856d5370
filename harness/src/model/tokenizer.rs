//! Text to token ids and back, through the model's `tokenizer.json`.

use std::path::Path;

use jiff::civil::Date;

use super::chat::{FIXED_DAY, Template};
use crate::data::Message;
use crate::data::api::Conversation;
use crate::support::{Error, Result, escape};

/// transformers can drop the space before these when it decodes.
pub const LOSE_THEIR_SPACE: [&str; 10] = [".", ",", "?", "!", "'", "n't", "'m", "'s", "'ve", "'re"];

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<Template>,
    /// A GGUF file's name for a way to split text that we lack. Ids can then only be decoded.
    unknown_splitting: Option<String>,
}

impl Tokenizer {
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join("tokenizer.json");
        if !path.exists() {
            return Ok(None);
        }
        let damaged = |e| {
            Error::input(
                format!("{} is cut short or damaged: {e}", path.display()),
                "delete it, and download or copy it again",
            )
        };
        let bytes = std::fs::read(&path).map_err(|e| Error::file("read", &path, &e))?;
        let json = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
        let mut inner = tokenizers::Tokenizer::from_bytes(json).map_err(damaged)?;
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;
        Ok(Some(Self::new(inner, Template::read(dir)?, None)))
    }

    pub(super) fn new(
        inner: tokenizers::Tokenizer,
        template: Option<Template>,
        unknown_splitting: Option<String>,
    ) -> Self {
        Self { inner, template, unknown_splitting }
    }

    /// Keeps its own if there is no other.
    pub(super) fn with_template(self, template: Option<Template>) -> Self {
        Self { template: template.or(self.template), ..self }
    }

    fn encoder(&self) -> Result<&tokenizers::Tokenizer> {
        let Some(name) = &self.unknown_splitting else { return Ok(&self.inner) };
        Err(Error::input(
            format!("the GGUF file splits text by the rules {name:?}, which logitdiff lacks"),
            "put the model's tokenizer.json beside the file, or give token ids",
        ))
    }

    pub fn inner(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }

    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let encoding = self.encoder()?.encode_fast(text, add_special).map_err(|e| {
            Error::input(format!("cannot tokenise a prompt: {e}"), "give it as token ids")
        })?;
        Ok(encoding.get_ids().to_vec())
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Each token's id, and the character at which it starts. Adds no special tokens.
    pub fn encode_with_starts(&self, text: &str) -> Result<Vec<(u32, usize)>> {
        let encoding = self.encoder()?.encode_char_offsets(text, false).map_err(|e| {
            Error::input(format!("cannot tokenise a text: {e}"), "scan it without --model")
        })?;
        let starts = encoding.get_offsets().iter().map(|offsets| offsets.0);
        Ok(encoding.get_ids().iter().copied().zip(starts).collect())
    }

    /// A conversation in the model's own template, up to where the assistant starts to answer.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let messages = messages.iter().map(|message| serde_json::json!(message)).collect();
        let conversation = Conversation { messages, ..Conversation::default() };
        self.encode(&self.render_readings(&conversation, None)?[0], false)
    }

    /// The texts that healthy servers make of a conversation on `day`, the usual one first.
    pub fn render_readings(
        &self,
        conversation: &Conversation,
        day: Option<Date>,
    ) -> Result<Vec<String>> {
        let template = self.template.as_ref().ok_or_else(|| {
            Error::input(
                "a prompt is a list of chat messages, but the model has no chat template",
                "use an instruction-tuned model, or give the prompt as plain text",
            )
        })?;
        let render = |reading: &Conversation| template.render(reading, day.unwrap_or(FIXED_DAY));
        let readings = conversation.readings();
        let mut texts = Vec::from_iter(readings.iter().flat_map(render));
        texts.dedup();
        if texts.is_empty() { render(&readings[0]).map(|text| vec![text]) } else { Ok(texts) }
    }

    pub fn template_mentions(&self, variable: &str) -> bool {
        self.template.as_ref().is_some_and(|template| template.mentions(variable))
    }

    /// A special token, or one such as `<think>` that is added to the vocabulary in the same way.
    pub fn is_added(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    pub fn special_ids(&self) -> Vec<u32> {
        let added = self.inner.get_added_tokens_decoder();
        added.into_iter().filter(|(_, token)| token.special).map(|(id, _)| id).collect()
    }

    /// A token's text in mid-sentence: alone, it may lose its leading space.
    pub fn piece(&self, id: u32) -> String {
        let alone = self.decode(&[id]);
        self.decode(&[id, id]).strip_prefix(&alone).map(str::to_owned).unwrap_or(alone)
    }

    /// As [`Self::piece`], also for a token that holds only part of a character.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        if !self.decode(&[id]).contains(char::REPLACEMENT_CHARACTER) {
            return self.piece(id).into_bytes();
        }
        fragment_bytes(&self.inner.id_to_token(id).unwrap_or_default())
    }

    /// As [`Self::decode`], but what is only part of a character shows as its bytes.
    pub fn decode_for_display(&self, ids: &[u32]) -> String {
        match self.decode(ids) {
            text if !text.contains(char::REPLACEMENT_CHARACTER) => text,
            _ => escape::bytes(&ids.iter().flat_map(|&id| self.bytes(id)).collect::<Vec<_>>()),
        }
    }

    /// Keeps special tokens, and skips ids that the tokenizer does not have.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }
}

/// The bytes of a token that holds part of a character, from its name in the vocabulary.
pub fn fragment_bytes(name: &str) -> Vec<u8> {
    let hex = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    if let Some(byte) = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        return vec![byte];
    }
    // Byte-level BPE names the bytes that do not print by the characters from U+0100 on.
    let moved = || (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    let byte = |c: char| u8::try_from(c).ok().or_else(|| moved().nth(c as usize - 0x100));
    name.chars().filter_map(byte).collect()
}
