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
        return Ok(Outputs { form: Form::Csv, texts });
    }
    match printed::whole_file(contents)? {
        Some(printed::Found::Texts(texts)) => Ok(Outputs { form: Form::Values, texts }),
        Some(printed::Found::Log(messages)) => Ok(read_lines(&messages)),
        None => Ok(read_lines(contents)),
    }
}

fn read_lines(contents: &str) -> Outputs {
    let contents = log::without_colours(contents);
    let lines = log::lines(&contents);
    if let Some(texts) = labelled::read(&lines) {
        return Outputs { form: Form::Labelled, texts };
    }
    if let Some(texts) = printed::among(&lines) {
        return Outputs { form: Form::Values, texts };
    }
    plain::read(&lines)
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a built-in pattern is valid")
}

/// Whether a string is more than a name, a path or a setting.
fn is_prose(text: &str) -> bool {
    let is_long = text.chars().nth(23).is_some();
    text.split_whitespace().nth(3).is_some()
        || (is_long && !text.contains(['/', '_', '.']))
        || text.chars().filter(|c| !c.is_ascii()).nth(7).is_some()
}
