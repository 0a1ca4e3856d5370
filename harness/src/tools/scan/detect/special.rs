//! Special tokens: a few are a chat's frame or a batch's padding, and a run of others is a flood.

use std::ops::Range;

use super::defect::GAP;
use super::{Defect, Shape, quoted};

const FLOOD: usize = 6;
const LONGEST_NAME: usize = 48;
const ENDS: [&str; 9] =
    ["/s", "eos", "sep", "endoftext", "end_of_text", "im_end", "eot_id", "end_of_turn", "end"];
const OTHERS: [&str; 9] =
    ["s", "bos", "unk", "pad", "cls", "mask", "start_of_turn", "think", "/think"];
const NUMBERED: [&str; 4] = ["unused", "extra_id_", "reserved_", "special_"];

struct Token {
    span: Range<usize>,
    name: String,
}

impl Token {
    fn ends_text(&self) -> bool {
        ENDS.contains(&self.name.as_str()) || self.name == "end▁of▁sentence"
    }

    fn pads(&self) -> bool {
        self.ends_text() || self.name.contains("pad") || self.name == "unk"
    }
}

/// Overwrites every special token, and returns the first flood of them.
pub fn take_out(chars: &mut [char]) -> Option<Defect> {
    let tokens: Vec<Token> = (0..chars.len()).filter_map(|at| token_at(chars, at)).collect();
    let is_blank =
        |span: Range<usize>| chars.get(span).unwrap_or_default().iter().all(|c| c.is_whitespace());
    let runs = tokens.chunk_by(|a, b| is_blank(a.span.end..b.span.start));
    let flood = runs.filter(|run| run.len() >= FLOOD).find_map(|run| {
        let span = run[0].span.start..run[run.len() - 1].span.end;
        let is_padding = match (is_blank(0..span.start), is_blank(span.end..chars.len())) {
            // The prompt's own opening tokens may follow the padding.
            (true, false) => run[..run.len() - 3].iter().all(Token::pads),
            (false, true) => {
                let has_own_end = run[0].name != run[1].name;
                run.iter().all(Token::pads)
                    && run[0].ends_text()
                    && (has_own_end || is_finished(&chars[..span.start]))
            }
            _ => false,
        };
        let example = quoted(&chars[run[run.len() - 1].span.clone()]);
        let detail = format!("{} special tokens in a row, such as {example}", run.len());
        (!is_padding).then(|| Defect::new(Shape::SpecialTokens, span, detail))
    });
    tokens.into_iter().for_each(|token| chars[token.span].fill(GAP));
    flood
}

fn is_finished(text: &[char]) -> bool {
    text.last().is_some_and(|&last| ".!?\"'`)]}*\n。！？”".contains(last))
}

fn token_at(chars: &[char], start: usize) -> Option<Token> {
    let close = match chars[start] {
        '<' => '>',
        '[' => ']',
        _ => return None,
    };
    let inside = chars[start + 1..].iter().take(LONGEST_NAME);
    let length = inside
        .take_while(|&&c| !c.is_whitespace() && c != chars[start])
        .position(|&c| c == close)?;
    let written: String = chars[start + 1..][..length].iter().collect();
    let name = written.trim_matches(['|', '｜']).to_lowercase();
    let is_known = ENDS.contains(&name.as_str())
        || OTHERS.contains(&name.as_str())
        || NUMBERED.iter().chain(&["pad"]).any(|stem| {
            name.strip_prefix(stem).is_some_and(|number| number.bytes().all(|b| b.is_ascii_digit()))
        });
    let is_special = match close {
        '>' => is_known || (written.starts_with(['|', '｜']) && !name.is_empty()),
        _ => is_known && name.len() > 2 && (written != name || name.starts_with("unused")),
    };
    is_special.then(|| Token { span: start..start + length + 2, name })
}
