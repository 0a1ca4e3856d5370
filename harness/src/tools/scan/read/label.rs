//! Recognises the label that starts a line, such as `Output 3:` or `==USER 3 - PROMPT`.

use std::sync::LazyLock;

use regex::Regex;

use super::log::{Kind, Line};
use super::pattern;

const OUTPUT_WORDS: [&str; 14] = [
    "output",
    "generated",
    "generation",
    "completion",
    "continuation",
    "decoded",
    "response",
    "prediction",
    "assistant",
    "answer",
    "result",
    "reply",
    "text",
    "out",
];
const PROMPT_WORDS: [&str; 5] = ["prompt", "input", "question", "query", "human"];
const SLOT_WORDS: [&str; 13] = [
    "slot", "user", "row", "sample", "sequence", "seq", "request", "req", "index", "idx", "item",
    "beam", "batch",
];
const FILLER_WORDS: [&str; 8] = ["for", "of", "the", "from", "model", "final", "repeat", "id"];

/// Up to a colon or an arrow, in brackets, or a whole short line.
static HEAD: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x) ^\ {0,4}(?: (?<pair>(?i:batch):\ *[0-9]+,?\ +(?i:user|slot|row):\ *[0-9]+) :?
        | \[(?<bracketed>[A-Za-z0-9\ _=\#,/:-]{1,40})\]:?
        | (?<before>[A-Za-z0-9\ _=\#*>,/|\[\]-]{1,60}?) (?:\([^()]{0,40}\)\ *)? (?::(?:\*\*)?|\ ->|\ =>|\ =\ |\t)
        | (?<whole>[A-Za-z0-9\ _=\#*<>~─━,/|-]{1,160}) (?:\([^()]{0,40}\)[\ =*-]*)? $ )\ ?",
    )
});
static PART: LazyLock<Regex> = LazyLock::new(|| pattern("[A-Za-z]+|[0-9]+"));
static INSIDE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?i)[\ ,;|](?:generated(?:[\ _]text)?|output(?:[\ _]text)?|completion|response|text)(?:\ ?(?:[:=]|->)\ *(?<quote>['"])|:\ |:$)"#,
    )
});
static NAMED_SLOT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?i)(?:^|[^a-z])(?:slot|user|row|seq|sequence|sample)(?:_id)?[\ =:#_]{0,2}([0-9]+)")
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Prompt,
    /// A bare number.
    Index,
    /// A slot's name, above its prompt and output or before the output itself.
    Slot,
    Output,
}

#[derive(Clone, Copy, Debug)]
pub struct Label<'a> {
    pub role: Role,
    /// The word that gave it its role.
    pub word: &'static str,
    /// As "Outputs:", above several.
    pub is_plural: bool,
    pub slot: Option<usize>,
    /// A prompt earlier on the same line.
    pub prompt: Option<&'a str>,
    pub rest: &'a str,
}

pub fn of<'a>(line: &Line<'a>) -> Option<Label<'a>> {
    if line.kind == Kind::Noise {
        return None;
    }
    let first = head(line.text).map(|outer| match (outer.role, head(outer.rest)) {
        (Role::Slot | Role::Index, Some(inner))
            if matches!(
                inner.word,
                "prompt" | "output" | "generated" | "response" | "completion"
            ) =>
        {
            Label { slot: outer.slot, ..inner }
        }
        _ => outer,
    });
    match first {
        Some(label) if label.role == Role::Prompt => {
            let output = inside(label.rest, true).map(|(before, output)| Label {
                slot: label.slot,
                prompt: Some(
                    before.trim_end_matches(|c: char| c.is_whitespace() || ",;|".contains(c)),
                ),
                ..output
            });
            output.or(first)
        }
        Some(_) => first,
        None => {
            let (_, output) = inside(line.text, line.kind != Kind::Plain)?;
            let is_in_a_value =
                line.text[..line.text.len() - output.rest.len()].contains(['(', '{']);
            (!is_in_a_value && (line.kind != Kind::Plain || output.slot.is_some()))
                .then_some(output)
        }
    }
}

/// An output's label in the middle of a line, and what came before it.
fn inside(text: &str, may_be_unquoted: bool) -> Option<(&str, Label<'_>)> {
    let found = INSIDE.captures(text)?;
    let before = &text[..found.get_match().start()];
    let slot = NAMED_SLOT.captures(before).and_then(|named| named[1].parse().ok());
    let start = match found.name("quote") {
        Some(quote) => quote.start(),
        None if may_be_unquoted || slot.is_some() => found.get_match().end(),
        None => return None,
    };
    Some((
        before,
        Label {
            role: Role::Output,
            word: "output",
            is_plural: false,
            slot,
            prompt: None,
            rest: &text[start..],
        },
    ))
}

fn head(text: &str) -> Option<Label<'_>> {
    let found = HEAD.captures(text)?;
    let name = found.iter().skip(1).flatten().next()?.as_str();
    let parts: Vec<String> =
        PART.find_iter(name).map(|part| part.as_str().to_lowercase()).collect();
    let among = |words: &[&'static str], part: &str| {
        words.iter().copied().find(|word| part == *word || part.strip_suffix('s') == Some(word))
    };
    let first_of = |words: &[&'static str]| {
        words.iter().find_map(|word| parts.iter().find_map(|part| among(&[word], part)))
    };
    let numbers: Vec<(usize, usize)> =
        parts.iter().enumerate().filter_map(|(at, part)| Some((at, part.parse().ok()?))).collect();
    let is_batch = |at: usize| at > 0 && parts[at - 1] == "batch";
    let slot =
        numbers.iter().find(|(at, _)| !is_batch(*at)).or(numbers.first()).map(|number| number.1);
    let (role, word) =
        match (first_of(&OUTPUT_WORDS), first_of(&PROMPT_WORDS), first_of(&SLOT_WORDS)) {
            (None | Some("text"), Some(word), _) => (Role::Prompt, word),
            (Some(word), ..) => (Role::Output, word),
            (_, _, Some(word)) if slot.is_some() => (Role::Slot, word),
            (_, _, Some("user")) => (Role::Prompt, "user"),
            _ if parts.len() == 1 && slot.is_some() && found.name("whole").is_none() => {
                (Role::Index, "")
            }
            _ => return None,
        };
    let is_known = |part: &String| {
        part.starts_with(|c: char| c.is_ascii_digit())
            || [&OUTPUT_WORDS[..], &PROMPT_WORDS, &SLOT_WORDS, &FILLER_WORDS]
                .iter()
                .any(|words| among(words, part).is_some())
    };
    // As in "Neuron output:".
    let named_engine = usize::from(matches!(word, "output" | "generated" | "response"));
    let is_heading =
        slot.is_some() || name.starts_with(['=', '-', '#', '*']) || parts == ["output"];
    let is_plural = parts
        .last()
        .is_some_and(|last| last.ends_with('s') && among(&OUTPUT_WORDS, last).is_some());
    let is_label = parts.len() <= 7
        && numbers.len() <= 2
        && parts.iter().skip(named_engine).all(is_known)
        && (found.name("whole").is_none() || is_heading);
    is_label.then(|| Label {
        role,
        word,
        is_plural,
        slot,
        prompt: None,
        rest: &text[found.get_match().end()..],
    })
}
