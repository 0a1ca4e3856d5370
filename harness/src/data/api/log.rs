//! A log of requests and replies. A line that cannot be read does not affect the others.

use std::collections::HashMap;

use serde_json::Value;

use super::json::{self, items, one_or_many, under};
use super::reply::Reply;
use super::request::Request;
use super::shapes::pieces;
use super::stream::Choices;
use crate::support::{Error, Result, interrupt};

const REQUESTS: [&str; 3] = ["request", "request_body", "body"];
const REPLIES: [&str; 9] =
    ["response", "reply", "response_body", "chunks", "stream", "events", "chunk", "data", "body"];
const IDS: [&str; 4] = ["request_id", "custom_id", "req_id", "id"];

/// A request, with the completions that it got or the reason that there are none.
pub struct Exchange {
    /// Where it starts, from 1.
    pub line: usize,
    pub id: Option<String>,
    pub request: Request,
    pub replies: Result<Vec<Reply>>,
}

#[derive(Default)]
struct Entry {
    line: usize,
    id: Option<String>,
    request: Request,
    choices: Choices,
    failure: Option<Error>,
}

#[derive(Default)]
struct Log {
    entries: Vec<Entry>,
    /// The last entry with each id, be it the gateway's or the server's.
    by_id: HashMap<Option<String>, usize>,
}

pub fn read(text: &str, most: usize) -> Result<Vec<Exchange>> {
    let mut log = Log::default();
    for (line, record) in records(text) {
        interrupt::check()?;
        match json::values(record) {
            Ok(values) => values.iter().flat_map(one_or_many).for_each(|it| log.add(line, it)),
            Err(error) => {
                log.entries.push(Entry { line, failure: Some(error), ..Entry::default() })
            }
        }
        if log.entries.len() > most {
            return Err(Error::input(format!("it has more than {most} replies"), "split the file"));
        }
    }
    let exchange = |Entry { line, id, request, choices, failure }| {
        let replies = match failure {
            Some(error) if choices.is_empty() => Err(error),
            _ if choices.is_empty() => Err(Error::input(
                "it has a reply of neither tokens nor text, or none",
                "save each reply beside its request, as {\"request\": ..., \"response\": ...}",
            )),
            _ => Ok(choices.finish()),
        };
        Exchange { line, id, request, replies }
    };
    Ok(log.entries.into_iter().map(exchange).collect())
}

/// Each JSON record with its line number. A record may span lines, and a logger's prefix is
/// dropped.
fn records(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let indent = |line: &str| line.len() - line.trim_start_matches([' ', '\t', '\u{a0}']).len();
    let (mut lines, mut end) = ((1..).zip(text.split_inclusive('\n')).peekable(), 0);
    let record = move || {
        let ((number, first), start) = (lines.next()?, end);
        end += first.len();
        let continues = |(_, line): &(usize, &str)| {
            first.trim_end().ends_with(['{', '[', ',', ':'])
                && (indent(line) > indent(first)
                    || line.trim_start().starts_with(['}', ']'])
                    || line.trim().is_empty())
        };
        while let Some((_, line)) = lines.next_if(continues) {
            end += line.len();
        }
        let record = text[start..end].trim().trim_end_matches(',');
        let is_list = record.strip_prefix('[').is_some_and(|it| it.trim_start().starts_with('{'));
        Some((number, &record[record.find('{').filter(|_| !is_list).unwrap_or(0)..]))
    };
    let is_frame = |record: &str| {
        ["", "[", "]", "data: [DONE]"].contains(&record)
            || ["```", "event:", ": ", "#", "//"].iter().any(|start| record.starts_with(start))
    };
    std::iter::from_fn(record).filter(move |(_, record)| !is_frame(record))
}

/// Tries `read` on the contents of each of `wrappers`, innermost first. A body may be stored as a
/// string.
fn unwrapped<T>(value: &Value, wrappers: &[&str], read: &dyn Fn(&Value) -> Option<T>) -> Option<T> {
    wrappers.iter().find_map(|key| {
        let parsed = value[key].as_str().and_then(json::body);
        let inner = Some(parsed.as_ref().unwrap_or(&value[key]));
        let inner = inner.filter(|it| it.is_object() || it[0].is_object() || it[0].is_string())?;
        unwrapped(inner, wrappers, read).or_else(|| read(inner))
    })
}

