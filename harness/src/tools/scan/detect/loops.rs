//! Exact repetition of anything from one character to a paragraph. Spacing and letter case are
//! ignored, so wrapping does not hide a loop.

use std::collections::HashMap;
use std::ops::Range;

use super::defect::GAP;
use super::{Defect, Shape, is_invisible, quoted, words};

/// Periods up to this are all tried. Longer ones show as this many characters that recur.
const SHORT: usize = 16;
/// Lines and borders are drawn with these.
const DRAWING: &str = "-=_*#~.+|/\\:^%·•…–—";
const BLANK_LINES: usize = 24;
const BLANKS: usize = 200;

/// Letters that repeat, but too few times to be a loop.
pub struct Echo {
    pub span: Range<usize>,
    pub copies: usize,
    /// How many copies would make it a loop.
    pub fewest: usize,
}

pub fn find(chars: &[char]) -> (Vec<Defect>, Vec<Echo>) {
    let places: Vec<usize> = (0..chars.len()).filter(|&at| !is_invisible(chars[at])).collect();
    let marks: Vec<char> = places.iter().map(|&at| chars[at].to_ascii_lowercase()).collect();
    let mut found = Vec::from_iter(blank_run(chars));
    let mut runs = runs(&marks);
    runs.sort_by_key(|(run, period)| (run.start, *period));
    let (mut covered, mut echoes) = (0, Vec::new());
    for (run, period) in runs {
        if run.end <= covered {
            continue;
        }
        let run = aligned(run, period, &places);
        let span = places[run.start]..places[run.end - 1] + 1;
        let unit = &chars[span.start..places[run.start + period]];
        let setting = Setting {
            is_first: run.start == 0,
            is_unbroken: span.len() < run.len() + run.len() / 8,
            is_last: marks.len() - run.end <= 3
                && !marks[run.end..].iter().any(|&c| ")]}|".contains(c) || c.is_numeric()),
            starts_line: chars[..span.start]
                .iter()
                .rev()
                .take_while(|&&c| c != '\n')
                .take(4)
                .count()
                < 4,
        };
        let (copies, fewest) = (run.len() / period, fewest_copies(unit, period, &setting));
        if copies >= fewest {
            covered = run.end;
            let shape = if period == 1 && !unit[0].is_alphabetic() || unit.len() == 1 {
                Shape::Flood
            } else {
                Shape::Loop
            };
            let detail = format!("{} {copies} times", quoted(unit));
            found.push(Defect { period: Some(unit.len()), ..Defect::new(shape, span, detail) });
        } else if period <= SHORT && unit.iter().all(|&c| c.is_alphabetic() || c == ' ') {
            echoes.push(Echo { span, copies, fewest });
        }
    }
    (found, echoes)
}

/// Each stretch of three or more copies, with its shortest period.
fn runs(marks: &[char]) -> Vec<(Range<usize>, usize)> {
    let mut runs = Vec::new();
    let mut known_until = HashMap::new();
    let mut extend = |at: usize, period: usize| {
        let repeats = |&at: &usize| marks[at] == marks[at - period];
        let start = (period..at).rev().take_while(repeats).last().unwrap_or(at) - period;
        let end = (at..marks.len()).find(|at| !repeats(at)).unwrap_or(marks.len());
        let unit = &marks[start..start + period];
        let divides = |shorter: usize| {
            period.is_multiple_of(shorter) && unit[shorter..] == unit[..period - shorter]
        };
        if end - start >= 3 * period && !(1..period).any(divides) {
            runs.push((start..end, period));
        }
        end
    };
    for period in 1..=SHORT {
        let mut at = period;
        while at < marks.len() {
            at = if marks[at] == marks[at - period] { extend(at, period) } else { at + period };
        }
    }
    let mut last_seen = HashMap::new();
    for (at, window) in marks.windows(SHORT).enumerate() {
        let Some(period) = last_seen.insert(window, at).map(|earlier| at - earlier) else {
            continue;
        };
        if period > SHORT && known_until.get(&period).is_none_or(|&end| end <= at) {
            known_until.insert(period, extend(at, period));
        }
    }
    runs
}

