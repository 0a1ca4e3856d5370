//! `--prompts`: one prompt a line, JSON, JSON Lines, CSV or TSV.

use std::path::Path;

use indicatif::HumanBytes;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::definition::{LARGEST_FILE, MOST_PROMPTS};
use super::prompt::{Prompt, name_the_unnamed};
use crate::support::{Error, Result, input, input::Table};

/// Tokenising takes about a hundred times a text's size in memory.
const LONGEST_TEXT: usize = 8 << 20;
/// The most values in a JSON file. Each takes about 70 bytes once parsed.
const MOST_VALUES: usize = 1 << 23;
const COLUMNS: [&str; 2] = ["prompt", "text"];
const SHAPES: &str = "write each prompt as a string, a list of ids, a list of chat messages, \
    or an object with `text`, `ids` or `messages`";

pub fn read(path: &Path) -> Result<Vec<Prompt>> {
    let text = input::read_text(path, LARGEST_FILE)?;
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut prompts = parse(&text, &extension).map_err(|e| e.within(input::name(path)))?;
    if prompts.is_empty() {
        return Err(Error::input(
            format!("{} holds no prompts", input::name(path)),
            "write one prompt a line, or leave --prompts out to use the scenario's own",
        ));
    }
    name_the_unnamed(&mut prompts);
    Ok(prompts)
}

fn parse(text: &str, extension: &str) -> Result<Vec<Prompt>> {
    let text = &input::unfenced(text);
    let named_table = matches!(extension, "csv" | "tsv");
    if matches!(extension, "json" | "jsonl" | "ndjson") || !named_table && looks_like_json(text) {
        return from_json(text);
    }
    // With another extension, as in Excel's "Unicode Text", the file is a table only if its header
    // cannot be a sentence.
    let is_plainly_table = |table: &Table| {
        let is_known = |name: &String| [COLUMNS, ["name", "chat"]].concat().contains(&&**name);
        let is_sentence = table.header.contains(", ") && !table.names.iter().all(is_known);
        !table.has_title && table.names.len() > 1 && !is_sentence
    };
    let mut tables = Table::readings(text).filter(|table| named_table || is_plainly_table(table));
    match tables.find_map(|table| Some((table.column(&COLUMNS)?, table))) {
        Some((column, table)) => from_table(&table, column),
        None if named_table && !text.trim().is_empty() => Err(Error::input(
            "it has no column named prompt or text",
            "give the prompts' column one of those headers; for one prompt a line, name the file .txt",
        )),
        None => {
            collect(text.lines().filter(|line| !line.trim().is_empty()).map(|it| Ok(plain(it))))
        }
    }
}

/// Nobody sees a space at the end of a line or a cell, yet it would be a token.
fn plain(text: &str) -> Prompt {
    Prompt { text: Some(text.trim_end().to_owned()), ..Prompt::default() }
}

/// Stops as soon as a limit is passed.
fn collect(prompts: impl Iterator<Item = Result<Prompt>>) -> Result<Vec<Prompt>> {
    let checked = |(index, prompt): (usize, Result<Prompt>)| match prompt? {
        _ if index == MOST_PROMPTS => Err(too_many("prompts", MOST_PROMPTS)),
        Prompt { text: Some(text), .. } if text.len() > LONGEST_TEXT => Err(Error::input(
            format!("prompt {index} is past the limit of {}", HumanBytes(LONGEST_TEXT as u64)),
            "shorten it",
        )),
        prompt => Ok(prompt),
    };
    prompts.enumerate().map(checked).collect()
}

fn too_many(what: &str, limit: usize) -> Error {
    Error::input(format!("it is past the limit of {limit} {what}"), "give fewer prompts")
}

fn from_table(table: &Table, column: usize) -> Result<Vec<Prompt>> {
    let (name, chat) = (table.column(&["name"]), table.column(&["chat"]));
    let prompts = table.records().filter_map(|record| {
        let refusal = |what: &str, remedy| {
            Some(Err(Error::input(format!("line {} {what}", record.line), remedy)))
        };
        let cell =
            |column: Option<usize>| column.and_then(|at| record.fields.get(at)).unwrap_or("");
        let last = record.fields.iter().next_back().unwrap_or_default();
        if record.source.ends_with(&format!("\"{}", last.replace('"', "\"\""))) && !last.is_empty()
        {
            return refusal(
                "opens a quote that is never closed",
                "close it, or copy the whole file again",
            );
        }
        if record.fields.iter().skip(table.names.len()).any(|extra| !extra.trim().is_empty()) {
            return refusal(
                "has more cells than the header",
                "put a prompt that holds a separator in double quotes",
            );
        }
        let chat = match cell(chat).trim().to_lowercase().as_str() {
            "true" | "yes" | "1" => true,
            "false" | "no" | "0" | "" => false,
            _ => return refusal("has neither true nor false under `chat`", "write true or false"),
        };
        let text = Some(cell(Some(column))).filter(|text| !text.trim().is_empty())?;
        Some(Ok(Prompt { name: cell(name).trim().to_owned(), chat, ..plain(text) }))
    });
    collect(prompts)
}

