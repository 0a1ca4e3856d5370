//! Outputs with no labels: one a line, in blocks, in a log's messages, or one alone.

use std::sync::LazyLock;

use regex::Regex;

use super::log::{self, Kind, Line};
use super::{Form, Outputs, Split, Text, pattern};

/// How lines of code, tables and lists start or end.
static STRUCTURED: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(?:  |\t|\||[-*•] |[0-9]+[.)] |[})\]]+[;,]?$|```)|[{;:,]$"));

/// As the user says, with nothing taken off.
pub fn split(contents: &str, split: Split) -> Outputs {
    let line = |(text, number)| Line { text, kind: Kind::Plain, number };
    let lines: Vec<Line> = contents.lines().zip(1..).map(line).collect();
    match split {
        Split::Lines => outputs(Form::Lines, lines.chunks(1)),
        Split::Blocks => outputs(Form::Blocks, blocks(&lines, |line| line.is_blank())),
        Split::Whole => outputs(Form::Whole, [&lines[..]]),
    }
}

pub fn read(lines: &[Line]) -> Outputs {
    if log::is_log(lines)
        && lines.iter().any(|line| matches!(line.kind, Kind::Record | Kind::Stamped))
    {
        return messages(lines);
    }
    if lines.iter().all(Line::is_blank) {
        return outputs(Form::Whole, [lines]);
    }
    let lines = without_noise(lines);
    let is_divider = |line: &Line| line.is_rule();
    let rules: Vec<&Line> = lines.iter().filter(|line| is_divider(line)).collect();
    let filled: Vec<Line> = lines.iter().copied().filter(|line| !line.is_blank()).collect();
    // One long rule among many outputs is itself an output.
    let is_divided = match rules[..] {
        [] => false,
        [only] => filled.len() > 1 && (only.text.len() <= 10 || filled.len() == 3),
        _ => rules.len() < filled.len() && rules.iter().all(|rule| rule.text == rules[0].text),
    };
    if is_divided {
        return outputs(Form::Blocks, blocks(&lines, is_divider));
    }
    let groups = blocks(&lines, |line| line.is_blank());
    let has_long_blocks = groups.iter().filter(|group| group.len() > 1).count() > 1;
    if ends_in_a_loop(&filled) && groups.len() != 2 && !has_long_blocks {
        outputs(Form::Whole, [trimmed(&lines)])
    } else if groups.iter().any(|group| is_one_text(group))
        || (groups.len() > 2 && groups.len() < filled.len())
    {
        outputs(if groups.len() == 1 { Form::Whole } else { Form::Blocks }, groups)
    } else {
        outputs(Form::Lines, filled.chunks(1))
    }
}

/// Loaders show their progress as a row of dots between their other lines.
fn without_noise<'a>(lines: &[Line<'a>]) -> Vec<Line<'a>> {
    let is_noise = |at: usize| lines.get(at).is_some_and(|line| line.kind == Kind::Noise);
    let is_progress = |at: usize| {
        let text = lines[at].text;
        let is_dots = text.starts_with('.') && text.bytes().all(|byte| byte == b'.');
        let follows_record =
            at > 0 && lines[at - 1].kind == Kind::Record && lines[at].kind == Kind::Plain;
        let follows_noise = (1..=4).any(|back| at.checked_sub(back).is_some_and(is_noise));
        (is_dots && (follows_record || is_noise(at + 1)))
            || ((is_dots || text.starts_with('\t')) && follows_noise)
    };
    (0..lines.len()).filter(|&at| !is_noise(at) && !is_progress(at)).map(|at| lines[at]).collect()
}

fn messages(lines: &[Line]) -> Outputs {
    let lines = without_noise(lines);
    let messages = lines.chunk_by(|_, next| next.kind == Kind::Plain).map(trimmed);
    let is_message = |lines: &&[Line]| lines.iter().any(|line| !line.is_blank() && !line.is_rule());
    outputs(Form::Log, messages.filter(is_message))
}

fn trimmed<'a, 'b>(lines: &'a [Line<'b>]) -> &'a [Line<'b>] {
    let start = lines.iter().position(|line| !line.is_blank()).unwrap_or(0);
    &lines[start..lines.iter().rposition(|line| !line.is_blank()).map_or(start, |last| last + 1)]
}

fn blocks<'a, 'b>(lines: &'a [Line<'b>], divides: impl Fn(&Line) -> bool) -> Vec<&'a [Line<'b>]> {
    lines.split(|line| divides(line)).map(trimmed).filter(|block| !block.is_empty()).collect()
}

fn outputs<'a>(form: Form, groups: impl IntoIterator<Item = &'a [Line<'a>]>) -> Outputs {
    let text = |lines: &[Line]| Text {
        text: lines.iter().map(|line| line.text).collect::<Vec<_>>().join("\n"),
        line: lines.first().map_or(1, |line| line.number),
        ..Text::default()
    };
    Outputs::new(form, groups.into_iter().map(text).collect())
}

fn is_one_text(lines: &[Line]) -> bool {
    let structured = lines.iter().filter(|line| STRUCTURED.is_match(line.text.trim_end())).count();
    let scraps = lines.iter().filter(|line| line.text.trim().chars().nth(3).is_none()).count();
    let is_numbered = lines.iter().all(|line| {
        line.text.starts_with(|c: char| c.is_ascii_digit()) || line.text.starts_with("- ")
    });
    lines.len() > 1
        && ((2 * structured > lines.len() && !is_numbered)
            || (lines.len() >= 8 && 2 * scraps > lines.len())
            || is_wrapped(lines)
            || ends_in_a_loop(lines))
}

/// Each line ends where its next word would not have fitted, and most end inside a sentence.
fn is_wrapped(lines: &[Line]) -> bool {
    let width_of = |text: &str| text.trim_end().chars().count();
    let width = lines.iter().map(|line| width_of(line.text)).max().unwrap_or(0);
    let is_full = |pair: &[Line]| {
        let next_word = pair[1].text.split(' ').next().unwrap_or_default();
        width_of(pair[0].text) + 1 + width_of(next_word) > width
    };
    let runs_on = |pair: &&[Line]| {
        !pair[0].text.trim_end().ends_with(['.', '!', '?', '"'])
            && pair[1].text.starts_with(char::is_lowercase)
    };
    (30..=132).contains(&width)
        && lines.windows(2).all(is_full)
        && 2 * lines.windows(2).filter(runs_on).count() >= lines.len() - 1
        && lines.iter().any(|line| line.text != lines[0].text)
}

/// Equal lines are the usual result of one prompt in every slot. They are one output's loop if
/// they follow a different start, or if the last of them is cut short.
fn ends_in_a_loop(lines: &[Line]) -> bool {
    const COPIES: usize = 5;
    let texts: Vec<&str> = lines.iter().map(|line| line.text.trim()).collect();
    let Some((last, whole)) = texts.split_last() else { return false };
    (1..=4).any(|period| {
        let Some(tail) =
            whole.len().checked_sub(period * (COPIES - 1)).map(|start| &whole[start..])
        else {
            return false;
        };
        let opening = |text: &str| text.chars().take(12).collect::<String>();
        let has_own_start = tail.iter().all(|text| opening(text) != opening(texts[0]));
        let is_one_word =
            period == 1 && texts.len() >= 12 && !last.contains(' ') && last.len() < 12;
        tail.iter().zip(&tail[period..]).all(|(a, b)| a == b)
            && tail[0].starts_with(last)
            && (has_own_start || is_one_word || tail[0] != *last)
    })
}
