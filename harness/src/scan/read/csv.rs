//! Comma-, semicolon- or tab-separated values whose header names a column of outputs.

use super::Text;
use super::records::{OUTPUT_KEYS, PROMPT_KEYS, SLOT_KEYS};

/// A title, a fence or Excel's `sep=` may come before the header.
const LINES_ABOVE_HEADER: usize = 6;

pub fn read(contents: &str) -> Option<Vec<Text>> {
    if contents.trim_start().starts_with(['[', '{', '(']) {
        return None;
    }
    let contents = contents.trim_end().trim_end_matches("\n```");
    let is_usable = |&(header, number): &(&str, usize)| number == 1 || !header.contains(' ');
    let headers = contents.lines().zip(1..).take(LINES_ABOVE_HEADER + 1);
    headers.filter(is_usable).find_map(|(header, number)| below(header, number, contents))
}

fn below(header: &str, number: usize, contents: &str) -> Option<Vec<Text>> {
    let separator = ['\t', ';', ','].into_iter().find(|&c| header.contains(c))?;
    let names: Vec<String> = header
        .split(separator)
        .map(|name| name.trim().trim_matches('"').to_lowercase().replace(' ', "_"))
        .collect();
    let column =
        |keys: &[&str]| keys.iter().find_map(|key| names.iter().position(|name| name == key));
    let is_name = |name: &String| {
        name.len() <= 32 && name.chars().all(|c| c.is_alphanumeric() || "_-./()".contains(c))
    };
    let output = column(&OUTPUT_KEYS).filter(|_| {
        names.iter().all(is_name) && names.iter().filter(|name| !name.is_empty()).count() > 1
    })?;
    let (prompt, slot) = (column(&PROMPT_KEYS), column(&SLOT_KEYS));
    let text = |(line, fields): (usize, Vec<String>)| Text {
        text: fields.get(output).cloned().unwrap_or_default(),
        prompt: prompt.and_then(|at| Some(fields.get(at)?.as_str().into())),
        slot: slot.and_then(|at| fields.get(at)?.trim().parse().ok()),
        line,
    };
    Some(rows(contents, separator).into_iter().filter(|row| row.0 > number).map(text).collect())
}

/// Each row that holds anything, with the line on which it starts.
fn rows(contents: &str, separator: char) -> Vec<(usize, Vec<String>)> {
    let (mut rows, mut fields, mut field) = (Vec::new(), Vec::new(), String::new());
    let (mut line, mut start, mut is_quoted) = (1, 1, false);
    let mut chars = contents.chars().chain(['\n']).peekable();
    while let Some(c) = chars.next() {
        line += usize::from(c == '\n');
        match c {
            '"' if is_quoted && chars.next_if_eq(&'"').is_some() => field.push('"'),
            '"' if is_quoted || field.is_empty() => is_quoted = !is_quoted,
            '\n' if !is_quoted || chars.peek().is_none() => {
                fields.push(std::mem::take(&mut field));
                rows.push((start, std::mem::take(&mut fields)));
                start = line;
            }
            _ if c == separator && !is_quoted => fields.push(std::mem::take(&mut field)),
            _ => field.push(c),
        }
    }
    rows.retain(|(_, fields)| fields.iter().any(|field| !field.trim().is_empty()));
    rows
}