fn request_in(value: &Value) -> Option<Request> {
    Some(Request::read(value, true))
        .filter(|it| !it.inputs.is_empty() || value["choices"].is_null())
}

/// The chunks of a list may each be kept as the text of an event.
fn pieces_in(body: &Value) -> Option<Vec<Reply>> {
    let chunks =
        one_or_many(body).iter().flat_map(|chunk| match chunk.as_str().and_then(json::body) {
            Some(events) => one_or_many(&events).iter().flat_map(pieces).collect(),
            None if chunk.is_object() => pieces(chunk),
            None => Vec::new(),
        });
    Some(Vec::from_iter(chunks)).filter(|pieces| !pieces.is_empty())
}

/// Whether a line, or what it wraps, is a server's refusal.
fn is_error(value: &Value) -> bool {
    let has_failed = |value: &Value| {
        let status = under(value, &["status", "status_code"]).as_u64();
        let says =
            |it: &Value| !under(it, &["error", "detail"]).is_null() || it["object"] == "error";
        (status >= Some(400) || says(value) || items(value).iter().any(says)).then_some(())
    };
    has_failed(value).or_else(|| unwrapped(value, &REPLIES, &has_failed)).is_some()
}

impl Log {
    fn add(&mut self, line: usize, record: &Value) {
        let failure = is_error(record).then(|| {
            Error::inconclusive("the server answered with an error", "save replies that succeeded")
        });
        let wrapped = unwrapped(record, &REPLIES, &pieces_in);
        let own_id = under(
            record,
            &IDS[..IDS.len() - usize::from(wrapped.is_none() && record["choices"].is_array())],
        );
        let own_id =
            own_id.as_str().map(str::to_owned).or(own_id.as_u64().map(|id| id.to_string()));
        let own_id = own_id.map(|id| id.chars().take(80).collect::<String>());
        let mut request = unwrapped(record, &REQUESTS, &request_in)
            .unwrap_or_else(|| Request::read(record, false));
        if request.inputs.is_empty() {
            request.inputs = Request::read(record, false).inputs;
        }
        let has_request = !request.inputs.is_empty();
        let pieces =
            wrapped.or_else(|| pieces_in(record).filter(|_| failure.is_none())).unwrap_or_default();
        let id = own_id.clone().or_else(|| pieces.first()?.id.clone());

        let is_chunk = pieces.len() == 1 && pieces[0].is_streamed;
        let continued = self.by_id.get(&id).copied().filter(|&at| {
            let choices = &self.entries[at].choices;
            (!has_request || is_chunk && id.is_some() || is_chunk && !choices.is_empty())
                && pieces.first().map_or(id.is_some(), |it| choices.is_continued_by(it))
                && (id.is_some() || !choices.is_empty())
        });
        let at = continued
            .or_else(|| self.awaiting(&own_id).filter(|_| !has_request))
            .unwrap_or_else(|| {
                self.entries.push(Entry { line, request, ..Entry::default() });
                self.entries.len() - 1
            });
        let entry = &mut self.entries[at];
        entry.id = entry.id.take().or(id.clone());
        entry.failure = failure.or(entry.failure.take());
        self.by_id
            .extend([(id, at)].into_iter().chain(pieces.first().map(|it| (it.id.clone(), at))));
        pieces.into_iter().for_each(|piece| entry.choices.add(piece));
    }

    /// The request on the previous line, if it is the only one that a reply without a gateway id
    /// can belong to.
    fn awaiting(&self, id: &Option<String>) -> Option<usize> {
        let waits = |entry: &&Entry| entry.choices.is_empty() && entry.failure.is_none();
        let waiting = self.entries.iter().rev().take(2).take_while(waits).count();
        (waiting == 1 && id.is_none()).then(|| self.entries.len() - 1)
    }
}
