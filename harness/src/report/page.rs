//! Fills the HTML templates. Every string that they get is escaped.

use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use serde_json::Value;

use crate::support::escape::terminal_block;

pub const HTML: &str = "report.html";
pub const MARKDOWN: &str = "report.md";
pub const JUNIT: &str = "junit.xml";
/// A history's page.
pub const TREND: &str = "index.html";
/// The folder of a suite's members.
pub const RUNS: &str = "runs";
/// Where a run or a suite moves when another is saved in its folder.
pub const EARLIER: &str = "earlier";

macro_rules! templates {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../templates/", $name)))),*] };
}

const TEMPLATES: &[(&str, &str)] = &templates![
    "base.html",
    "report.html",
    "suite.html",
    "trend.html",
    "page.css",
    "rows.js",
    "maps.js",
    "curve.js",
    "inspector.js",
    "filters.js",
    "report.js"
];

pub fn render(template: &str, mut context: Value) -> String {
    spell_out_controls(&mut context);
    let fill = || {
        let mut jinja = Environment::new();
        jinja.set_auto_escape_callback(|_| AutoEscape::Html);
        for (name, source) in TEMPLATES {
            match name.ends_with(".html") {
                true => jinja.add_template(name, source)?,
                false => jinja.add_global(
                    name.replace('.', "_"),
                    minijinja::Value::from_safe_string((*source).to_owned()),
                ),
            }
        }
        jinja.get_template(template)?.render(Serde(&context))
    };
    fill().expect("tests render every template")
}

/// JSON that cannot end the `<script>` element around it.
pub fn embedded_json(mut value: Value) -> String {
    spell_out_controls(&mut value);
    value.to_string().replace('<', "\\u003c")
}

/// A relative link to a file, given the folders that lead to it.
pub fn link<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let byte = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let encoded = parts.into_iter().map(|part| part.bytes().map(byte).collect::<String>());
    encoded.collect::<Vec<_>>().join("/")
}

/// Browsers hide control characters, and obey bidirectional overrides, so both are spelled out.
fn spell_out_controls(value: &mut Value) {
    match value {
        Value::String(text) => *text = terminal_block(text),
        Value::Array(items) => items.iter_mut().for_each(spell_out_controls),
        Value::Object(fields) => fields.values_mut().for_each(spell_out_controls),
        _ => {}
    }
}
