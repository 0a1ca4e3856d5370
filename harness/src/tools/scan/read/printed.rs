//! JSON and printed Python values, alone in a file or among other lines.

use std::sync::LazyLock;

use regex::Regex;

use super::literal::{NEW_MESSAGE, Parser, Value, is_space};
use super::log::{Kind, Line};
use super::records::{Collector, PROMPT_KEYS};
use super::{Form, Outputs, Text, is_prose, pattern};
use crate::support::Result;

/// The start of a list of strings, of a dict, or of an object with keyword arguments.
const OPENING: &str = r#"(?:[\[(][\s\x1e]*)*(?:\[[\s\x1e]*(?:b|np\.str_\(|\(|null,\s*|None,\s*)?['"‘“]|\{[\s\x1e]*(?:['"]|[0-9]+: )|[A-Z][A-Za-z]+\([a-z_]+=)"#;
static ANYWHERE: LazyLock<Regex> = LazyLock::new(|| pattern(OPENING));
static AT_START: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r#"^(?:{OPENING}|\(['"])"#)));
static NOT_OUTPUTS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?i)(?:prompts?|inputs?|questions?|args|argv|command|kwargs|config|request|arr\[[^\]]*\])[ :=]*$",
    )
});
static BETWEEN_ITEMS: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(['"]),\s+['"]"#));

pub enum Found {
    Texts(Vec<Text>),
    /// The messages of a log that was written as JSON, one a line.
    Log(String),
}

/// Reads a file that holds values and nothing else.
pub fn whole_file(contents: &str) -> Result<Option<Found>> {
    let mut parser = Parser::new(contents);
    let mut values = Vec::new();
    loop {
        parser.skip_while(|c| is_space(c) || c == ',');
        let is_string = parser.rest.starts_with(['"', '\'']);
        if parser.rest.is_empty() {
            break;
        } else if parser.rest.starts_with("[]") || parser.rest.starts_with("{}") {
            parser.skip(2);
            continue;
        } else if !is_string && !AT_START.is_match(parser.rest) {
            return Ok(None);
        }
        let first_line = parser.line;
        let value = parser.value()?;
        // Lines of dialogue start with a quote too.
        if is_string && (parser.was_cut() || parser.line > first_line) {
            return Ok(None);
        }
        values.push(value);
    }
    if contents.trim().is_empty() {
        return Ok(None);
    }
    if hard_width(contents.lines()).is_some() && values.len() == 1 {
        let lines = super::log::lines(contents);
        if let Some(outputs) = among(&lines) {
            return Ok(Some(Found::Texts(outputs.texts)));
        }
    }
    let mut collector = Collector::default();
    values.iter().for_each(|value| collector.add(value, false, true));
    if collector.texts.is_empty() {
        let messages: Vec<&str> = values.iter().filter_map(log_message).collect();
        if !messages.is_empty() {
            return Ok(Some(Found::Log(messages.join("\n"))));
        }
        values.iter().for_each(|value| collector.add_prose(value));
    }
    collector.texts.iter_mut().for_each(|text| text.line += 1);
    Ok(Some(Found::Texts(collector.texts)))
}

fn log_message<'a>(record: &'a Value) -> Option<&'a str> {
    let message =
        ["message", "msg", "log", "event"].iter().find_map(|key| record.get(key)?.as_str());
    message.map(|message| message.strip_suffix('\n').unwrap_or(message))
}

/// The texts that follow a label, if they are a string, a list of strings or a server's response,
/// and what comes after them.
pub fn after_label(body: &str) -> Option<(Vec<Text>, &str)> {
    let body = body.trim_start();
    let is_string = body.starts_with(['\'', '"']) || body.starts_with("b'");
    if !is_string && !AT_START.is_match(body) {
        return None;
    }
    let mut parser = Parser::new(body);
    let value = parser.value().ok()?;
    let after = parser.rest.lines().next().unwrap_or_default().trim();
    let is_speech = match parser.was_cut() {
        true => parser.line > 0 || body.starts_with('"'),
        false => parser.line > 0 && !parser.rest.trim().is_empty(),
    };
    let goes_on = after.starts_with(',') && !after.contains(['=', ':']) && is_prose(after);
    if is_string
        && (is_speech
            || goes_on
            || (body.starts_with('"') && after.is_empty() && is_prose(parser.rest)))
    {
        return None;
    }
    // A model may itself answer in JSON, under any names.
    let is_response = ["choices", "generated_text", "outputs", "model"]
        .iter()
        .any(|key| value.get(key).is_some())
        || value.get("prompt").is_some()
        || body.starts_with("{'") && PROMPT_KEYS.iter().any(|key| value.get(key).is_some());
    let mut collector = Collector::default();
    if is_response || !matches!(value, Value::Map(_)) {
        collector.add(&value, false, true);
    }
    (!collector.texts.is_empty()).then_some((collector.texts, parser.rest))
}

