//! Fills placeholders such as `{version}` into a user's shell command, so that a value is never
//! parsed as syntax.

use std::process::Command;
use std::sync::LazyLock;

use regex::Regex;

use super::settings::PLACEHOLDER;

/// Text that ends just where the script of an inner shell begins.
static BEFORE_SCRIPT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b((ba|da|k|z)?sh\s+(-\w+\s+)*-\w*c|eval)\s+$").expect("the pattern is fixed")
});

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    Single,
    Double,
    /// `$(...)`, in which quoting starts afresh.
    Substitution,
    /// `sh -c '...'`, which only the inner shell parses.
    SingleScript,
    /// `sh -c "..."`, which both shells parse.
    DoubleScript,
}

/// `template` as a command for `sh`. Each of `values` fills its `{name}`, and is also in the
/// environment as `LOGITDIFF_NAME`. `{options}` becomes `words`, with spaces between.
pub fn command(template: &str, values: &[(&str, &str)], words: Option<&[String]>) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(fill(template, values, words)).arg("sh");
    command.envs(values.iter().map(|(name, value)| (variable(name), value)));
    if let Some(words) = words {
        command.env(variable("options"), words.join(" "));
        command.envs(words.iter().enumerate().map(|(at, word)| (variable(&word_name(at)), word)));
    }
    command
}

fn word_name(index: usize) -> String {
    format!("option_{index}")
}

fn variable(name: &str) -> String {
    format!("LOGITDIFF_{}", name.to_uppercase())
}

fn fill(template: &str, values: &[(&str, &str)], words: Option<&[String]>) -> String {
    let (mut script, mut open, mut rest) = (String::new(), Vec::new(), template);
    'text: while let Some(c) = rest.chars().next() {
        let bare = rest.strip_prefix('$').unwrap_or(rest);
        if let Some((words, after)) = words.zip(bare.strip_prefix(PLACEHOLDER)) {
            let each = words.iter().enumerate().map(|(at, it)| spelling(&word_name(at), it, &open));
            script += &each.collect::<Vec<_>>().join(" ");
            rest = after;
            continue;
        }
        for (name, value) in values {
            if let Some(after) = bare.strip_prefix(&format!("{{{name}}}")) {
                script += &spelling(name, value, &open);
                rest = after;
                continue 'text;
            }
        }
        let mut taken = c.len_utf8();
        let is_script = || BEFORE_SCRIPT.is_match(&script);
        match (c, open.last()) {
            ('\'', Some(Quoting::Single | Quoting::SingleScript)) => drop(open.pop()),
            (_, Some(Quoting::Single)) => {}
            ('\\', _) => taken += rest[1..].chars().next().map_or(0, char::len_utf8),
            ('$', _) if rest.starts_with("$(") => open.push(Quoting::Substitution),
            (')', Some(Quoting::Substitution)) => drop(open.pop()),
            ('"', Some(Quoting::Double | Quoting::DoubleScript)) => drop(open.pop()),
            (_, Some(Quoting::Double)) => {}
            ('"', _) if is_script() => open.push(Quoting::DoubleScript),
            ('"', _) => open.push(Quoting::Double),
            ('\'', _) if is_script() => open.push(Quoting::SingleScript),
            ('\'', _) => open.push(Quoting::Single),
            _ => {}
        }
        script += &rest[..taken];
        rest = &rest[taken..];
    }
    script
}

/// A value without special characters is safe in any quoting, even in a command sent to another
/// machine. Any other value is read from its environment variable, which a shell does not parse.
fn spelling(name: &str, value: &str, open: &[Quoting]) -> String {
    if !value.is_empty()
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "._-+/=,:".contains(c))
    {
        return value.to_owned();
    }
    let reference = format!("${{{}?}}", variable(name));
    let quoted = match open.last() {
        Some(Quoting::Double) => reference,
        Some(Quoting::Single) => format!("'\"{reference}\"'"),
        _ => format!("\"{reference}\""),
    };
    if open.contains(&Quoting::DoubleScript) {
        quoted.replace('"', "\\\"").replace('$', "\\$")
    } else {
        quoted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_one_word_of_text_in_any_quoting() {
        let templates = [
            "printf %s {version}",
            "printf %s ${version}",
            "printf %s '{version}'",
            r#"printf %s "{version}""#,
            r#"true \' "'" && printf %s "$(printf %s {version})""#,
            "sh -c 'printf %s {version}'",
            r#"sh -ec 'printf %s "{version}"'"#,
            r#"sh -c "printf %s {version}""#,
            r#"sh -c "printf %s '{version}'""#,
            r#"sh -c 'printf %s "$0"' {version}"#,
            r#"printf %s "$LOGITDIFF_VERSION""#,
        ];
        for version in ["2.19.0", "a  b; echo $(echo x) `echo y` 'z\" * {version} \\ é"] {
            for template in templates {
                let output = command(template, &[("version", version)], None).output().unwrap();
                assert_eq!(String::from_utf8_lossy(&output.stdout), version, "{template}");
            }
        }
    }

    #[test]
    fn options_are_words_of_their_own_unless_they_are_quoted() {
        let words = ["-ctk", "a=1", "x; $(echo y) *"].map(String::from);
        let printed = |template, words| {
            let output = command(template, &[], Some(words)).output().unwrap();
            String::from_utf8(output.stdout).unwrap()
        };
        for apart in ["printf '<%s>' {options}", r#"sh -c "printf '<%s>' {options}""#] {
            assert_eq!(printed(apart, &words), "<-ctk><a=1><x; $(echo y) *>");
        }
        assert_eq!(printed(r#"printf '<%s>' "{options}""#, &words), "<-ctk a=1 x; $(echo y) *>");
        assert_eq!(printed("printf '<%s>' a {options}", &[]), "<a>");
    }
}
