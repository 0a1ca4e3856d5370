//! Finds the outputs in whatever someone pasted or saved.

mod csv;
mod label;
mod labelled;
mod literal;
mod log;
mod outputs;
mod plain;
mod printed;
mod records;
#[cfg(test)]
mod tests;

use outputs::pattern;
pub use outputs::{Form, Outputs, Split, Text, is_prose};

use crate::support::{Error, Result};

const MAX_LINES: usize = 1 << 22;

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
