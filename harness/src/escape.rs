//! Keeps users' and models' text from acting on a terminal or a shell.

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
    fn a_command_splits_back_into_its_words() {
        let words = ["run", "", "it's $(x) `y`", "1,4", "a\nb"];
        assert_eq!(shlex::split(&shell_command(&words)).unwrap(), words);
    }
}
