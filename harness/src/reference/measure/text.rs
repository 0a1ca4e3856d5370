//! Whether a device's text is the text of its tokens.

use crate::data::{Measured, Pieces, Row, TextDamage};
use crate::model::Tokenizer;
use crate::support::escape;

const BROKEN: char = char::REPLACEMENT_CHARACTER;

/// Servers differ over spaces and special tokens, so only lost characters count.
pub fn damage(row: &Row, tokenizer: &Tokenizer) -> Option<TextDamage> {
    let text = row.text.as_deref()?;
    let whole = tokenizer.decode(&row.tokens);
    let count = |text: &str, wanted: char| text.chars().filter(|&c| c == wanted).count();
    if count(text, BROKEN) <= count(&whole, BROKEN) {
        return None;
    }
    let is_lost = |&c: &char| !c.is_ascii() && c != BROKEN && count(text, c) < count(&whole, c);
    let lost = whole.chars().find(is_lost)?;
    let pieces: Vec<String> = row.tokens.iter().map(|&token| tokenizer.decode(&[token])).collect();
    let starts_lost = |&step: &usize| {
        let upto =
            |length: usize| tokenizer.decode(&row.tokens[step..(step + length).min(row.steps())]);
        pieces[step].contains(BROKEN) && upto(4).contains(lost) && {
            let rest = &row.tokens[step + 1..(step + 4).min(row.steps())];
            count(&tokenizer.decode(rest), lost) < count(&upto(4), lost)
        }
    };
    Some(TextDamage {
        step: (0..row.steps()).find(starts_lost).unwrap_or(0),
        token_by_token: count(&pieces.concat(), BROKEN) == count(text, BROKEN),
    })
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
