//! JSON as servers and loggers write it.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Deserializer, Value};

use crate::support::{Error, Result};

/// The most JSON values in one text. Each takes about 100 bytes once parsed.
const MOST_VALUES: usize = 1 << 22;

static STRING_OR_WORD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("the pattern is valid")
});

/// The values in `text`, one after another.
pub fn values(text: &str) -> Result<Vec<Value>> {
    if text.matches([',', '[', '{']).nth(MOST_VALUES).is_some() {
        let cause = format!("it is past the limit of {MOST_VALUES} values");
        return Err(Error::input(cause, "save one reply on each line, and ask for fewer logprobs"));
    }
    let parse = |text: &str| Deserializer::from_str(text).into_iter().collect::<Result<_, _>>();
    // Python writes non-finite numbers as bare words, which JSON lacks.
    let quoted = |found: &Captures| match &found[0] {
        "-Infinity" => "-9999".to_owned(),
        "NaN" | "Infinity" => "\"NaN\"".to_owned(),
        string => string.to_owned(),
    };
    parse(text).or_else(|_| parse(&STRING_OR_WORD.replace_all(text, quoted))).map_err(|_| {
        Error::input(
            "it is not JSON, or is cut short",
            "save one JSON object on each line, such as {\"request\": ..., \"response\": ...}",
        )
    })
}

/// A body as it was sent: one value, or the list of a stream's server-sent events.
pub fn body(text: &str) -> Option<Value> {
    if text.trim_start().starts_with(['{', '[']) {
        let mut values = values(text).ok()?;
        return if values.len() == 1 { values.pop() } else { Some(values.into()) };
    }
    // A stream that was cancelled may end inside an event.
    let events = text.lines().filter_map(|line| values(line.strip_prefix("data:")?).ok());
    Some(Vec::from_iter(events.flatten())).filter(|events| !events.is_empty()).map(Value::from)
}

/// The first of `candidates` that is there, or else null.
pub fn first<'a>(candidates: impl IntoIterator<Item = &'a Value>) -> &'a Value {
    candidates.into_iter().find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

/// The first of `keys` that `object` has, or else null.
pub fn under<'a>(object: &'a Value, keys: &[&str]) -> &'a Value {
    first(keys.iter().map(|key| &object[key]))
}

/// Empty for anything but a list.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The items of a list, or else the value itself. Empty for null.
pub fn one_or_many(value: &Value) -> &[Value] {
    if value.is_null() || value.is_array() { items(value) } else { std::slice::from_ref(value) }
}

/// Some loggers write every number as a float, or in quotes.
fn as_f64(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

pub fn count(value: &Value) -> Option<usize> {
    as_f64(value).filter(|it| *it >= 0.0 && it.fract() == 0.0).map(|it| it as usize)
}

pub fn id(value: &Value) -> Option<u32> {
    count(value)?.try_into().ok()
}

/// None for an empty list, and for a list of anything else.
pub fn ids(value: &Value) -> Option<Vec<u32>> {
    value.as_array().filter(|ids| !ids.is_empty())?.iter().map(id).collect()
}

pub fn number(value: &Value) -> Option<f32> {
    as_f64(value).map(|value| value as f32)
}

/// Not null, false, zero or empty.
pub fn is_filled(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(list) => !list.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}
