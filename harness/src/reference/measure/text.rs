//! What follows the tokens: whether a row's text is theirs, and whether it stops where it should.

use super::shown::{Fit, Spelled};
use crate::data::{Measured, Pieces, Row, Step, TextDamage};
use crate::model::Tokenizer;
use crate::support::escape;

const BROKEN: char = char::REPLACEMENT_CHARACTER;
/// How far below the best logit a token may lie, for a second request to have picked it by
/// rounding.
const NEAR_TIE: f32 = 1.5;

pub fn damage(row: &Row, tokenizer: &Tokenizer, end_of_text: &[u32]) -> Option<TextDamage> {
    let given = row.text.as_deref().filter(|text| *text != tokenizer.decode(&row.tokens))?;
    let step = difference(given, row, tokenizer, end_of_text)?;
    // Some engines give the text of the whole sequence.
    let without_prompt = given.strip_prefix(&tokenizer.decode(&row.prompt_tokens));
    without_prompt.map_or(Some(step), |text| difference(text, row, tokenizer, end_of_text))?;
    let pieces = String::from_iter(row.tokens.iter().map(|&token| tokenizer.decode(&[token])));
    let broken = |text: &str| text.matches(BROKEN).count();
    let token_by_token =
        broken(given) == broken(&pieces) && broken(given) > broken(&tokenizer.decode(&row.tokens));
    // The text of a forced row may be that of either side's tokens.
    (row.forced.is_none() || token_by_token).then_some(TextDamage {
        step,
        token_by_token,
        is_streamed: false,
    })
}

/// The first step at which `text` is not that of the row's tokens.
fn difference(text: &str, row: &Row, tokenizer: &Tokenizer, end_of_text: &[u32]) -> Option<usize> {
    // A server may have a name for an id that only pads the vocabulary.
    if row.tokens.iter().any(|&id| tokenizer.inner().id_to_token(id).is_none()) {
        return None;
    }
    let spelled = Spelled::new(&row.tokens, tokenizer);
    let last = row.steps().checked_sub(1)?;
    let ends = [
        row.tokens
            .iter()
            .position(|token| end_of_text.contains(token))
            .map(|step| spelled.start_of(step)),
        spelled
            .find(&row.call.stop_strings)
            .map(|stop| stop.start)
            .or(row.call.was_cut.then_some(0)),
        // An engine that is fed its tokens never sees the last.
        row.call.is_default().then(|| spelled.start_of(last)),
    ];
    match spelled.fit(text) {
        Fit::Same => None,
        Fit::Shorter(byte) if ends.into_iter().flatten().any(|end| end <= byte) => None,
        Fit::Shorter(byte) | Fit::Differs(byte) => Some(spelled.step_at(byte)),
        Fit::Longer => (!row.call.was_cut).then_some(last),
    }
}

/// The same request was also streamed. Its text may part from the row's only at a near-tie.
pub fn streamed_damage(
    row: &Row,
    steps: &[Step],
    tokenizer: &Tokenizer,
    end_of_text: &[u32],
) -> Option<TextDamage> {
    let text = row.call.streamed_text.as_deref()?;
    let step = difference(text, row, tokenizer, end_of_text)?;
    let is_fork = |at: usize| {
        let tops =
            steps.get(at).into_iter().flat_map(|it| it.reference_top.iter().chain(&it.device_top));
        let mut rivals = tops.filter(|&&(id, logit)| logit > -NEAR_TIE && id != row.tokens[at]);
        rivals.any(|&(rival, _)| {
            let forked = Spelled::new(&[&row.tokens[..at], &[rival]].concat(), tokenizer);
            match forked.fit(text) {
                Fit::Same => true,
                Fit::Longer => !end_of_text.contains(&rival),
                Fit::Shorter(byte) => {
                    !row.call.stop_strings.is_empty() && byte >= forked.start_of(at)
                }
                Fit::Differs(_) => false,
            }
        })
    };
    // Two tokens may start alike, so the texts can part a step after the tokens do.
    let damage = TextDamage { step, token_by_token: false, is_streamed: true };
    (!(step.saturating_sub(1)..=step).any(is_fork)).then_some(damage)
}

/// The first step after the one at which the request said to stop.
pub fn overrun(row: &Row, tokenizer: Option<&Tokenizer>) -> Option<usize> {
    let at_token = row.tokens.iter().position(|token| row.call.stop_tokens.contains(token));
    let at_string = tokenizer.filter(|_| !row.call.stop_strings.is_empty()).and_then(|tokenizer| {
        // Tokens may run past a stop string, as long as the text is cut there.
        let is_shown = |stop: &&String| row.text.as_ref().is_none_or(|text| text.contains(*stop));
        let shown = Vec::from_iter(row.call.stop_strings.iter().filter(is_shown).cloned());
        let spelled = Spelled::new(&row.tokens, tokenizer);
        let step = spelled.step_at(spelled.find(&shown)?.end - 1);
        // Tokens that were found from a text may be one more than the server's.
        (row.text.is_some() || step + 3 < row.steps()).then_some(step)
    });
    at_token
        .into_iter()
        .chain(at_string)
        .min()
        .map(|step| step + 1)
        .filter(|&step| step < row.steps())
}

/// The text of each id that the rows mention.
pub fn pieces(rows: &[Measured], tokenizer: Option<&Tokenizer>) -> Pieces {
    let mut pieces = Pieces::new();
    for Measured { row, steps, .. } in rows {
        let tops = steps.iter().flat_map(|step| step.reference_top.iter().chain(&step.device_top));
        let seen = row.prompt_tokens.iter().chain(&row.tokens).chain(row.forced.iter().flatten());
        for &id in seen.chain(tops.map(|(id, _)| id)) {
            pieces.entry(id).or_insert_with(|| {
                let text = tokenizer.map(|tokenizer| escape::bytes(&tokenizer.bytes(id)));
                text.filter(|text| !text.is_empty()).unwrap_or_else(|| format!("[{id}]"))
            });
        }
    }
    pieces
}
