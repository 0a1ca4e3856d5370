//! Repetition that is not exact: every word twice, or a few words in any order.

use super::atoms::{Atom, Joint, Kind, Script};
use super::{Defect, Shape, heaviest};

/// Different words that must be doubled, so that "very, very" and "bye bye" pass.
const DOUBLED_WORDS: usize = 4;
const DOUBLING: f32 = 5.0;
const CIRCLING: f32 = 16.0;
const DOUBLED_HAN: usize = 9;

struct Word {
    text: String,
    start: usize,
    end: usize,
    /// Only a space divides it from the word before, unlike a cell, an item or an argument.
    runs_on: bool,
}

pub fn find(chars: &[char], atoms: &[Atom]) -> Option<Defect> {
    let mut words: Vec<Word> = Vec::new();
    for (at, atom) in
        atoms.iter().enumerate().filter(|(_, atom)| matches!(atom.kind, Kind::Word(_)))
    {
        let follows_word = at > 0 && matches!(atoms[at - 1].kind, Kind::Word(_));
        words.push(Word {
            text: chars[atom.span.clone()].iter().flat_map(|c| c.to_lowercase()).collect(),
            start: atom.span.start,
            end: atom.span.end,
            runs_on: follows_word && matches!(atom.joint, Joint::Space | Joint::Glued),
        });
    }
    doubling(&words).or_else(|| circling(&words)).or_else(|| doubled_han(chars, atoms))
}

fn doubling(words: &[Word]) -> Option<Defect> {
    let follows_itself = |at: usize| {
        at > 0
            && words[at].runs_on
            && words[at].text == words[at - 1].text
            && words[at].text.len() > 1
    };
    let is_square =
        |text: &[u8]| text.len() >= 6 && text[..text.len() / 2] == text[text.len() / 2..];
    let is_double = |at: usize| follows_itself(at) || is_square(words[at].text.as_bytes());
    let (run, weight) = heaviest((0..words.len()).map(|at| if is_double(at) { 2.0 } else { -0.8 }));
    let mut doubled: Vec<&str> =
        run.clone().filter(|&at| is_double(at)).map(|at| &*words[at].text).collect();
    doubled.sort_unstable();
    doubled.dedup();
    (weight >= DOUBLING && doubled.len() >= DOUBLED_WORDS).then(|| {
        let first = run.start - usize::from(follows_itself(run.start));
        let span = words[first].start..words[run.end - 1].end;
        Defect::new(Shape::Stutter, span, format!("{} different words are doubled", doubled.len()))
    })
}

fn circling(words: &[Word]) -> Option<Defect> {
    let weight = |at: usize| {
        let back = (1..=at.min(4)).find(|back| words[at - back].text == words[at].text);
        match (back, words[at].runs_on) {
            (Some(1), true) => 1.5,
            (Some(_), true) => 0.8,
            (Some(_), false) => -0.2,
            (None, _) => -1.2,
        }
    };
    let (run, weight) = heaviest((0..words.len()).map(weight));
    (weight >= CIRCLING).then(|| {
        let span = words[run.start - 1].start..words[run.end - 1].end;
        Defect::new(Shape::Stutter, span, format!("{} words circle among the same few", run.len()))
    })
}

/// Without spaces, doubled tokens show as one short square after another.
fn doubled_han(chars: &[char], atoms: &[Atom]) -> Option<Defect> {
    atoms.iter().filter(|atom| atom.kind == Kind::Word(Script::Han)).find_map(|atom| {
        let run = &chars[atom.span.clone()];
        let (mut at, mut start, mut squares) = (0, 0, 0);
        while at < run.len() && squares < DOUBLED_HAN {
            let is_square = |&half: &usize| {
                run.get(at + half..at + 2 * half)
                    .is_some_and(|second| *second == run[at..at + half])
            };
            match (1..=4).find(is_square) {
                Some(half) => (at, squares) = (at + 2 * half, squares + half.min(2)),
                None => (at, start, squares) = (at + 1, at + 1, 0),
            }
        }
        let span = atom.span.start + start..atom.span.end;
        (squares >= DOUBLED_HAN)
            .then(|| Defect::new(Shape::Stutter, span, "one word after another is doubled"))
    })
}
