//! Fills `{version}` and its kin into a user's shell command, as text and never as syntax.

use std::process::Command;
use std::sync::LazyLock;

use regex::Regex;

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
    /// `sh -c '...'`, which the inner shell reads as it stands.
    SingleScript,
    /// `sh -c "..."`, which both shells read.
    DoubleScript,
}

/// `template` as a command for `sh`. Each of `values` fills its `{name}`, and is also in the
/// environment as `LOGITDIFF_NAME`.
pub fn command(template: &str, values: &[(&str, &str)]) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(fill(template, values)).arg("sh");
    command.envs(values.iter().map(|(name, value)| (variable(name), value)));
    command
}

fn variable(name: &str) -> String {
    format!("LOGITDIFF_{}", name.to_uppercase())
}

fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let (mut script, mut open, mut rest) = (String::new(), Vec::new(), template);
    'text: while let Some(c) = rest.chars().next() {
        for (name, value) in values {
            let bare = rest.strip_prefix('$').unwrap_or(rest);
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

/// A plain value is the same in any quoting, even in a command sent to another machine.
/// Any other is read from its variable, whose content a shell does not parse.
fn spelling(name: &str, value: &str, open: &[Quoting]) -> String {
    if !value.is_empty() && value.chars().all(|c| c.is_ascii_alphanumeric() || "._-+/".contains(c))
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
                let output = command(template, &[("version", version)]).output().unwrap();
                assert_eq!(String::from_utf8_lossy(&output.stdout), version, "{template}");
            }
        }
    }
}
