//! Cuts text into words, numbers and symbols.

use std::ops::Range;

use super::defect::GAP;
use super::is_invisible;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Script {
    Latin,
    Greek,
    Cyrillic,
    Arabic,
    /// Han and kana, which have no spaces between words.
    Han,
    Hangul,
    /// Any other, by its block of code points.
    Other(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Word(Script),
    Number,
    Symbol(char),
    /// An address, a hash or encoded data, which need not read as anything.
    Opaque,
}

/// What divides an atom from the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Joint {
    Glued,
    Space,
    Line,
    /// A line break and an indent, or the padding between columns.
    Aligned,
}

#[derive(Clone, Debug)]
pub struct Atom {
    pub kind: Kind,
    pub joint: Joint,
    pub span: Range<usize>,
}

pub fn split(chars: &[char]) -> Vec<Atom> {
    let (mut atoms, mut at) = (Vec::new(), 0);
    loop {
        let blank = chars[at..].iter().take_while(|&&c| is_invisible(c)).count();
        let joint = match &chars[at..at + blank] {
            [.., ' ' | '\n', ' ', ' '] | [.., '\t'] => Joint::Aligned,
            gap if at == 0 || gap.contains(&'\n') || gap.contains(&GAP) => Joint::Line,
            [] => Joint::Glued,
            _ => Joint::Space,
        };
        at += blank;
        if at == chars.len() {
            return atoms;
        }
        let may_be_opaque = joint != Joint::Glued || "\"'(=,:<`.".contains(chars[at - 1]);
        let opaque = may_be_opaque.then(|| opaque_length(&chars[at..])).flatten();
        let (kind, length) =
            opaque.map_or_else(|| next(&chars[at..]), |length| (Kind::Opaque, length));
        atoms.push(Atom { kind, joint, span: at..at + length });
        at += length;
    }
}

fn next(chars: &[char]) -> (Kind, usize) {
    let run = |continues: &dyn Fn(usize) -> bool| {
        (1..chars.len()).find(|&at| !continues(at)).unwrap_or(chars.len())
    };
    match script(chars[0]) {
        Some(own) => {
            let is_letter = |at: usize| chars.get(at).is_some_and(|&c| script(c) == Some(own));
            let length = run(&|at| match chars[at] {
                '\'' | '’' => is_letter(at + 1),
                '\u{300}'..='\u{36f}' => true,
                c => is_letter(at) && !(c.is_uppercase() && chars[at - 1].is_lowercase()),
            });
            (Kind::Word(own), length)
        }
        None if chars[0].is_numeric() => (Kind::Number, run(&|at| chars[at].is_numeric())),
        None => (Kind::Symbol(chars[0]), 1),
    }
}

fn script(c: char) -> Option<Script> {
    Some(match u32::from(c) {
        0x964 | 0x965 => return None,
        // The vowel signs and tone marks of these scripts do not count as alphabetic.
        code @ 0x900..0xf00 => Script::Other(code >> 7),
        code @ (0xf00..0x10a0 | 0x1780..0x1800) => Script::Other(code >> 8),
        _ if !c.is_alphabetic() => return None,
        0..0x370 | 0x1e00..0x1f00 | 0x2070..0x2190 | 0x1d400..0x1d800 => Script::Latin,
        0x370..0x400 | 0x1f00..0x2000 => Script::Greek,
        0x400..0x530 => Script::Cyrillic,
        0x600..0x900 | 0xfb50..0xff00 => Script::Arabic,
        0x1100..0x1200 | 0x3130..0x3190 | 0xac00..0xd800 => Script::Hangul,
        0x2e80..0xa000 | 0xf900..0xfb00 | 0xff00..0xffa0 | 0x20000.. => Script::Han,
        0x530..0x590 => Script::Other(0),
        0x1200..0x13a0 => Script::Other(1),
        code => Script::Other(code >> 7),
    })
}

fn opaque_length(chars: &[char]) -> Option<usize> {
    let starts = |prefix: &str| prefix.chars().eq(chars.iter().copied().take(prefix.len()));
    if ["http://", "https://", "www."].into_iter().any(starts) {
        return Some(
            chars.iter().take_while(|c| c.is_ascii_graphic() && !")\">".contains(**c)).count(),
        );
    }
    let length =
        chars.iter().take_while(|c| c.is_ascii_alphanumeric() || "+/-_".contains(**c)).count();
    let count = |wanted: fn(&char) -> bool| chars[..length].iter().filter(|c| wanted(c)).count();
    let (digits, capitals) = (count(char::is_ascii_digit), count(char::is_ascii_uppercase));
    let is_hex = length >= 6
        && digits > 0
        && count(|c| c.is_ascii_hexdigit() || "-x".contains(*c)) == length;
    let is_base64 = length >= 20 && digits > 0 && 3 * (digits + capitals) >= length;
    (is_hex || is_base64).then_some(length)
}
