//! Chat templates, rendered as transformers renders them.

use std::path::Path;

use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::data::api::Conversation;
use crate::support::{Error, Result};

/// The date that templates are given, fixed so that a prompt has the same tokens every night.
pub const FIXED_DAY: Date = jiff::civil::date(2025, 1, 1);

pub struct Template {
    source: String,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

impl Template {
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let mut settings = Map::new();
        for name in ["chat_template.json", "special_tokens_map.json", "tokenizer_config.json"] {
            let values = Fields::read_if_present(&dir.join(name))?.map(|fields| fields.values);
            settings.extend(values.into_iter().flatten().filter(|(_, value)| !value.is_null()));
        }
        let path = dir.join("chat_template.jinja");
        let source = if path.exists() {
            Some(std::fs::read_to_string(&path).map_err(|e| Error::file("read", &path, &e))?)
        } else {
            settings.get("chat_template").and_then(default_template).map(str::to_owned)
        };
        let special_tokens = settings.iter().filter_map(|(key, value)| {
            let text = value.get("content").unwrap_or(value);
            (key.ends_with("_token") && text.is_string()).then(|| (key.clone(), text.clone()))
        });
        let special_tokens = special_tokens.collect();
        Ok(source.map(|source| Self::new(&source, special_tokens)))
    }

    pub fn new(source: &str, special_tokens: Map<String, Value>) -> Self {
        Self { source: plain_jinja(source), special_tokens }
    }

    pub fn mentions(&self, variable: &str) -> bool {
        self.source.contains(variable)
    }

    /// The prompt for the assistant's next message, or with `continue_final_message`, for the rest
    /// of its last one.
    pub fn render(&self, conversation: &Conversation, today: Date) -> Result<String> {
        let Conversation { messages, tools, variables } = conversation;
        let continues = variables.get("continue_final_message").is_some_and(|it| it == true);
        let mut context = self.special_tokens.clone();
        context.insert("add_generation_prompt".into(), (!continues).into());
        context.insert("documents".into(), Value::Null);
        context.extend(variables.clone());
        context.insert("messages".into(), json!(messages));
        context.insert("tools".into(), json!(Some(tools).filter(|tools| !tools.is_empty())));
        let render = |jinja: Environment| jinja.render_str(&self.source, Serde(&context));
        let mut text = environment(today).and_then(render).map_err(|e| {
            Error::input(
                format!("the model's chat template cannot render these messages: {e}"),
                "check their roles and order, or give the prompt as text or token ids",
            )
        })?;
        let begun = messages.last().and_then(|last| last["content"].as_str()).filter(|_| continues);
        let end_of = |part: &str| text.rfind(part).map(|start| start + part.len());
        let end = begun.and_then(|begun| end_of(begun).or_else(|| end_of(begun.trim())));
        text.truncate(end.unwrap_or(text.len()));
        Ok(text)
    }
}

/// The setting is one template, or a list of named ones.
fn default_template(setting: &Value) -> Option<&str> {
    match setting.as_array() {
        Some(list) => list.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        None => setting.as_str(),
    }
}

/// Jinja reads every line ending as `\n`, and transformers' `generation` blocks only mark text.
fn plain_jinja(source: &str) -> String {
    let marker = regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})");
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    match marker {
        Ok(marker) => marker.replace_all(&source, "${1}${2}with${3}").into_owned(),
        Err(_) => source,
    }
}

fn environment(today: Date) -> Result<Environment<'static>, minijinja::Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    jinja.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, today.at(0, 0, 0, 0)).map_err(failure)
    });
    jinja.add_filter("tojson", to_json);
    Ok(jinja)
}

fn failure(why: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, why.to_string())
}

/// Python's `json.dumps`, where the built-in filter would escape for HTML.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let pretty = serde_json::to_string_pretty(&value).map_err(failure)?;
    let lines =
        pretty.lines().map(|line| (line.len() - line.trim_start().len(), line.trim_start()));
    Ok(match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indented =
                lines.map(|(spaces, line)| " ".repeat(spaces / 2 * indent.min(64)) + line);
            indented.collect::<Vec<_>>().join("\n")
        }
        None => {
            lines.flat_map(|(_, line)| [line, if line.ends_with(',') { " " } else { "" }]).collect()
        }
    })
}
