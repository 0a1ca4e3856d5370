//! Keeps the values of secret-looking variables out of what is stored or shown.
//!
//! A value is replaced by `[secret:NAME]`, and a worker that is started from saved options gets it
//! back from the environment variable NAME.

use std::borrow::Cow;
use std::sync::{LazyLock, PoisonError, RwLock};

use regex::{Captures, Regex};
use serde_json::Value;

use crate::support::{Error, Result};

const OPENING: &str = "[secret:";
/// A shorter value could occur by chance, so it is hidden only where it follows its name.
const SHORTEST_ALONE: usize = 6;

/// Matches a name in upper case, with `_` between its words.
static SECRET_NAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x) (?:^|_) (?:TOKEN|SECRETS?|PASS(?:WORD|WD|PHRASE)|CREDENTIALS?|APIKEY|AUTH|AUTHORIZATION)
            (?:_(?:[0-9]+|KEY|KEY_BASE|READ|WRITE|RO|RW|PROD|DEV|VALUE))? $
        | PASSWORD$ | (?:API|ACCESS|SECRET|PRIVATE|LICENSE|LICENCE)_KEY(?:_ID|_[0-9]+)?$ | ._(?:PASS|PWD|PAT)$",
    )
});
/// Names such as `EOS_TOKEN` refer to a model's tokens, which are not secrets.
static MODEL_TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?:^|_)(?:[BE]OS|PAD|UNK|SEP|CLS|MASK|STOP|START|END|NEXT|FIRST|LAST|PER|IMAGE|SPECIAL)_TOKEN$",
    )
});
/// What comes before a value: `NAME=`, `'name': '`, `--name `, or a URL's `user:`.
static BEFORE_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?x) //[^\s/:@]*: (?<password>[^\s/]+|[^\s/0-9][^\s@]*)@
        | (?: --(?<flag>[A-Za-z][\w-]*)(?:=|\ +) | (?<name>[A-Za-z_][\w-]*) \\?["']? \ ?[=:]\ ? )"#,
    )
});
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"^(?:\\?"(?:Bearer |Basic )?([^"\n]*?)\\?"|'(?:Bearer |Basic )?([^'\n]*)'|["']?(?:Bearer |Basic )?([^\s'"\\]*[^\s'"\\,;&)}]))"#,
    )
});
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\[secret:(\w+)\]"));

/// Names and values, the longest value first.
static KNOWN: LazyLock<RwLock<Vec<(String, String)>>> = LazyLock::new(|| {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    let mut known: Vec<_> = std::env::vars_os().filter_map(text).collect();
    known.retain(|(name, value)| is_secret(name, value));
    known.sort_by_key(|(name, value)| (usize::MAX - value.len(), name.clone()));
    RwLock::new(known)
});

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a built-in pattern is valid")
}

/// `apiKey` and `api-key` as `API_KEY`.
fn variable(name: &str) -> String {
    static WORD_BREAK: LazyLock<Regex> = LazyLock::new(|| pattern(r"([a-z])([A-Z])|\W"));
    WORD_BREAK.replace_all(name, "${1}_$2").to_uppercase()
}

fn is_secret(name: &str, value: &str) -> bool {
    let variable = variable(name);
    // Any environment variable that ends in `_KEY` is a secret, but a model's setting of such a
    // name is not.
    let is_key = name.ends_with("_KEY") && name == variable;
    let is_setting = || {
        ["", "true", "false", "none", "null"].contains(&value.trim().to_lowercase().as_str())
            || value.len() < SHORTEST_ALONE && value.parse::<f64>().is_ok()
            || value.starts_with(['$', '*'])
            || value.starts_with(OPENING)
            || value.starts_with('/') && std::path::Path::new(value).exists()
    };
    (is_key || SECRET_NAME.is_match(&variable)) && !MODEL_TOKEN.is_match(&variable) && !is_setting()
}

