//! The ids that a saved reply followed.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use super::rows::Prompt;
use super::{Reading, media};
use crate::data::ChatPrompt;
use crate::data::api::{Input, Reply, Request};
use crate::device::openai::prompt::Renderings;
use crate::model::Tokenizer;
use crate::support::{Error, Result};

const GIVE_IDS: &str =
    "have the server return the prompt's token ids, as vLLM does with return_token_ids";
/// More than the tokens of any text average.
pub const BYTES_A_TOKEN: usize = 16;

/// `index` is the request's place among those of the file.
pub fn ids(
    request: &Request,
    reply: &Reply,
    index: usize,
    tokenizer: &Tokenizer,
    reading: &Reading,
) -> Result<Vec<u32>> {
    let input = request.input(reply.choice);
    let attached = request.filled().find(|name| media::is_named(name));
    let part = if let Some(Input::Chat(chat)) = input { chat.media() } else { None };
    if let Some(name) = attached.or(part) {
        return Err(media::refusal(format_args!("`{name:.40}`")));
    }
    if request.filled().any(|name| ["lora", "lora_path", "adapter_id"].contains(&name)) {
        return Err(Error::input(
            "it names an adapter",
            "check those replies apart, with --adapter",
        ));
    }
    let given = reading.options.prompts.as_ref().and_then(|prompts| prompts.get(index));
    let ids = match (&reply.prompt_ids, input) {
        (Some(ids), _) => ids.clone(),
        (None, Some(input)) => {
            // The count is of all the prompts of a batch.
            let count = reply.prompt_count.filter(|_| request.inputs.len() == 1);
            let ids = counted(encodings(input, reply, tokenizer, reading)?, count)?;
            let has_loose_accents =
                || tokenizer.decode(&ids).contains(|c| matches!(c, '\u{300}'..='\u{36f}'));
            if count.is_none() && !matches!(input, Input::Ids(_)) && has_loose_accents() {
                let cause = "its accents stand apart from their letters, perhaps only since it was saved, and no count tells";
                return Err(Error::input(cause, "save the log as the gateway wrote it"));
            }
            ids
        }
        (None, None) => given.cloned().ok_or_else(|| {
            Error::input(
                "it has no prompt",
                "save each request beside its reply, or give --prompts",
            )
        })?,
    };
    let ids = Vec::from_iter(ids.into_iter().map(i64::from));
    Ok(Prompt::plain(&ids, index, reading.vocabulary)?.tokens)
}

/// What healthy servers make of `input`, the usual way first.
fn encodings(
    input: &Input,
    reply: &Reply,
    tokenizer: &Tokenizer,
    reading: &Reading,
) -> Result<Vec<Vec<u32>>> {
    let encode = |text: &str, with_marks| match reading.vocabulary.context {
        context if text.len() / BYTES_A_TOKEN > context => Err(Error::input(
            format!("its prompt is longer than the model's context of {context} tokens"),
            "leave it out",
        )),
        _ => tokenizer.encode(text, with_marks),
    };
    match input {
        Input::Ids(ids) => Ok(vec![ids.clone()]),
        Input::Text(text) => [true, false].into_iter().map(|marks| encode(text, marks)).collect(),
        Input::Chat(chat) => {
            let texts = tokenizer.render_readings(chat, day_of(reply))?;
            texts.iter().map(|text| encode(text, false)).collect()
        }
        Input::Unreadable => Err(Error::input(
            "its prompt is not a text, a list of ids or chat messages",
            "save the request as it was sent",
        )),
    }
}

fn day_of(reply: &Reply) -> Option<Date> {
    Some(Timestamp::from_second(reply.created?).ok()?.to_zoned(TimeZone::UTC).date())
}

/// How the ids that a server shows compare with the model's rendering, where only one can be right.
pub fn compared(request: &Request, reply: &Reply, tokenizer: &Tokenizer) -> Option<ChatPrompt> {
    let Input::Chat(chat) = request.input(reply.choice)? else { return None };
    let is_changed = request.filled().any(|key| {
        ["chat_template", "truncate_prompt_tokens", "add_special_tokens"].contains(&key)
    });
    let ids = reply.prompt_ids.as_ref().filter(|_| chat.is_plain() && !is_changed)?;
    let own = Renderings::new(tokenizer, &[chat], day_of(reply)).ok()?;
    Some(own.against_ids(ids, reply.prompt_text.as_deref()))
}

fn counted(mut encodings: Vec<Vec<u32>>, count: Option<usize>) -> Result<Vec<u32>> {
    // Some gateways write 0 for a count that they do not know.
    let count = count.filter(|&count| count > 0);
    match encodings.iter().position(|ids| count.is_none_or(|count| count == ids.len())) {
        Some(at) => Ok(encodings.swap_remove(at)),
        None => Err(Error::input(
            format!(
                "the server counted {} tokens in a prompt of {}, so it has another chat template or tokenizer",
                count.unwrap_or(0),
                encodings[0].len()
            ),
            format!("`logitdiff run chat --backend openai` shows where they differ; or {GIVE_IDS}"),
        )),
    }
}
