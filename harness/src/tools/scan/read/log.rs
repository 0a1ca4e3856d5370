//! Takes off what terminals, loggers, CI systems and Markdown put around a program's output.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

use super::{Text, pattern};

const TIME: &str = r"(?x:
    (?: [0-9]{4}[-/](?:[0-9]{2}|[A-Z][a-z]{2})[-/][0-9]{2}[T\ _] | [0-9]{2}[-/][0-9]{2}(?:[-/][0-9]{2,4})?\ +
      | [A-Z][a-z]{2}\ +[0-9]{1,2}\  )?
    [0-9]{1,2}:[0-9]{2}:[0-9]{2} (?:[.,:][0-9]+)? (?:Z|\ ?[+-][0-9]{2}:?[0-9]{2}|\ UTC|\ [AP]M)? )";
const LEVEL: &str = "(?:TRACE|DEBUG|INFO|NOTICE|SUCCESS|WARNING|WARN|ERROR|CRITICAL|FATAL)";

/// Escape sequences, also as they look once pasted into a page.
static COLOUR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?:\x1b|\^\[|␛)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B|\x{fffd}\[[0-9;]*m",
    )
});

/// What is put before every line of a process, whatever the line is.
static STAMP: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&format!(
        r"(?x) ^(?: (?:[^\t]+\t[^\t]+\t)? [0-9-]{{10}}T[0-9:.]{{8,}}Z (?:\ std(?:out|err)\ [FP])?
          | \[{TIME}\] | {TIME} (?:\ [a-z0-9.-]+\ [a-z0-9.-]+\[[0-9]+\])? (?::|\ +[|-])? | \[\ *[0-9]+\.[0-9]{{3,}}s?\]
          | \([A-Za-z0-9_\ ]+\ pid=[0-9]+[^)]*\) | [a-z][a-z0-9_.-]*[-_][0-9]+\ +\| | \[pod/[^\]]+\] )(?:\ |$)
        | ^(?: \[rank\ ?[0-9]+\]: | \[[0-9,]+\]<std(?:out|err)>: )\ ?"
    ))
});

/// What a logger puts before the first line of a message.
static RECORD: LazyLock<Regex> = LazyLock::new(|| {
    let source = r"[A-Za-z_][A-Za-z0-9_.<>/-]*";
    pattern(&format!(
        r"(?x) ^(?:
            {LEVEL}:{source}:
          | [IWEF][0-9]{{4}}\ [0-9:.]+\ +[0-9]+\ [^\ \]]+\]\ ?
          | (?:\[?{TIME}\]?:?[\ |-]*)? (?:[0-9]+(?::[0-9]+)?\ +)* (?:{source}\ +[|-]\ +|\ +[A-Za-z]+\ \|\ )?
            (?: \[\ *(?i:{LEVEL})(?:[\ |][^\]]*)?\]:? | {LEVEL}(?::|\ +[|-]|\ |$) | \|\ (?i:{LEVEL})\ +\| ) \ *
            (?:{TIME}\ +)? (?:\[{source}(?::[0-9]+)?\]:?\ + )?
            (?: {source}(?::{source})?:[0-9]+ (?:\ +[|-]|\]|:)? (?:\ |$)
              | [a-z_][a-z0-9_.]*\ +[|-]\  | [a-z_]+(?:\.[a-z0-9_]+)+:\  )? )"
    ))
});

/// Lines that tools print around outputs.
static NOISE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x) [0-9]%\|.*\| | [0-9](?:it/s|s/it)[\],] | ^(?:\([a-z0-9_.-]+\)\ )?(?:[a-z0-9_-]+@[A-Za-z0-9_.-]+:[^\ ]*[$\#]|\$)\ [a-z./]
        | ^(?:llama|llm|ggml|common)_[a-z_]+: | ^(?:print_info|load_tensors|load_backend|system_info|load|main|build|generate|sampler[a-z\ ]*):\ 
        | ^Setting\ `pad_token_id` | ^The\ attention\ mask\ (?:and|is) | ^[^\ ]+\.py:[0-9]+:\ [A-Za-z]*Warning
        | ^(?i:load|download|compil|wait|warm)ing[^.]{0,60}\.{4} | ^Compiler\ status\ PASS | ^(?:PASSED|FAILED)(?:\ |$) | ^=+\ .*(?:passed|failed|session\ starts|summary).*\ =+$ | ^\#\#\[[a-z]+\]",
    )
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// With a time or a process's name.
    Stamped,
    /// The first line of a logger's message.
    Record,
    /// A progress bar, a command or a tool's own chatter.
    Noise,
}

#[derive(Clone, Copy, Debug)]
pub struct Line<'a> {
    pub text: &'a str,
    pub kind: Kind,
    /// From 1.
    pub number: usize,
}

impl Line<'_> {
    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }

    /// `text`, from this line, unless there is nothing in it to scan.
    pub fn unplaced(&self, text: &str) -> Option<Text> {
        let is_empty = self.kind == Kind::Noise || text.trim().is_empty() || self.is_rule();
        (!is_empty).then(|| Text { text: text.into(), line: self.number, ..Text::default() })
    }

    /// A row of dashes or the like, no longer than people make them.
    pub fn is_rule(&self) -> bool {
        let text = self.text.trim();
        let is_drawn_with = |c| "-=*_#~─━═".contains(c) && text.chars().all(|other| other == c);
        text.chars().next().is_some_and(is_drawn_with) && (3..=120).contains(&text.chars().count())
    }
}

pub fn without_colours(contents: &str) -> Cow<'_, str> {
    COLOUR.replace_all(contents, "")
}

pub fn is_log(lines: &[Line]) -> bool {
    let filled = lines.iter().filter(|line| !line.is_blank());
    4 * filled.clone().filter(|line| line.kind != Kind::Plain).count() >= filled.count().max(1)
}

pub fn lines(contents: &str) -> Vec<Line<'_>> {
    let is_quoted = contents.lines().all(|line| line.starts_with('>') || line.trim().is_empty());
    let unquoted = contents.lines().map(|line| match line.strip_prefix('>') {
        Some(rest) if is_quoted => rest.strip_prefix(' ').unwrap_or(rest),
        _ => line,
    });
    let mut lines: Vec<Line> = unquoted.zip(1..).map(|(text, at)| line(text, at)).collect();
    let mut filled = (0..lines.len()).filter(|&at| !lines[at].is_blank());
    let is_fence = |at: &usize| lines[*at].text.starts_with("```");
    if let (Some(first), Some(last)) =
        (filled.next().filter(is_fence), filled.next_back().filter(is_fence))
    {
        lines.truncate(last);
        lines.drain(..=first);
    }
    lines
}

fn line(mut text: &str, number: usize) -> Line<'_> {
    const MOST_STAMPS: usize = 4;
    let mut kind = Kind::Plain;
    for _ in 0..MOST_STAMPS {
        if let Some(prefix) = RECORD.find(text) {
            (text, kind) = (&text[prefix.end()..], Kind::Record);
            break;
        }
        let Some(prefix) = STAMP.find(text) else { break };
        (text, kind) = (&text[prefix.end()..], Kind::Stamped);
    }
    Line { text, kind: if NOISE.is_match(text) { Kind::Noise } else { kind }, number }
}