/// Hides `value` from now on, wherever it appears, and gives its placeholder.
pub fn remember(name: &str, value: &str) -> String {
    let entry = (variable(name), value.to_owned());
    let placeholder = format!("{OPENING}{}]", entry.0);
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    if !known.contains(&entry) {
        let place = known.partition_point(|(_, other)| other.len() >= value.len());
        known.insert(place, entry);
    }
    placeholder
}

/// The secrets that were given outside the environment, to pass to a child that starts from saved
/// options.
pub fn variables() -> Vec<(String, String)> {
    let mut known = KNOWN.read().unwrap_or_else(PoisonError::into_inner).clone();
    known.retain(|(name, value)| std::env::var(name).ok().as_ref() != Some(value));
    known
}

/// Hides known secrets in any text, and any value that follows a secret-looking name.
pub fn redact(text: &str) -> String {
    without_known(&without_named(text, |name, _| format!("{OPENING}{}]", variable(name))))
}

/// As [`redact`], for the user's own arguments. The values that it finds are hidden everywhere from
/// then on.
pub fn redact_given(text: &str) -> String {
    without_known(&without_named(text, remember))
}

/// As [`redact_given`], but hides the whole of `value` if `name` is that of a secret.
pub fn redact_value(name: &str, value: &str) -> String {
    if is_secret(name, value) { remember(name, value) } else { redact_given(value) }
}

/// Redacts every string in a table, under the name of its key.
pub fn redact_table(name: &str, value: &mut Value) {
    match value {
        Value::String(text) => *text = redact_value(name, text),
        Value::Array(items) => items.iter_mut().for_each(|item| redact_table(name, item)),
        Value::Object(table) => table.iter_mut().for_each(|(name, it)| redact_table(name, it)),
        _ => {}
    }
}

fn without_named(text: &str, placeholder: impl Fn(&str, &str) -> String) -> String {
    let (mut safe, mut copied) = (String::new(), 0);
    for before in BEFORE_VALUE.captures_iter(text) {
        let Some((name, start, value)) = named_value(text, &before) else { continue };
        if start >= copied && is_secret(name, value) {
            safe += &text[copied..start];
            safe += &placeholder(name, value);
            copied = start + value.len();
        }
    }
    safe + &text[copied..]
}

/// The name that `before` holds, and the start and text of its value.
fn named_value<'t>(text: &'t str, before: &Captures<'t>) -> Option<(&'t str, usize, &'t str)> {
    if let Some(password) = before.name("password") {
        return Some(("URL_PASSWORD", password.start(), password.as_str()));
    }
    let (whole, name) = (before.get_match(), before.name("flag").or(before.name("name"))?.as_str());
    let is_placeholder = text[..whole.end()].ends_with(OPENING);
    let is_prose = whole.as_str().eq_ignore_ascii_case("token: ");
    let is_unset = whole.as_str().ends_with("= ") && !whole.as_str().ends_with(" = ");
    if is_placeholder || is_prose || is_unset || !is_secret(name, "unread") {
        return None;
    }
    let value = VALUE.captures(&text[whole.end()..])?.iter().skip(1).flatten().next()?;
    let is_next_flag = before.name("flag").is_some() && value.as_str().starts_with('-');
    (!is_next_flag).then(|| (name, whole.end() + value.start(), value.as_str()))
}

fn without_known(text: &str) -> String {
    let known = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
    let mut text = text.to_owned();
    // A log is redacted a line at a time, and a private key has several.
    for (name, line) in
        known.iter().flat_map(|(name, it)| it.lines().map(move |l| (name, l.trim())))
    {
        if line.len() >= SHORTEST_ALONE && text.contains(line) {
            let placeholder = format!("{OPENING}{name}]");
            // Existing placeholders are skipped, or the password "secret" would damage them.
            let mut kept = PLACEHOLDER.find_iter(&text).map(|found| found.as_str());
            let hide = |part: &str| part.replace(line, &placeholder) + kept.next().unwrap_or("");
            text = PLACEHOLDER.split(&text).map(hide).collect();
        }
    }
    text
}

