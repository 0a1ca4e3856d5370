//! Finds the outputs in whatever someone pasted or saved.

mod csv;
mod label;
mod labelled;
mod literal;
mod log;
mod plain;
mod printed;
mod records;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use regex::Regex;

use crate::error::{Error, Result};

const MAX_LINES: usize = 1 << 22;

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
    fn new(form: Form, texts: Vec<Text>) -> Self {
        Self { form, texts, unplaced: Vec::new() }
    }
}

/// `contents` has `\n` line ends.
pub fn read(contents: &str, split: Option<Split>) -> Result<Outputs> {
    if contents.lines().nth(MAX_LINES).is_some() {
        return Err(Error::input(format!("it is past the limit of {MAX_LINES} lines"), "split it"));
    }
    if let Some(split) = split {
        return Ok(plain::split(contents, split));
    }
    if let Some(texts) = csv::read(contents) {
        return Ok(Outputs::new(Form::Csv, texts));
    }
    match printed::whole_file(contents)? {
        Some(printed::Found::Texts(texts)) => Ok(Outputs::new(Form::Values, texts)),
        Some(printed::Found::Log(messages)) => Ok(read_lines(&messages)),
        None => Ok(read_lines(contents)),
    }
}

fn read_lines(contents: &str) -> Outputs {
    let contents = log::without_colours(contents);
    let lines = log::lines(&contents);
    labelled::read(&lines).or_else(|| printed::among(&lines)).unwrap_or_else(|| plain::read(&lines))
}

/// In `source`, `\ ` is any space, since pasting from a page turns some into no-break ones.
fn pattern(source: &str) -> Regex {
    Regex::new(&source.replace(r"\ ", r"[\p{Zs}\x{200b}]")).expect("a built-in pattern is valid")
}

/// Whether a string is more than a name, a path or a setting.
pub fn is_prose(text: &str) -> bool {
    let is_long = text.chars().nth(23).is_some();
    text.split_whitespace().nth(3).is_some()
        || (is_long && !text.contains(['/', '_', '.']))
        || text.chars().filter(|c| !c.is_ascii()).nth(7).is_some()
}
