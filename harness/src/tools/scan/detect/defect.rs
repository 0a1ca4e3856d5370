//! A stretch of degenerate text, and what the detectors share.

use std::ops::Range;

/// Stands where something was taken out, so that positions do not move. Unicode reserves it for
/// such use.
pub const GAP: char = '\u{fdd0}';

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

pub fn is_invisible(c: char) -> bool {
    c.is_whitespace() || matches!(c, GAP | '\u{200b}'..='\u{200d}' | '\u{feff}')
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
pub fn quoted(chars: &[char]) -> String {
    const SHOWN: usize = 40;
    let start: String = chars.iter().take(SHOWN).filter(|&&c| c != GAP).collect();
    let start = if start.trim().is_empty() { &start } else { start.trim() };
    format!("{:?}", format!("{start}{}", if chars.len() > SHOWN { "..." } else { "" }))
}