/// The variables that the placeholders in `text` stand for.
pub fn named_in(text: &str) -> impl Iterator<Item = &str> {
    PLACEHOLDER.captures_iter(text).map(|found| found.extract::<1>().1[0])
}

fn restore(text: &str) -> Result<Cow<'_, str>> {
    let value = |found: &Captures| std::env::var(&found[1]).ok().filter(|it| !it.is_empty());
    match PLACEHOLDER.captures_iter(text).find(|found| value(found).is_none()) {
        None => Ok(PLACEHOLDER.replace_all(text, |it: &Captures| value(it).unwrap_or_default())),
        Some(missing) => Err(Error::input(
            format!("the worker needs the secret {}, which was not saved", &missing[1]),
            format!("set the environment variable {} to it, and try again", &missing[1]),
        )),
    }
}

/// Puts back the values that were left out of saved options.
pub fn restore_table(value: &mut Value) -> Result<()> {
    match value {
        Value::String(text) => *text = restore(text)?.into_owned(),
        Value::Array(items) => items.iter_mut().try_for_each(restore_table)?,
        Value::Object(table) => table.values_mut().try_for_each(restore_table)?,
        _ => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_hidden_however_its_name_introduces_it() {
        for (text, name) in [
            ("env HF_TOKEN=VALUE worker", "HF_TOKEN"),
            ("ssh host 'export HF_TOKEN=VALUE; worker'", "HF_TOKEN"),
            ("docker run --env=OPENAI_KEY='VALUE' image", "OPENAI_KEY"),
            ("sh -c \"PGPASSWORD=\\\"VALUE\\\" worker\"", "PGPASSWORD"),
            ("worker --api-key VALUE --fast", "API_KEY"),
            ("worker --hf-token=VALUE", "HF_TOKEN"),
            ("environ({'A': 'b', 'AWS_SECRET_ACCESS_KEY': 'VALUE'})", "AWS_SECRET_ACCESS_KEY"),
            (r#"{"apiKey":"VALUE"}"#, "API_KEY"),
            ("2 | password = \"VALUE\"", "PASSWORD"),
            ("login(token=VALUE, retries=2)", "TOKEN"),
            ("-H 'Authorization: Bearer VALUE'", "AUTHORIZATION"),
            ("pip install -i https://me:VALUE@index/simple", "URL_PASSWORD"),
        ] {
            let hidden = text.replace("VALUE", &format!("[secret:{name}]"));
            assert_eq!(redact(&text.replace("VALUE", "a1-B/c+2")), hidden);
            assert_eq!(redact(&hidden), hidden);
        }
    }

    #[test]
    fn settings_that_only_resemble_secrets_stay() {
        for text in [
            "TOKENIZERS_PARALLELISM=false MAX_TOKENS=many HF_TOKEN_PATH=here USE_AUTH=true",
            "eos_token='</s>' pad_token_id=x token=17 cache_key=abcdefgh key=value",
            "Unexpected token: identifier",
            "ssh host 'HF_TOKEN=$HF_TOKEN worker' --no-auth --fast http://host:80/a@b",
            "env HF_TOKEN= worker",
        ] {
            assert_eq!(redact(text), text);
        }
    }

    #[test]
    fn a_given_value_is_hidden_from_then_on_without_its_name() {
        let mut table = serde_json::json!({"hub": {"token": "two words 91"}, "buckets": [1]});
        redact_table("", &mut table);
        assert_eq!(table, serde_json::json!({"hub": {"token": "[secret:TOKEN]"}, "buckets": [1]}));
        assert_eq!(redact("401 for two words 91."), "401 for [secret:TOKEN].");
    }

    #[test]
    fn a_placeholder_is_filled_from_the_environment_or_named() {
        assert_eq!(restore("a=[secret:CARGO_PKG_NAME]").unwrap(), "a=logitdiff");
        assert!(restore("[secret:NOT_SET]").unwrap_err().remedy().unwrap().contains("NOT_SET"));
    }
}
