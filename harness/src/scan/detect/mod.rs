//! Finds degeneration in one text, with no model.

mod atoms;
mod encoding;
mod loops;
mod salad;
mod special;
mod stutter;
#[cfg(test)]
mod tests;
mod words;

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Shape {
    Salad,
    BrokenEncoding,
    Loop,
    Stutter,
    Flood,
    SpecialTokens,
    Empty,
    /// Only a model sees this one.
    Unlikely,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Defect {
    pub shape: Shape,
    /// In characters.
    pub span: Range<usize>,
    /// The characters in one copy of a loop or flood.
    pub period: Option<usize>,
    pub detail: String,
}

impl Defect {
    pub fn new(shape: Shape, span: Range<usize>, detail: impl Into<String>) -> Self {
        Self { shape, span, period: None, detail: detail.into() }
    }
}

/// Every defect, the one that best describes the text first.
pub fn defects(text: &str) -> Vec<Defect> {
    let mut chars: Vec<char> = text.chars().collect();
    let mut found = Vec::from_iter(special::take_out(&mut chars));
    if chars.iter().all(|&c| is_invisible(c)) {
        let detail = if text.trim().is_empty() { "no text" } else { "only special tokens" };
        return vec![found.pop().unwrap_or(Defect::new(Shape::Empty, 0..chars.len(), detail))];
    }
    found.extend(encoding::find(&chars));
    spell_out_line_breaks(&mut chars);
    let loops = loops::find(&chars);
    // What a loop repeats is evidence of salad only once.
    for defect in &loops {
        chars[defect.span.start + defect.period.unwrap_or(0)..defect.span.end].fill(special::GAP);
    }
    found.extend(loops);
    let atoms = atoms::split(&chars);
    found.extend(stutter::find(&chars, &atoms));
    found.extend(salad::find(&chars, &atoms));
    found.sort_by_key(|defect| (defect.shape > Shape::BrokenEncoding, defect.span.start));
    found
}

fn is_invisible(c: char) -> bool {
    c.is_whitespace() || matches!(c, special::GAP | '\u{200b}'..='\u{200d}' | '\u{feff}')
}

/// A log that keeps each output on one line writes its line breaks as `\n`.
fn spell_out_line_breaks(chars: &mut [char]) {
    if chars.contains(&'\n') {
        return;
    }
    for at in 1..chars.len() {
        if chars[at - 1] == '\\' && chars[at] == 'n' {
            (chars[at - 1], chars[at]) = (special::GAP, '\n');
        }
    }
}

/// The stretch whose weights have the largest sum, and that sum.
pub fn heaviest(weights: impl IntoIterator<Item = f32>) -> (Range<usize>, f32) {
    let (mut best, mut start, mut sum) = ((0..0, 0.0), 0, 0.0);
    for (at, weight) in weights.into_iter().enumerate() {
        if sum <= 0.0 {
            (start, sum) = (at, 0.0);
        }
        sum += weight;
        if sum > best.1 {
            best = (start..at + 1, sum);
        }
    }
    best
}

/// The start of some characters, to quote in a message.
fn quoted(chars: &[char]) -> String {
    const SHOWN: usize = 40;
    let start: String = chars.iter().take(SHOWN).filter(|&&c| c != special::GAP).collect();
    let start = if start.trim().is_empty() { &start } else { start.trim() };
    format!("{:?}", format!("{start}{}", if chars.len() > SHOWN { "..." } else { "" }))
}
