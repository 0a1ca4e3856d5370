//! Token ids from the text that a server shows for them. A wrong guess would be blamed on the
//! server, so text that fits several tokens gives none.

use std::collections::HashMap;
use std::sync::OnceLock;

use tokenizers::Tokenizer;

use crate::data::api::{Name, Reply};
use crate::data::{Output, Sampling, Scores};
use crate::model::{LOSE_THEIR_SPACE, fragment_bytes};

pub struct Spelling {
    tokenizer: Tokenizer,
    /// An ordinary token to decode after, since some tokenizers drop a text's first space.
    anchor: (u32, String),
    drops_first_space: bool,
    /// Built on first use: most servers give ids.
    ids_by_text: OnceLock<HashMap<String, Vec<u32>>>,
}

impl Spelling {
    pub fn new(tokenizer: Tokenizer) -> Self {
        let encode = |text| tokenizer.encode(text, false).map(|e| e.get_ids().to_vec());
        let decode = |ids: &[u32]| tokenizer.decode(ids, false).unwrap_or_default();
        let ids = encode("a a").unwrap_or_default();
        let (first, rest) = ids.split_first().unwrap_or((&0, &[]));
        let anchor = (*first, decode(&[*first]));
        let drops_first_space = !decode(rest).starts_with(' ');
        Self { tokenizer, anchor, drops_first_space, ids_by_text: OnceLock::new() }
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.tokenizer
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .get(&id)
            .is_some_and(|token| token.special)
    }

    /// What `ids` add to a text.
    fn text(&self, ids: &[u32]) -> String {
        let (anchor, start) = &self.anchor;
        let whole = self.tokenizer.decode(&[&[*anchor], ids].concat(), false).unwrap_or_default();
        whole.strip_prefix(start).unwrap_or_default().to_owned()
    }

    /// What `id` adds to a text, be it only part of a character.
    fn bytes(&self, id: u32) -> Vec<u8> {
        match self.text(&[id]) {
            text if !text.contains(char::REPLACEMENT_CHARACTER) => text.into_bytes(),
            _ => fragment_bytes(&self.tokenizer.id_to_token(id).unwrap_or_default()),
        }
    }

    fn spelled(&self, text: &str) -> &[u32] {
        let index = self.ids_by_text.get_or_init(|| {
            let mut index: HashMap<_, Vec<_>> = HashMap::new();
            let mut tokens: Vec<_> = self.tokenizer.get_vocab(true).into_iter().collect();
            // A model never spells with a byte token what it has a proper token for.
            let is_byte = |token: &str| token.len() == 6 && token.starts_with("<0x");
            tokens.sort_by_key(|(token, _)| is_byte(token));
            for (token, id) in tokens {
                let (text, is_redundant) = match String::from_utf8(self.bytes(id)) {
                    Ok(text) => {
                        let is_redundant = is_byte(&token) && index.contains_key(&text);
                        (text, is_redundant)
                    }
                    // SGLang names part of a character in Latin-1, so "ä" may be the byte 0xE4.
                    Err(part) => (part.as_bytes().iter().map(|&b| char::from(b)).collect(), false),
                };
                if !is_redundant && !text.is_empty() && !text.contains(char::REPLACEMENT_CHARACTER)
                {
                    index.entry(text).or_default().push(id);
                }
            }
            index
        });
        index.get(text).map_or(&[], Vec::as_slice)
    }

    fn candidates(&self, text: &str, spaces_are_dropped: bool) -> Vec<u32> {
        let mut ids = self.spelled(text).to_vec();
        if spaces_are_dropped || LOSE_THEIR_SPACE.contains(&text) {
            ids.extend(self.spelled(&format!(" {text}")));
        }
        ids
    }

    /// The reply's steps, up to the first whose token cannot be told. They have scores if the
    /// settings `under` which the server takes logprobs are known.
    pub fn outputs(&self, reply: &Reply, under: Option<Sampling>) -> Vec<Output> {
        let mut names = reply
            .steps
            .iter()
            .flat_map(|step| step.token.iter().chain(step.top.iter().map(|(name, _)| name)));
        let starts_word = |text: &str| text.starts_with(' ') && !text.trim().is_empty();
        let spaces_are_dropped = self.drops_first_space
            && !names.any(|name| matches!(name, Name::Text(text) if starts_word(text)));
        let only_id = |name: &Name| match name {
            Name::Id(id) => Some(*id),
            Name::Text(text) => only(self.candidates(text, spaces_are_dropped)),
        };
        let has_rivals = reply.steps.iter().any(|step| !step.top.is_empty());
        let mut unread = Some(reply.text.as_bytes());
        let (mut outputs, may_have_gaps) = (Vec::new(), !reply.lists_every_token());
        for step in &reply.steps {
            let token = match &step.token {
                Some(Name::Id(id)) => Some(*id),
                Some(name @ Name::Text(text)) => only_id(name).or_else(|| {
                    let mut ids = self.candidates(text, spaces_are_dropped);
                    ids.retain(|&id| unread.is_some_and(|text| text.starts_with(&self.bytes(id))));
                    only(ids)
                }),
                None => None,
            };
            let Some(token) = token else { break };
            if matches!(step.token, Some(Name::Text(_))) || may_have_gaps {
                let bytes = self.bytes(token);
                let trimmed = if outputs.is_empty() { bytes.trim_ascii_start() } else { &bytes };
                let after = |shown: &[u8]| unread?.strip_prefix(shown);
                unread =
                    after(&bytes).or(after(trimmed)).or(unread.filter(|_| self.is_special(token)));
            }
            // Only the text shows where tokens are missing from the list.
            if may_have_gaps && unread.is_none() {
                break;
            }
            let mut top: Vec<(u32, f32)> = Vec::new();
            for (name, value) in step.usable_top() {
                // vLLM may name a chosen byte by a letter that is another token.
                let may_be_chosen = top.is_empty() || matches!(name, Name::Text(_));
                let is_chosen = may_be_chosen && Some(value) == step.logprob;
                let id = if is_chosen { Some(token) } else { only_id(name) };
                top.extend(id.filter(|id| top.iter().all(|(seen, _)| seen != id)).zip(Some(value)));
            }
            let scores = match top[..] {
                [_, _, ..] => Scores::Top(top),
                // llama.cpp gives 0 and no rivals for a token that it took from a draft.
                [(id, value)] if id == token && !(value == 0.0 && has_rivals) => {
                    Scores::Logprob { id, value, under: Sampling::PLAIN }
                }
                _ => Scores::Absent,
            };
            let scores = under.map_or(Scores::Absent, |under| scores.taken_under(under));
            outputs.push(Output { scores, token: Some(token), ..Output::default() });
        }
        outputs
    }
}

fn only(ids: Vec<u32>) -> Option<u32> {
    (ids.len() == 1).then(|| ids[0])
}