/// True for truncated JSON too, whose lines must not be read as prompts.
fn looks_like_json(text: &str) -> bool {
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let (first, second) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());
    let mut values = serde_json::Deserializer::from_str(first).into_iter::<IgnoredAny>();
    let is_sound_so_far = values.find_map(Result::err).is_none_or(|error| error.is_eof());
    matches!(start.as_str(), "{\"" | "[\"" | "[{" | "[[") && is_sound_so_far
        || first.ends_with('}') && second.starts_with("{\"") && second.ends_with('}')
}

fn from_json(text: &str) -> Result<Vec<Prompt>> {
    // Values are counted before parsing, by the punctuation that precedes each one outside a
    // string.
    let (mut in_string, mut is_escaped) = (false, false);
    let starts_value = |&byte: &u8| {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        !in_string && b",[".contains(&byte)
    };
    if text.bytes().filter(starts_value).count() > MOST_VALUES {
        return Err(too_many("values", MOST_VALUES));
    }
    let values = serde_json::Deserializer::from_str(text).into_iter().take(MOST_PROMPTS + 1);
    let values = values.collect::<Result<_, _>>().map_err(|error| {
        Error::input(
            format!("it is cut short, or not valid JSON: {error}"),
            "correct that line, or copy the whole file again",
        )
    })?;
    collect(entries(values).into_iter().enumerate().map(prompt))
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

fn prompt((index, value): (usize, Value)) -> Result<Prompt> {
    let key_for = |value: &Value| value.as_array().and_then(|v| key_of(v)).unwrap_or("text");
    let mut fields = serde_json::Map::new();
    match value {
        // Data sets carry other columns too, so unknown keys are passed over.
        Value::Object(given) => {
            for (key, value) in given {
                let key = match key.as_str() {
                    "prompt" => key_for(&value),
                    "input_ids" | "token_ids" | "prompt_token_ids" => "ids",
                    "name" | "text" | "chat" | "ids" | "messages" | "length" | "forced_ids" => &key,
                    _ => continue,
                };
                fields.insert(key.to_owned(), value);
            }
        }
        bare => _ = fields.insert(key_for(&bare).to_owned(), bare),
    }
    serde_json::from_value(Value::Object(fields))
        .map_err(|error| Error::input(format!("prompt {index}: {error}"), SHAPES))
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
            ("id,Prompt\n1,one \n,\n2,\"[two]\"\n", "csv"),
            ("Night run\nsep=;\n\"Text\";note\none;a, b\n[two];\n", "csv"),
            ("prompt\tlabel\none\t1\n[two]\t2", "txt"),
            ("prompt\none\n\n[two]", "tsv"),
            ("id, prompt\n1, one\n2, \"[two]\"", "csv"),
            ("chat, prompt\nno, one\nno, [two]", ""),
            ("Here:\n```csv\nprompt,id\none,1\n[two],2\n```\nEnjoy", "csv"),
            ("```csv\nprompt,id\none,1\n[two],2\n```\n", "md"),
            ("```json\n[\"one\", \"[two]\"]\n```", "json"),
            ("```\none\n[two]\n```", "txt"),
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
    fn a_cell_may_hold_separators_quotes_and_line_breaks() {
        let texts = |csv| parse(csv, "csv").unwrap().into_iter().map(|it| it.text.unwrap());
        assert!(texts("text,n\n\"a, \"\"b\"\"\nc\",1\n5\" nail,2").eq(["a, \"b\"\nc", "5\" nail"]));
        assert!(texts("prompt\na, b; c\n\"\"\"d\"\"\"").eq(["a, b; c", "\"d\""]));
    }

    #[test]
    fn a_prompt_can_ask_for_the_chat_template() {
        assert!(parse(r#"{"prompt": "hi", "chat": true}"#, "jsonl").unwrap()[0].chat);
        assert!(parse("prompt,chat\nhi,TRUE", "csv").unwrap()[0].chat);
    }

    #[test]
    fn prose_that_resembles_another_layout_stays_prose() {
        for first in ["[[Paris]] is in", "[\"a\"] is a list of", "Text, context and subtext"] {
            assert_eq!(parse(&format!("{first}\nmore"), "txt").unwrap().len(), 2, "{first}");
        }
    }

    #[test]
    fn a_damaged_file_is_refused_rather_than_read_as_lines() {
        for (text, extension, cause) in [
            ("[\"one\", \"tw", "json", "not valid JSON"),
            ("{\"text\": \"one\"}\n{\"text\": \"tw\n", "txt", "not valid JSON"),
            ("{\"text\": \"on\n", "", "not valid JSON"),
            ("ne\"}\n{\"text\": \"two\"}", "", "not valid JSON"),
            ("question,answer\none,two", "csv", "no column named prompt or text"),
            ("id,text\n\n1,one, two", "csv", "line 3 has more cells"),
            ("id,text\n1,\"one\n2,two\n", "csv", "line 2 opens a quote"),
        ] {
            let error = parse(text, extension).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
