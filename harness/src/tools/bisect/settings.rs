//! The options of a search, and how a set of them reaches a scenario.

use serde::Serialize;
use toml::{Table, Value};

use crate::support::{Error, Result, escape};

pub const PLACEHOLDER: &str = "{options}";
const COMPILER_FLAGS: &str = "compiler_flags";
const TABLES: [&str; 2] = ["engine_options", "stack_options"];

#[derive(Debug, Default, Serialize)]
pub struct Settings {
    /// Each is one or more words, such as `-ctk q4_0`.
    pub options: Vec<String>,
    /// The options come from the scenario, and each probe removes some of them.
    pub are_in_scenario: bool,
}

/// The words of some options, split as a shell would.
pub fn words(options: &[String]) -> Vec<String> {
    let split = |option: &String| shlex::split(option).unwrap_or_else(|| vec![option.clone()]);
    options.iter().flat_map(split).collect()
}

/// What a set is called in the answer, and stored under.
pub fn label(options: &[String]) -> String {
    if options.is_empty() { "(none)".into() } else { options.join(", ") }
}

impl Settings {
    /// Each compiler flag with its arguments, and each value in the engine's and the stack's tables.
    pub fn of_scenario(text: &str) -> Result<Self> {
        let mut options = Vec::new();
        edit_backend(text, |backend| {
            retain(backend, &mut |option| {
                options.push(option.to_owned());
                true
            });
        })?;
        Ok(Self { options, are_in_scenario: true })
    }

    /// The scenario that a probe of `set` runs.
    pub fn scenario(&self, text: &str, set: &[String]) -> Result<String> {
        edit_backend(text, |backend| {
            if self.are_in_scenario {
                retain(backend, &mut |option| set.iter().any(|it| it == option));
            } else if let Some(Value::String(command)) = backend.get_mut("command") {
                *command = command.replace(PLACEHOLDER, &escape::shell_command(&words(set)));
            }
        })
    }
}

fn edit_backend(text: &str, edit: impl FnOnce(&mut Table)) -> Result<String> {
    let mut scenario: Table =
        text.parse().map_err(|error| Error::input(error, "correct the scenario"))?;
    scenario.get_mut("backend").and_then(Value::as_table_mut).map(edit);
    Ok(scenario.to_string())
}

fn retain(backend: &mut Table, keep: &mut dyn FnMut(&str) -> bool) {
    if let Some(Value::String(flags)) = backend.get_mut(COMPILER_FLAGS) {
        let words = words(std::slice::from_ref(flags));
        let each = words.chunk_by(|_, next| !next.starts_with('-')).map(escape::shell_command);
        *flags = each.filter(|flag| keep(flag)).collect::<Vec<_>>().join(" ");
    }
    backend.retain(|name, value| !TABLES.contains(&name) || retain_within(name, value, keep));
}

/// Returns whether any of `value` is kept. A table is removed with its last entry.
fn retain_within(path: &str, value: &mut Value, keep: &mut dyn FnMut(&str) -> bool) -> bool {
    match value {
        Value::Table(table) if !table.is_empty() => {
            table.retain(|name, inner| retain_within(&format!("{path}.{name}"), inner, keep));
            !table.is_empty()
        }
        _ => keep(&format!("{path}={value}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scenarios_options_are_listed_and_taken_out_one_by_one() {
        let text = r#"[backend]
            tp = 2
            compiler_flags = "-O2 --auto-cast matmult --tensorizer-options='--a --b'"
            engine_options = { block_size = 16, hf_overrides = { quantization_config = {} } }
            stack_options = { kv_quant_config = { direct_cast = true } }"#;
        let settings = Settings::of_scenario(text).unwrap();
        let listed = [
            "-O2",
            "--auto-cast matmult",
            "'--tensorizer-options=--a --b'",
            "engine_options.block_size=16",
            "engine_options.hf_overrides.quantization_config={}",
            "stack_options.kv_quant_config.direct_cast=true",
        ];
        assert_eq!(settings.options, listed);
        let kept = settings.scenario(text, &[listed[1].into(), listed[3].into()]).unwrap();
        let expected = r#"[backend]
            tp = 2
            compiler_flags = "--auto-cast matmult"
            engine_options = { block_size = 16 }"#;
        assert_eq!(kept.parse::<Table>(), expected.parse());
    }
}
