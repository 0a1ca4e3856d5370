//! Joins the chunks of streams, which may be interleaved.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::json::{self, one_or_many};
use super::reply::{Ending, Reply};
use super::shapes::pieces;

/// By a reply's id and choice: where its stream is kept, and whether it has ended.
#[derive(Default)]
pub struct Streams(HashMap<(Option<String>, usize), (usize, bool)>);

impl Streams {
    /// The place of the stream that `piece` continues, or else `fresh`.
    pub fn place(&mut self, piece: &Reply, fresh: usize) -> usize {
        let (key, ends) = ((piece.id.clone(), piece.choice), piece.ending != Ending::Unstated);
        match self.0.get_mut(&key) {
            // A chunk with the token counts may follow the stream's last token.
            Some((place, has_ended)) if !*has_ended || piece.is_streamed && piece.is_empty() => {
                *has_ended |= ends;
                *place
            }
            _ => {
                self.0.extend(piece.is_streamed.then_some((key, (fresh, ends))));
                fresh
            }
        }
    }
}

/// The completions of one request, from its reply or from the list of its chunks.
pub fn replies(body: &Value) -> Vec<Reply> {
    let mut choices = Choices::default();
    one_or_many(body).iter().flat_map(pieces).for_each(|piece| choices.add(piece));
    choices.finish()
}

/// The same, if `text` is a server's reply that a gateway kept as it was sent.
pub fn replies_in_text(text: &str) -> Option<Vec<Reply>> {
    let body = text.contains("\"choices\"").then(|| json::body(text))??;
    let whole = replies(&body).into_iter().map(|reply| Reply { is_streamed: false, ..reply });
    Some(Vec::from_iter(whole)).filter(|replies| !replies.is_empty())
}

/// The completions of one request, while its chunks come in.
#[derive(Default)]
pub(super) struct Choices(BTreeMap<usize, Reply>);

impl Choices {
    pub fn add(&mut self, piece: Reply) {
        match self.0.get_mut(&piece.choice) {
            Some(begun) => begun.append(piece),
            None => drop(self.0.insert(piece.choice, piece)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_continued_by(&self, piece: &Reply) -> bool {
        match self.0.get(&piece.choice) {
            Some(begun) if begun.ending == Ending::Unstated => begun.is_streamed,
            Some(_) => piece.is_streamed && piece.is_empty(),
            None => piece.is_streamed || self.is_empty(),
        }
    }

    pub fn finish(self) -> Vec<Reply> {
        let mut replies = Vec::from_iter(self.0.into_values());
        let prompt_count = replies.iter().find_map(|reply| reply.prompt_count);
        let is_alone = replies.len() == 1;
        for reply in &mut replies {
            // The counts are of the whole request.
            (reply.count, reply.prompt_count) = (reply.count.filter(|_| is_alone), prompt_count);
            reply.finish();
        }
        replies
    }
}
