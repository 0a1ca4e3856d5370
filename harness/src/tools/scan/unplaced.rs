//! Lines that are part of no output. One of them may be an output whose label we do not know.

use std::sync::LazyLock;

use rayon::prelude::*;
use regex::Regex;

use super::detect::{self, Shape};
use super::read::{Text, is_prose};
use crate::support::words;

pub const LONGEST_TEXT: usize = 16 << 20;

const LINES_NAMED: usize = 5;

/// A server's log of a request, whose prompt may be anything.
static SHOWS_PROMPT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)(?:prompt|input)\w*['"]?\s*[:=]"#).expect("the pattern is fixed")
});

/// Whether any looks degenerate, and what the report should say of them.
pub fn examine(lines: &[Text], file: &str) -> (bool, Option<String>) {
    let is_degenerate = |line: &&Text| {
        let text = &line.text[..line.text.floor_char_boundary(super::LONGEST_TEXT)];
        // Tools show their progress as a row of dots.
        let text = text.trim_end_matches(['.', ' ']);
        !SHOWS_PROMPT.is_match(text)
            && detect::defects(text).iter().any(|it| it.shape != Shape::Empty)
    };
    let degenerate: Vec<usize> = lines.par_iter().filter(is_degenerate).map(|it| it.line).collect();
    let prose = || lines.iter().filter(|it| is_prose(&it.text)).map(|it| it.line).collect();
    let (numbers, what): (Vec<usize>, _) = match degenerate.is_empty() {
        true => (prose(), ""),
        false => {
            (degenerate.clone(), ", with degenerate text; add --split lines to scan every line")
        }
    };
    let place = match numbers.len() {
        0 => return (false, None),
        1 => format!("line {}", numbers[0]),
        2..=LINES_NAMED => format!("lines {}", words::list(&numbers)),
        count => format!("{count} lines from line {} on", numbers[0]),
    };
    (!degenerate.is_empty(), Some(format!("{place} of {file}, outside every output{what}")))
}