/// Finds values after prefixes and between other lines. In an output that merely contains a list,
/// as code does, the list is the smaller part.
pub fn among(lines: &[Line]) -> Option<Outputs> {
    let (source, numbers) = joined(lines);
    let mut parser = Parser::new(&source);
    let mut collector = Collector::default();
    let (mut inside, mut outside) = (0, 0);
    let mut has_value = vec![false; numbers.len() + 1];
    while let Some(opening) = ANYWHERE.find(parser.rest) {
        let skipped = parser.skip(opening.start());
        let (earlier, prefix) = skipped.rsplit_once('\n').unwrap_or(("", skipped));
        outside += prose_bytes(earlier);
        let (left, before) = (parser.rest.len(), collector.texts.len());
        let first_line = parser.line;
        let value = parser.value().ok()?;
        has_value[first_line..=parser.line].fill(true);
        let is_streamed = prefix.trim_end().ends_with("data:");
        let is_attached = prefix.ends_with(|c: char| c.is_alphanumeric() || c == ']');
        // Salad has its share of brackets and quotes, but they do not make items.
        let is_stray = parser.was_cut()
            && is_prose(prefix)
            && !matches!(&value, Value::List(items) if items.len() > 1);
        if is_stray && matches!(value, Value::List(_)) {
            outside += left - parser.rest.len();
        } else if !NOT_OUTPUTS.is_match(prefix) {
            collector.add(&value, is_streamed, !is_attached && holds_prose(&value));
        }
        if is_streamed || collector.texts.len() > before {
            inside += left - parser.rest.len();
        } else if !prefix.starts_with(NEW_MESSAGE) && !NOT_OUTPUTS.is_match(prefix) {
            outside += prose_bytes(prefix);
        }
    }
    outside += prose_bytes(parser.rest);
    if collector.texts.is_empty() || (inside < outside && !super::log::is_log(lines)) {
        return None;
    }
    for text in &mut collector.texts {
        text.line = numbers.get(text.line).copied().unwrap_or(1);
    }
    let is_unplaced =
        |line: &&Line| !has_value[numbers.partition_point(|&start| start <= line.number) - 1];
    let unplaced = lines.iter().filter(is_unplaced).filter_map(|line| line.unplaced(line.text));
    Some(Outputs { form: Form::Values, texts: collector.texts, unplaced: unplaced.collect() })
}

fn prose_bytes(text: &str) -> usize {
    text.lines().filter(|line| !line.starts_with(NEW_MESSAGE) && is_prose(line)).map(str::len).sum()
}

fn holds_prose(value: &Value) -> bool {
    match value {
        Value::Text { text, .. } => is_prose(text),
        Value::List(items) => items.iter().any(holds_prose),
        _ => false,
    }
}

/// The lines as one text, with a terminal's wrapping undone and a list's lost start put back, and
/// the number in the file of each of its lines.
fn joined(lines: &[Line]) -> (String, Vec<usize>) {
    let width = hard_width(lines.iter().map(|line| line.text));
    let (mut source, mut numbers) = (String::new(), Vec::new());
    let mut continues = false;
    for line in lines {
        if !continues {
            numbers.push(line.number);
            source.extend(matches!(line.kind, Kind::Record | Kind::Noise).then_some(NEW_MESSAGE));
        }
        source.push_str(line.text);
        continues = width.is_some_and(|width| line.text.chars().count() == width);
        source.extend((!continues).then_some('\n'));
    }
    let has_end = ["']", "\"]"].iter().any(|end| source.trim_end().ends_with(end));
    if let Some(between) = BETWEEN_ITEMS.captures(&source).filter(|_| has_end)
        && !source[..between.get_match().start()].contains('[')
    {
        let opening =
            if source.starts_with(&between[1]) { "[".into() } else { format!("[{}", &between[1]) };
        source.insert_str(0, &opening);
    }
    (source, numbers)
}

/// The width at which a terminal broke the lines, mid-word or not.
fn hard_width<'a>(lines: impl Iterator<Item = &'a str>) -> Option<usize> {
    let widths: Vec<usize> =
        lines.map(|line| line.chars().count()).filter(|&width| width > 0).collect();
    let widest = widths.iter().copied().max()?;
    let full = widths.iter().filter(|&&width| width == widest).count();
    (widest >= 40 && full >= 2 && 3 * full >= 2 * widths.len()).then_some(widest)
}
