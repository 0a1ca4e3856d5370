//! Which tokens can come next in a text, given what servers do to a text as they decode it.

use std::collections::HashSet;

use crate::model::{LOSE_THEIR_SPACE, Tokenizer};

pub struct Vocabulary {
    /// By id.
    bytes: Vec<Vec<u8>>,
    special: HashSet<u32>,
    spellings: HashSet<Vec<u8>>,
    longest: usize,
}

/// How far some tokens have come through a text.
#[derive(Clone, Default)]
pub struct Cursor {
    /// In bytes, after the last whole character.
    pub offset: usize,
    /// The start of a character, which the next token completes or makes invalid.
    partial: Vec<u8>,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, size: usize) -> Self {
        let bytes = (0..size as u32).map(|id| tokenizer.bytes(id)).collect();
        Self::from_bytes(bytes, tokenizer.special_ids())
    }

    pub fn from_bytes(bytes: Vec<Vec<u8>>, special: Vec<u32>) -> Self {
        let longest = bytes.iter().map(Vec::len).max().unwrap_or(0);
        let (spellings, special) = (bytes.iter().cloned().collect(), special.into_iter().collect());
        Self { bytes, special, spellings, longest }
    }

    /// For each offset, the fewest tokens that spell the rest of `text`.
    pub fn fewest_tokens(&self, text: &[u8]) -> Vec<usize> {
        let mut fewest = vec![0; text.len() + 1];
        for start in (0..text.len()).rev() {
            let ends = start + 1..=text.len().min(start + self.longest);
            let ends = ends.filter(|&end| self.spellings.contains(&text[start..end]));
            fewest[start] = 1 + ends.map(|end| fewest[end]).min().unwrap_or(fewest[start + 1]);
        }
        fewest
    }

    /// The cursor after token `id`, if a server could have shown that token as what comes next.
    pub fn advance(&self, cursor: &Cursor, id: u32, text: &[u8]) -> Option<Cursor> {
        let bytes = self.bytes.get(id as usize)?;
        let trimmed = bytes.trim_ascii_start();
        let may_be_trimmed = || {
            cursor.offset == 0
                || bytes.starts_with(b" ")
                    && LOSE_THEIR_SPACE.iter().any(|mark| mark.as_bytes() == trimmed)
        };
        (cursor.after(bytes, text))
            .or_else(|| may_be_trimmed().then(|| cursor.after(trimmed, text))?)
            .or_else(|| self.special.contains(&id).then(|| cursor.clone()))
    }
}

impl Cursor {
    /// Servers replace invalid UTF-8 in different ways, or drop it. So `text` has had every
    /// U+FFFD taken out, and invalid bytes match nothing.
    fn after(&self, bytes: &[u8], text: &[u8]) -> Option<Self> {
        let joined = (!self.partial.is_empty()).then(|| [&self.partial, bytes].concat());
        let (mut rest, mut partial) = (&text[self.offset..], &[][..]);
        for chunk in joined.as_deref().unwrap_or(bytes).utf8_chunks() {
            for piece in chunk.valid().split(char::REPLACEMENT_CHARACTER) {
                rest = rest.strip_prefix(piece.as_bytes())?;
            }
            partial = chunk.invalid();
        }
        Some(Self { offset: text.len() - rest.len(), partial: partial.to_vec() })
    }

    /// The offset, with a partial character if it is the text's next one.
    pub fn reach(&self, text: &[u8]) -> usize {
        let is_next = text[self.offset..].starts_with(&self.partial);
        self.offset + if is_next { self.partial.len() } else { 0 }
    }
}
