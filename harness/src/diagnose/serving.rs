//! Causes that lie around the model: in the prompt that a server makes, its text and its stops.

use std::collections::{HashMap, HashSet};

use super::pattern::Match;
use crate::data::{ChatPrompt, Flag, Measured, Sign};
use crate::reference::fault::kinds;
use crate::support::words;

/// For flags that are wrong outright, and so name their own cause.
pub fn cause(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    let first = &rows[flags[0].row].row;
    let in_prompt = || Some(first.call.prompt_difference()?.detail.clone());
    let (kind, evidence) = match flags[0].sign {
        Sign::Template => (kinds::chat_template::KIND, in_prompt()?),
        Sign::Tokenizer => (kinds::tokenizer::KIND, in_prompt()?),
        Sign::Text => return Some(Match::sure(kinds::detokenize::KIND, of_text(rows, flags))),
        Sign::Stop => (kinds::stop_ignored::KIND, of_stop(&rows[flags[0].row], flags[0].onset)),
        _ => return None,
    };
    let place = match first.is_logged() {
        true => format!("at {}", first.prompt),
        false => format!("with the prompt named {:?}", first.prompt),
    };
    Some(Match::sure(kind, format!("{evidence} That is {place}.")))
}

fn of_text(rows: &[Measured], flags: &[Flag]) -> &'static str {
    let damages = || flags.iter().filter_map(|flag| rows[flag.row].text_damage);
    if damages().any(|it| it.token_by_token) {
        "Decoding each token alone breaks the same characters."
    } else if damages().all(|it| it.is_streamed) {
        "The text is right when it comes whole, and wrong when the same request is streamed."
    } else {
        "The model's tokenizer makes another text of the same ids."
    }
}

fn of_stop(Measured { row, .. }: &Measured, onset: usize) -> String {
    let (last, more) = (row.tokens[onset - 1], words::count(row.steps() - onset, "token"));
    match row.call.stop_tokens.contains(&last) {
        true => format!("The reply has {more} after the stop token {last}."),
        false => format!(
            "The reply has {more} after one of the stop strings {:?}.",
            row.call.stop_strings
        ),
    }
}

/// A server that shows no prompt may yet have another. Then its logits are wrong from the start for
/// messages, and right for the model's own rendering of them.
pub fn unseen_prompt(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    if flags.iter().any(|flag| rows[flag.row].row.call.chat != Some(ChatPrompt::Unseen)) {
        return None;
    }
    let as_ids = rows.iter().filter(|it| it.row.call.chat.is_none());
    let steps: HashMap<_, _> =
        as_ids.map(|it| ((it.row.batch, &it.row.prompt_tokens), it.steps.len())).collect();
    let controlled = flags.iter().filter_map(|flag| {
        let row = &rows[flag.row].row;
        (flag.onset < *steps.get(&(row.batch, &row.prompt_tokens))?).then_some(&row.prompt_tokens)
    });
    let count = HashSet::<_>::from_iter(controlled).len();
    let evidence = format!(
        "What is wrong when sent as messages is right when sent as token ids, in {}.",
        words::count(count, "prompt")
    );
    (count > 0).then(|| Match::over(count, kinds::chat_template::KIND, evidence))
}
