//! Keeps users' and models' text from acting on a terminal, a CI runner or a shell.

use std::sync::LazyLock;

use regex::Regex;

/// Control characters, and those that reorder the text around them.
fn acts_on_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}')
}

/// Text on one line, with control characters spelled out.
pub fn terminal_line(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if acts_on_terminal(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// As [`terminal_line`], but line breaks stay.
pub fn terminal_block(text: &str) -> String {
    text.lines().map(terminal_line).collect::<Vec<_>>().join("\n")
}

/// Text, in which bytes that are no whole character are spelled as `<0xE4>`.
pub fn bytes(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text += chunk.valid();
        text.extend(chunk.invalid().iter().map(|byte| format!("<0x{byte:02X}>")));
    }
    text
}

/// Defuses what CI runners take from a job's output as commands: GitHub's `::error::` at the start
/// of a line, and `##[error]` or `##vso[...]` anywhere. JSON keeps its meaning.
pub fn ci_log(text: &str) -> String {
    static COMMANDS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        [r"(?mR)^(\s*)::", r"##([a-z]*\[)"].map(|it| Regex::new(it).expect("the pattern is fixed"))
    });
    COMMANDS[1].replace_all(&COMMANDS[0].replace_all(text, r"$1\::"), r"#\u0023$1").into_owned()
}

/// A command that a POSIX shell splits back into `words`.
pub fn shell_command<S: AsRef<str>>(words: &[S]) -> String {
    let quote = |word: &S| {
        let word = word.as_ref();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./,:=@+%".contains(c);
        if !word.is_empty() && word.chars().all(is_plain) {
            word.to_owned()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_cannot_reach_the_terminal() {
        assert_eq!(terminal_line("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn no_line_is_a_command_to_a_ci_runner() {
        assert_eq!(ci_log("::error::a::b\n \u{a0}::stop"), "\\::error::a::b\n \u{a0}\\::stop");
        let json = ci_log(r####"["a ###[error] ##vso[x]"]"####);
        assert!(!json.contains("##[") && !json.contains("##vso["), "{json}");
        assert_eq!(serde_json::from_str::<[String; 1]>(&json).unwrap(), ["a ###[error] ##vso[x]"]);
    }

    #[test]
    fn a_command_splits_back_into_its_words() {
        let words = ["run", "", "it's $(x) `y`", "1,4", "a\nb"];
        assert_eq!(shlex::split(&shell_command(&words)).unwrap(), words);
    }
}
