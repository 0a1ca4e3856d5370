//! Text that was decoded wrongly, or not at all.

use super::{Defect, Shape, is_invisible};

/// The characters that Windows-1252 has for bytes 0x80 to 0x9f.
const WINDOWS_1252: &str = "€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ";

/// A sign of broken encoding: its description, how many occurrences flag a text, and a test for an
/// occurrence at an index.
type Sign = (&'static str, usize, fn(&[char], usize) -> bool);

pub fn find(chars: &[char]) -> Option<Defect> {
    // A token limit may cut the last character in two.
    let is_cut = |&c: &char| c == char::REPLACEMENT_CHARACTER || is_invisible(c);
    let end = chars.iter().rposition(|c| !is_cut(c)).map_or(0, |last| last + 1);
    let lost_at_end = chars[end..].iter().filter(|&&c| !is_invisible(c)).count();
    let chars = if end > 0 && lost_at_end <= 3 { &chars[..end] } else { chars };
    let signs: [Sign; 4] = [
        ("replacement characters (U+FFFD)", 1, is_replacement),
        ("control characters", 2, is_control),
        ("characters of UTF-8 read as Latin-1", 2, is_mojibake),
        ("raw pieces of a tokenizer", 4, is_raw_piece),
    ];
    let found = signs.into_iter().filter_map(|(what, fewest, is_at)| {
        let places: Vec<usize> = (0..chars.len()).filter(|&at| is_at(chars, at)).collect();
        let span = *places.first()?..places.last()? + 1;
        let detail = format!("{what}: {}", places.len());
        (places.len() >= fewest).then(|| Defect::new(Shape::BrokenEncoding, span, detail))
    });
    found.min_by_key(|defect| defect.span.start)
}

/// Whether there is a U+FFFD at `at`. One in quotes or brackets is only being mentioned.
fn is_replacement(chars: &[char], at: usize) -> bool {
    let is_mentioned = at > 0
        && matches!(
            chars[at - 1..],
            ['"' | '\'' | '`' | '(' | '“', _, '"' | '\'' | '`' | ')' | '”', ..]
        );
    chars[at] == char::REPLACEMENT_CHARACTER && !is_mentioned
}

fn is_control(chars: &[char], at: usize) -> bool {
    let is_colour = matches!(chars[at..], ['\u{1b}', '[', ..]);
    chars[at].is_ascii_control() && !chars[at].is_whitespace() && !is_colour
}

fn is_mojibake(chars: &[char], at: usize) -> bool {
    let continues = |c: &char| ('\u{80}'..='\u{bf}').contains(c) || WINDOWS_1252.contains(*c);
    let following = match chars[at] {
        'Â' | 'Ã' | 'Ä' | 'Å' | 'Î' | 'Ï' | 'Ð' | 'Ñ' | 'Ø' | 'Ù' => 1,
        'à'..='ï' => 2,
        'ð' => 3,
        _ => return false,
    };
    // French puts a no-break space after a letter and before a quotation mark.
    let is_french = following == 2 && chars.get(at + 1) == Some(&'\u{a0}');
    !is_french && chars.get(at + 1..=at + following).is_some_and(|rest| rest.iter().all(continues))
}

/// Byte-level BPE's and SentencePiece's marks for a space, and bytes spelled as tokens.
fn is_raw_piece(chars: &[char], at: usize) -> bool {
    match chars[at..] {
        // Maltese has this letter too, but only at the start of a word.
        ['Ġ' | 'Ċ', ..] => {
            at > 0 && chars[at - 1].is_lowercase()
                || chars.get(at + 1).is_some_and(|c| c.is_uppercase())
        }
        ['▁', next, ..] => next.is_alphabetic(),
        ['<', '0', 'x', _, _, '>', ..] => true,
        _ => false,
    }
}
