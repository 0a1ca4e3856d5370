//! One forgiving parser for JSON and for what Python prints, either of which may be cut off or
//! wrapped.

use crate::support::{Error, Result};

const MAX_DEPTH: usize = 128;
const MAX_VALUES: usize = 1 << 24;
/// This many bare words in a row are prose, so the value was cut off before them.
const PROSE_WORDS: usize = 4;
/// Marks a line as the start of a log's next message, which no string runs into.
pub const NEW_MESSAGE: char = '\u{1e}';

#[derive(Debug, PartialEq)]
pub enum Value<'a> {
    Text {
        text: String,
        /// How many line breaks came before it.
        line: usize,
    },
    /// A number, a constant or a name.
    Bare(&'a str),
    List(Vec<Value<'a>>),
    /// A dict, or an object's keyword arguments.
    Map(Vec<(String, Value<'a>)>),
}

impl<'a> Value<'a> {
    pub fn get(&self, key: &str) -> Option<&Value<'a>> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value)
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text { text, .. } = self { Some(text) } else { None }
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    pub fn as_index(&self) -> Option<usize> {
        if let Self::Bare(word) = self { word.parse().ok() } else { None }
    }

    /// The line of the first string that is `wanted`.
    pub fn line_of(&self, wanted: &str) -> Option<usize> {
        match self {
            Self::Text { text, line } => (text == wanted).then_some(*line),
            Self::Bare(_) => None,
            Self::List(items) => items.iter().find_map(|item| item.line_of(wanted)),
            Self::Map(entries) => entries.iter().find_map(|(_, value)| value.line_of(wanted)),
        }
    }

    pub fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Text { text, .. } => text.as_str().into(),
            Self::Bare(word) => word.to_lowercase().parse().unwrap_or_default(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(entries) => {
                entries.iter().map(|(key, value)| (key, value.to_json())).collect()
            }
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Bare("null" | "None"))
    }
}

pub struct Parser<'a> {
    pub rest: &'a str,
    pub line: usize,
    is_cut: bool,
    values: usize,
}

impl<'a> Parser<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { rest: source, line: 0, is_cut: false, values: 0 }
    }

    pub fn skip(&mut self, bytes: usize) -> &'a str {
        let (skipped, rest) = self.rest.split_at(bytes);
        self.line += skipped.matches('\n').count();
        self.rest = rest;
        skipped
    }

    pub fn skip_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        self.skip(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()))
    }

    /// Takes at least one character, if there is one.
    pub fn value(&mut self) -> Result<Value<'a>> {
        self.is_cut = false;
        self.nested(0)
    }

    /// Whether the last value was left open.
    pub fn was_cut(&self) -> bool {
        self.is_cut
    }

    fn nested(&mut self, depth: usize) -> Result<Value<'a>> {
        if depth > MAX_DEPTH {
            return Err(Error::input(
                format!("line {} is nested past the limit of {MAX_DEPTH} levels", self.line + 1),
                "if the file is plain text, add --split lines, blocks or whole",
            ));
        }
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(Error::input(
                format!("it is past the limit of {MAX_VALUES} values"),
                "split it",
            ));
        }
        if self.rest.starts_with("b'") || self.rest.starts_with("b\"") {
            self.skip(1);
            let (line, latin) = (self.line, self.string());
            let bytes: Vec<u8> = latin.chars().map(|c| c as u8).collect();
            return Ok(Value::Text { text: String::from_utf8_lossy(&bytes).into_owned(), line });
        }
        match self.rest.chars().next() {
            None => Ok(Value::Bare("")),
            Some('\'' | '"' | '‘' | '“') => {
                Ok(Value::Text { line: self.line, text: self.string() })
            }
            Some('[' | '(' | '{') => self.container(depth),
            Some(first) => {
                let word = self.skip_while(|c| !is_space(c) && !",:=()[]{}".contains(c));
                match word {
                    "" => Ok(Value::Bare(self.skip(first.len_utf8()))),
                    _ if self.rest.starts_with('(') => self.container(depth),
                    _ => Ok(Value::Bare(word)),
                }
            }
        }
    }

    fn container(&mut self, depth: usize) -> Result<Value<'a>> {
        self.skip(1);
        let (mut items, mut entries) = (Vec::new(), Vec::new());
        let (mut words, mut has_commas) = (0, false);
        // pprint spreads one string over several, and NumPy leaves out the commas between items.
        let mut follows_directly = Vec::new();
        while !self.is_cut {
            let has_comma = self.skip_while(|c| is_space(c) || c == ',').contains(',');
            if self.rest.starts_with([']', ')', '}']) {
                self.skip(1);
                break;
            }
            if self.rest.is_empty() || words == PROSE_WORDS {
                self.is_cut = true;
                break;
            }
            has_commas |= has_comma;
            let item = self.nested(depth + 1)?;
            if !self.is_cut && self.rest.trim_start_matches(' ').starts_with([':', '=']) {
                self.skip_while(|c| c == ' ');
                self.skip(1);
                self.skip_while(is_space);
                let key = match item {
                    Value::Text { text, .. } => text,
                    Value::Bare(word) => word.to_owned(),
                    _ => String::new(),
                };
                entries.push((key, self.nested(depth + 1)?));
                words = 0;
            } else if let (false, Some((_, Value::Text { text, .. })), Some(more)) =
                (has_comma, entries.last_mut(), item.as_str())
            {
                text.push_str(more);
            } else {
                let is_word =
                    matches!(item, Value::Bare(word) if word.starts_with(char::is_alphabetic));
                words = if is_word && !has_comma { words + 1 } else { 0 };
                follows_directly.push(!has_comma);
                items.push(item);
            }
        }
        let holds_more = items.iter().any(|item| !matches!(item, Value::Bare(_)));
        Ok(match entries.is_empty() || holds_more {
            true => Value::List(join_pieces(items, &follows_directly, has_commas)),
            false => Value::Map(entries),
        })
    }

    fn string(&mut self) -> String {
        let close = match self.next_char() {
            Some('‘') => '’',
            Some('“') => '”',
            other => other.unwrap_or('"'),
        };
        let mut text = String::new();
        loop {
            match self.next_char() {
                Some(c) if c == close && self.ends_string() => return text,
                Some('\\') => self.escape(&mut text),
                Some('\n')
                    if self.rest.starts_with(NEW_MESSAGE) || self.rest.starts_with("{\"") =>
                {
                    break;
                }
                // A printed string has no line breaks of its own, so this one is from wrapping.
                Some('\n') if text.ends_with(' ') || self.rest.starts_with(' ') => {}
                Some('\n') if !self.rest.is_empty() => text.push(' '),
                Some('\n') | None => break,
                Some(c) => text.push(c),
            }
        }
        self.is_cut = true;
        text
    }

    /// Someone who typed the list may not have escaped its apostrophes.
    fn ends_string(&self) -> bool {
        let after = self.rest.trim_start_matches([' ', '\t']);
        let starts_more = |word: &str| {
            let name = word.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
            name.len() < word.len() && name.starts_with(['=', ':'])
        };
        after.is_empty()
            || after.starts_with([',', ':', ']', ')', '}', '>', '\n'])
            || (after.len() < self.rest.len()
                && (after.starts_with(['\'', '"', '(', '|']) || starts_more(after)))
    }

    fn next_char(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.skip(next.len_utf8());
        Some(next)
    }

    fn escape(&mut self, text: &mut String) {
        let Some(letter) = self.next_char() else { return };
        let code = match letter {
            'n' => Some(0x0a),
            't' => Some(0x09),
            'r' => Some(0x0d),
            'b' => Some(0x08),
            'f' => Some(0x0c),
            '\\' | '/' | '\'' | '"' => Some(letter.into()),
            'x' => self.hex(2),
            'u' => self.hex(4).map(|unit| self.with_low_surrogate(unit)),
            'U' => self.hex(8),
            _ => None,
        };
        match code {
            Some(code) => text.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)),
            None => text.extend(['\\', letter]),
        }
    }

    fn hex(&mut self, digits: usize) -> Option<u32> {
        let code = u32::from_str_radix(self.rest.get(..digits)?, 16).ok()?;
        self.skip(digits);
        Some(code)
    }

    fn with_low_surrogate(&mut self, high: u32) -> u32 {
        let digits = self.rest.strip_prefix("\\u").and_then(|rest| rest.get(..4));
        match (high, digits.and_then(|digits| u32::from_str_radix(digits, 16).ok())) {
            (0xd800..0xdc00, Some(low @ 0xdc00..0xe000)) => {
                self.skip(6);
                0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00)
            }
            _ => high,
        }
    }
}

pub fn is_space(c: char) -> bool {
    c.is_whitespace() || c == NEW_MESSAGE
}

/// pprint breaks a string after a space, which tells its pieces from an array's items.
fn join_pieces<'a>(items: Vec<Value<'a>>, follows: &[bool], has_commas: bool) -> Vec<Value<'a>> {
    let mut joined: Vec<Value> = Vec::new();
    for (item, &follows_directly) in items.into_iter().zip(follows) {
        match (joined.last_mut(), item.as_str()) {
            (Some(Value::Text { text, .. }), Some(more))
                if follows_directly && (has_commas || text.ends_with(char::is_whitespace)) =>
            {
                text.push_str(more);
            }
            _ => joined.push(item),
        }
    }
    joined
}
