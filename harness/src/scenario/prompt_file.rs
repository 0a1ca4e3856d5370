//! `--prompts`: one prompt a line, JSON, or JSON Lines.

use std::path::Path;

use serde_json::Value;

use super::prompt::{Prompt, name_the_unnamed};
use crate::error::{Error, Result};

const SHAPES: &str = "write each prompt as a string, a list of ids, a list of chat messages, \
    or an object with `text`, `ids` or `messages`";

pub fn read(path: &Path) -> Result<Vec<Prompt>> {
    let text = crate::input::read_text(path, super::LARGEST_FILE)?;
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut prompts = parse(&text, &extension)
        .map_err(|cause| Error::input(format!("{}: {cause}", path.display()), SHAPES))?;
    if prompts.is_empty() {
        return Err(Error::input(
            format!("{} holds no prompts", path.display()),
            "write one prompt a line, or leave --prompts out to use the scenario's own",
        ));
    }
    name_the_unnamed(&mut prompts);
    Ok(prompts)
}

fn parse(text: &str, extension: &str) -> Result<Vec<Prompt>, String> {
    let named_json = matches!(extension, "json" | "jsonl" | "ndjson");
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    let looks_json = matches!(start.as_str(), "{\"" | "[\"" | "[{" | "[[");
    if named_json || looks_json {
        let values: Result<Vec<Value>, _> =
            serde_json::Deserializer::from_str(text).into_iter().collect();
        match values {
            Ok(values) => return entries(values).into_iter().enumerate().map(prompt).collect(),
            Err(error) if named_json => return Err(format!("not valid JSON: {error}")),
            Err(_) => {}
        }
    }
    // Nobody sees a space at the end of a line, yet it would be a token.
    let lines = text.lines().map(str::trim_end).filter(|line| !line.is_empty());
    Ok(lines.map(|line| Prompt { text: Some(line.to_owned()), ..Prompt::default() }).collect())
}

/// A lone list is a list of prompts, unless it is itself one prompt's ids or messages.
fn entries(mut values: Vec<Value>) -> Vec<Value> {
    match &mut values[..] {
        [Value::Array(items)] if key_of(items).is_none() => std::mem::take(items),
        [Value::Object(fields)] if fields.get("prompts").is_some_and(Value::is_array) => {
            entries(fields.remove("prompts").into_iter().collect())
        }
        _ => values,
    }
}

fn key_of(items: &[Value]) -> Option<&'static str> {
    match items.first()? {
        Value::Number(_) => Some("ids"),
        first => first.get("role").map(|_| "messages"),
    }
}

fn prompt((index, value): (usize, Value)) -> Result<Prompt, String> {
    let key_for = |value: &Value| value.as_array().and_then(|v| key_of(v)).unwrap_or("text");
    let mut fields = serde_json::Map::new();
    match value {
        // Data sets carry other columns too, so unknown keys are passed over.
        Value::Object(given) => {
            for (key, value) in given {
                let key = match key.as_str() {
                    "prompt" => key_for(&value),
                    "input_ids" | "token_ids" | "prompt_token_ids" => "ids",
                    "name" | "text" | "ids" | "messages" | "length" | "forced_ids" => &key,
                    _ => continue,
                };
                fields.insert(key.to_owned(), value);
            }
        }
        bare => _ = fields.insert(key_for(&bare).to_owned(), bare),
    }
    serde_json::from_value(Value::Object(fields))
        .map_err(|error| format!("prompt {index}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gives_the_same_prompts() {
        let plain = parse("one \n\n[two]\t\n", "txt").unwrap();
        assert_eq!(plain.len(), 2);
        for (text, extension) in [
            (r#"["one", "[two]"]"#, "json"),
            (r#"{"prompts": ["one", {"text": "[two]"}]}"#, ""),
            ("{\"prompt\": \"one\", \"label\": 3}\n\n{\"text\": \"[two]\"}", "jsonl"),
            ("\"one\"\n\"[two]\"", "jsonl"),
        ] {
            assert_eq!(parse(text, extension).unwrap(), plain, "{text}");
        }
    }

    #[test]
    fn a_lone_list_of_ids_or_messages_is_one_prompt() {
        assert_eq!(parse("[1, 2]", "json").unwrap()[0].ids, Some(vec![1, 2]));
        let chat = parse(r#"[{"role": "user", "content": "hi"}]"#, "json").unwrap();
        assert_eq!(chat[0].messages.as_ref().map(Vec::len), Some(1));
    }

    #[test]
    fn cut_json_is_refused_rather_than_read_as_lines() {
        assert!(parse("[\"one\", \"tw", "json").unwrap_err().contains("not valid JSON"));
    }
}
