//! The texts that a file holds, and what its readers share.

use std::sync::Arc;

use regex::Regex;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Text {
    pub text: String,
    pub prompt: Option<Arc<str>>,
    /// Where the file names it.
    pub slot: Option<usize>,
    /// Where it starts in the file, from 1.
    pub line: usize,
}

/// How plain text divides into outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Split {
    /// Each line is an output, and a blank line is an empty one
    Lines,
    /// Blank lines divide the outputs
    Blocks,
    /// The file is one output
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    /// JSON, or what Python printed.
    Values,
    Csv,
    Labelled,
    Log,
    Lines,
    Blocks,
    Whole,
}

pub struct Outputs {
    pub form: Form,
    pub texts: Vec<Text>,
    /// Lines that are part of no output and no prompt, and are not a tool's own chatter.
    pub unplaced: Vec<Text>,
}

impl Outputs {
    pub fn new(form: Form, texts: Vec<Text>) -> Self {
        Self { form, texts, unplaced: Vec::new() }
    }
}

/// In `source`, `\ ` is any space, since pasting from a page turns some into no-break ones.
pub fn pattern(source: &str) -> Regex {
    Regex::new(&source.replace(r"\ ", r"[\p{Zs}\x{200b}]")).expect("a built-in pattern is valid")
}

/// Whether a string is more than a name, a path or a setting.
pub fn is_prose(text: &str) -> bool {
    let is_long = text.chars().nth(23).is_some();
    text.split_whitespace().nth(3).is_some()
        || (is_long && !text.contains(['/', '_', '.']))
        || text.chars().filter(|c| !c.is_ascii()).nth(7).is_some()
}
