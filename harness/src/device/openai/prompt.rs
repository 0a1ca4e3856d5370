//! A server's prompt against the model's own rendering of the same messages.

use jiff::civil::Date;

use crate::data::api::Conversation;
use crate::data::{ChatPrompt, PromptDifference};
use crate::model::Tokenizer;
use crate::support::Result;

/// How many tokens of each side are quoted.
const QUOTED: usize = 6;

/// The texts and ids that healthy servers make of a conversation, the usual ones first.
pub struct Renderings<'t> {
    tokenizer: &'t Tokenizer,
    all: Vec<(String, Vec<u32>)>,
}

impl<'t> Renderings<'t> {
    /// Templates may print the date, and the server's time zone is not known.
    pub fn new(
        tokenizer: &'t Tokenizer,
        conversations: &[&Conversation],
        day: Option<Date>,
    ) -> Result<Self> {
        let mut all: Vec<(String, Vec<u32>)> = Vec::new();
        for day in
            [day, day.and_then(|it| it.yesterday().ok()), day.and_then(|it| it.tomorrow().ok())]
        {
            for conversation in conversations {
                for text in tokenizer.render_readings(conversation, day)? {
                    if all.iter().all(|(known, _)| *known != text) {
                        let ids = tokenizer.encode(&text, false)?;
                        all.push((text, ids));
                    }
                }
            }
        }
        Ok(Self { tokenizer, all })
    }

    pub fn usual_text(&self) -> &str {
        &self.all[0].0
    }

    /// `text` is what the server says that it tokenised.
    pub fn against_ids(&self, ids: &[u32], text: Option<&str>) -> ChatPrompt {
        if self.all.iter().any(|(_, own)| own == ids) {
            return ChatPrompt::Same;
        }
        // A start mark may be the template's or the tokenizer's to add.
        let marks = self.tokenizer.encode("", true).unwrap_or_default();
        let start = self.tokenizer.decode(&marks[..marks.len().min(1)]);
        let bare = |text: &str| text.strip_prefix(&start).unwrap_or(text).to_owned();
        let says_the_same = |(own_text, own): &&(String, Vec<u32>)| match text {
            Some(text) => bare(text) == bare(own_text) || self.tokenizer.decode(ids) == *own_text,
            None => self.without_marks(ids) == self.without_marks(own),
        };
        let same_text = self.all.iter().find(says_the_same);
        let own = &same_text.unwrap_or(&self.all[0]).1;
        let at = ids.iter().zip(own).take_while(|(a, b)| a == b).count();
        let quote = |ids: &[u32]| {
            let shown = &ids[at..ids.len().min(at + QUOTED)];
            match same_text {
                _ if shown.is_empty() => "nothing more".to_owned(),
                Some(_) => format!(
                    "{:?}",
                    Vec::from_iter(
                        shown.iter().map(|&id| self.tokenizer.decode_for_display(&[id]))
                    )
                ),
                None => format!("{:?}", self.tokenizer.decode_for_display(shown)),
            }
        };
        let source = if same_text.is_some() { "tokenizer" } else { "template" };
        ChatPrompt::Differs(PromptDifference {
            in_tokenizer: same_text.is_some(),
            detail: format!(
                "At token {at} of the prompt the server has {}, where the model's {source} gives {}.",
                quote(ids),
                quote(own)
            ),
        })
    }

    /// The text of `ids`, without the special tokens that begin it.
    fn without_marks(&self, ids: &[u32]) -> String {
        let marks = ids.iter().take_while(|&&id| self.tokenizer.is_added(id)).count();
        self.tokenizer.decode(&ids[marks..])
    }

    /// The prompt that a server with this `count` most likely used, or how it differs.
    /// `count_of_text` is what the server makes of the right text.
    pub fn against_count(
        &self,
        count: Option<usize>,
        count_of_text: impl FnOnce() -> Option<usize>,
    ) -> (Vec<u32>, ChatPrompt) {
        let own = &self.all[0].1;
        match self.all.iter().find(|(_, ids)| count.is_none_or(|count| count == ids.len())) {
            Some((_, ids)) => (ids.clone(), ChatPrompt::Unseen),
            None => {
                let detail = format!(
                    "The server counts {} tokens in a prompt of {}, and shows none of them.",
                    count.unwrap_or(0),
                    own.len()
                );
                let difference =
                    PromptDifference { in_tokenizer: count_of_text() == count, detail };
                (own.clone(), ChatPrompt::Differs(difference))
            }
        }
    }
}