/// The words before a loop may end as its unit does, so it is taken to start at a word.
fn aligned(run: Range<usize>, period: usize, places: &[usize]) -> Range<usize> {
    let starts_word = |&at: &usize| at == 0 || places[at - 1] + 1 < places[at];
    (run.start..run.start + period).find(starts_word).unwrap_or(run.start)..run.end
}

struct Setting {
    is_first: bool,
    /// It has few blanks, if any.
    is_unbroken: bool,
    /// The text never recovers from it.
    is_last: bool,
    /// At most a comment's mark comes before it on its line.
    starts_line: bool,
}

fn fewest_copies(unit: &[char], period: usize, setting: &Setting) -> usize {
    let marks = || unit.iter().copied().filter(|&c| !is_invisible(c));
    let is_all = setting.is_first && setting.is_last;
    let by_place = |all: usize, last: usize, inside: usize| match (is_all, setting.is_last) {
        (true, _) => all,
        (_, true) => last,
        _ => inside,
    };
    let letters = marks().filter(|c| c.is_alphabetic()).count();
    let has_digits = marks().any(|c| c.is_numeric());
    let is_one_line = !unit.contains(&'\n') || (period == 1 && setting.is_unbroken);
    let is_drawn = |c: char| DRAWING.contains(c) || ('\u{2500}'..='\u{25ff}').contains(&c);
    if marks().all(is_drawn) && is_one_line {
        let is_spaced = unit.len() > period && unit.iter().any(|&c| c != '|' && c.is_whitespace());
        let last = match (setting.starts_line || unit.contains(&'|'), is_spaced) {
            (true, _) => 121,
            (false, true) => 20,
            (false, false) => 32,
        };
        return by_place(16, last, 200).div_ceil(period).max(by_place(8, 12, 24));
    }
    let is_cell = is_one_line && unit.contains(&'|');
    let is_number = has_digits && letters <= 1;
    if is_number || is_cell {
        let fewest = if is_one_line { by_place(12, 20, 128) } else { by_place(8, 12, 32) };
        return if period == 1 && unit.len() == 1 { by_place(16, 28, 128) } else { fewest };
    }
    let text: String = unit.iter().filter(|&&c| c != GAP).collect();
    let closes_tag = text.contains("</") && text.matches('<').count() == 1;
    if marks().all(|c| ")]}".contains(c)) || (!is_one_line && (closes_tag || text.trim() == "end"))
    {
        return by_place(8, 20, 40);
    }
    if letters == 0 {
        return by_place(6, 12, 24);
    }
    let is_wide = marks().any(|c| c >= '\u{2e80}');
    let length = if is_wide { 3 * period } else { period };
    match text.split_whitespace().count() {
        1 if text.ends_with(' ') && words::never_doubles(text.trim_end()) => by_place(4, 4, 5),
        1 if unit.len() == period && length <= 3 => by_place(10, 14, 24),
        _ if length <= 20 => by_place(6, 6, 9),
        _ if length <= 80 => by_place(5, 5, 7),
        _ => by_place(4, 4, 5),
    }
}

fn blank_run(chars: &[char]) -> Option<Defect> {
    let mut start = 0;
    chars.chunk_by(|&a, &b| is_invisible(a) == is_invisible(b)).find_map(|run| {
        let span = start..start + run.len();
        start = span.end;
        let lines = run.iter().filter(|&&c| c == '\n').count();
        let blanks = run.iter().filter(|&&c| c != GAP && is_invisible(c)).count();
        let most = if span.end == chars.len() { BLANKS / 5 } else { BLANKS };
        let detail = match lines >= BLANK_LINES {
            true => format!("{lines} line breaks in a row"),
            false => format!("{blanks} blank characters in a row"),
        };
        (lines >= BLANK_LINES || blanks >= most)
            .then(|| Defect { period: Some(1), ..Defect::new(Shape::Flood, span, detail) })
    })
}
