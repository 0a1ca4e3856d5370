//! Undoes what copying a file from a web page or a chat does to it.

use std::borrow::Cow;

/// Bounds the work of parsing again after each repair, so that a huge broken file is refused
/// quickly.
const MOST_BYTES_REPARSED: usize = 16 << 20;

/// Removes a Markdown fence, and replaces no-break spaces outside strings. Line numbers do not
/// change.
pub fn mend_toml(text: &str) -> String {
    let mut text = unfenced(text).into_owned();
    for _ in 0..=MOST_BYTES_REPARSED / text.len().max(1) {
        let error = text.parse::<toml::Table>().err().and_then(|error| error.span());
        // Only the character at a parse error is replaced, so strings stay untouched.
        let stray = error.and_then(|span| {
            let start = text.floor_char_boundary(span.start);
            let from = text[..start].trim_end_matches(is_odd_space).len();
            let to = text.ceil_char_boundary(span.end.max(start + 1));
            let (at, space) = text[from..to].char_indices().find(|&(_, c)| is_odd_space(c))?;
            Some(from + at..from + at + space.len_utf8())
        });
        let Some(stray) = stray else { break };
        text.replace_range(stray, " ");
    }
    text
}

fn is_odd_space(c: char) -> bool {
    c.is_whitespace() && !c.is_ascii() || c == '\u{200b}'
}

/// Removes a Markdown fence around the whole text. Line numbers do not change.
pub fn unfenced(text: &str) -> Cow<'_, str> {
    let inside = || {
        let (before, rest) = text.split_once("```").filter(|(it, _)| it.trim().is_empty())?;
        let body = rest[rest.find('\n')?..].trim_end().strip_suffix("```")?;
        (!body.contains("\n```")).then(|| format!("{before}{body}"))
    };
    inside().map_or(text.into(), Cow::Owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pasted_file_reads_as_the_clean_one_and_its_strings_are_kept() {
        let clean = "steps = 8 # few\nbatch = [1, 4]\n\n[[prompts]]\n  text = \"a\u{a0}b```\"\n";
        let table = |text: &str| mend_toml(text).parse::<toml::Table>().unwrap();
        assert_eq!(table(clean)["prompts"][0]["text"].as_str(), Some("a\u{a0}b```"));
        for pasted in [clean.replace(' ', "\u{a0}"), format!("\n```toml\n{clean}```\n\n")] {
            assert_eq!(table(&pasted), table(clean), "{pasted}");
        }
    }

    #[test]
    fn other_mistakes_are_left_for_the_error_to_name() {
        for broken in ["steps = = 8", "text = \"é\u{a0}", "```", "é"] {
            assert!(mend_toml(broken).parse::<toml::Table>().is_err());
        }
    }
}
