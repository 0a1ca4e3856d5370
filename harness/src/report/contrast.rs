//! An example's two texts, split where they part, so that only what differs is marked.

use serde::Serialize;

use crate::data::{Example, FlaggedRow, Pass};
use crate::support::{escape::terminal_line, words};

pub const PARTING_MARK: &str = ">>";
/// The longest of the spellings `<0xE4>` and `[123456]`, which stand for one token.
const LONGEST_SPELLING: usize = 8;
const ENDING_COLUMNS: usize = 160;

/// All its text is safe to print.
#[derive(Serialize)]
pub struct Contrast {
    /// All that the two sides have in common, from the prompt on.
    pub shared: String,
    /// What follows on the device, and on the reference. None if the texts are equal.
    pub endings: Option<[String; 2]>,
    /// Empty, or in parentheses after a space.
    pub note: &'static str,
}

impl Contrast {
    pub fn new(example: &Example, row: &FlaggedRow) -> Self {
        let Example { before, device, reference, .. } = example;
        let common = common_prefix(device, reference);
        let ending = |text: &String| match &text[common.len()..] {
            "" => "(nothing more)".into(),
            rest => words::beginning(&terminal_line(rest), ENDING_COLUMNS),
        };
        let note = match row.pass {
            _ if device == reference => " (the text still agrees; the logits do not)",
            _ if !row.has_wrong_logits() && row.pass == Some(Pass::Forced) => "",
            Some(Pass::Forced) => " (each side's picks while fed a fixed text)",
            _ if example.sampled => " (this row samples, so a right text may differ too)",
            _ => "",
        };
        Self {
            shared: terminal_line(&format!("{before}{common}")),
            endings: (device != reference).then(|| [device, reference].map(ending)),
            note,
        }
    }

    /// For each side: the end of the shared text, and the marked start of its own, within `columns`.
    pub fn lines(&self, columns: usize) -> Option<(String, [String; 2])> {
        let shared = words::ending(&self.shared, columns / 3);
        let room = columns - console::measure_text_width(&shared) - PARTING_MARK.len();
        let marked = |own: &String| format!("{PARTING_MARK}{}", words::beginning(own, room));
        Some((shared, self.endings.as_ref()?.each_ref().map(marked)))
    }
}

fn common_prefix<'t>(one: &'t str, other: &str) -> &'t str {
    let same = one.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    let common = &one[..same.map(|(c, _)| c.len_utf8()).sum()];
    let is_cut = |&start: &usize| {
        common.len() - start < LONGEST_SPELLING && !common[start..].contains(['>', ']'])
    };
    &common[..common.rfind(['<', '[']).filter(is_cut).unwrap_or(common.len())]
}

#[cfg(test)]
mod tests {
    #[test]
    fn texts_part_between_characters_and_never_inside_a_spelled_token() {
        for (one, other, common) in [
            ("très", "tréma", "tr"),
            ("a<0xE4><0x88>", "a<0xE4><0x89>", "a<0xE4>"),
            ("[5][123]", "[5][124]", "[5]"),
            ("ab", "abc", "ab"),
        ] {
            assert_eq!(super::common_prefix(one, other), common);
        }
    }
}
