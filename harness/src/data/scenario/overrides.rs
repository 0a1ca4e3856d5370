//! Keys that a suite sets over those of its scenarios.

use std::collections::BTreeMap;

use toml::{Table, Value};

use super::prompt;
use crate::data::{Options, Scenario};
use crate::support::{Error, Result, secrets};

const LONGEST_IN_A_LABEL: usize = 24;

/// Tables merge key by key, and all else is replaced. `name` is that of the overrides, for errors.
pub fn apply(overrides: &Table, mut base: Scenario, name: &str) -> Result<Scenario> {
    let invalid = |error: &dyn std::error::Error| {
        Error::input(
            format!("{name} is not valid: {}", error.to_string().trim_end()),
            "besides `scenarios`, `models` and `dtypes`, give keys of a scenario, \
             such as `steps = 16` or `backend.tp = 2`",
        )
    };
    // As their flags do, these two reach every workload.
    if overrides.contains_key("steps") {
        base.replace_steps(base.steps);
    }
    if overrides.contains_key("prompts") {
        base.replace_prompts(Vec::new());
    }
    // Writing the backend's options out would drop their credentials.
    let backend: Options = std::mem::take(&mut base.backend);
    let mut table = Table::try_from(base).map_err(|error| invalid(&error))?;
    for (key, value) in overrides.clone() {
        match (table.get_mut(&key), value) {
            (Some(Value::Table(own)), Value::Table(more)) => own.extend(more),
            (_, value) => drop(table.insert(key, value)),
        }
    }
    let mut scenario: Scenario = table.try_into().map_err(|error| invalid(&error))?;
    scenario.backend = scenario.backend.or(backend);
    prompt::name_the_unnamed(&mut scenario.prompts);
    Ok(scenario)
}

/// The overrides in `own` that some of the `others` lack, as "tp=2".
pub fn telling_apart(own: &Table, others: &[&Table]) -> Option<String> {
    let others: Vec<_> = others.iter().map(|other| flattened(other)).collect();
    let differs = |(path, value): &(Vec<&str>, &Value)| {
        others.iter().any(|other| other.get(path) != Some(value))
    };
    let shown = |(path, value): (Vec<&str>, &Value)| {
        let key = path[path.len() - 1];
        let text = value.as_str().map_or_else(|| value.to_string().replace(' ', ""), Into::into);
        let is_plain =
            text.len() <= LONGEST_IN_A_LABEL && secrets::redact_value(key, &text) == text;
        let hash = blake3::hash(text.as_bytes()).to_hex();
        format!("{key}={}", if is_plain { &text } else { &hash[..6] })
    };
    let parts: Vec<String> = flattened(own).into_iter().filter(differs).map(shown).collect();
    (!parts.is_empty()).then(|| parts.join(" "))
}

fn flattened(table: &Table) -> BTreeMap<Vec<&str>, &Value> {
    let mut leaves = BTreeMap::new();
    for (key, value) in table {
        let inner = value.as_table().map_or_else(|| [(Vec::new(), value)].into(), flattened);
        leaves.extend(inner.into_iter().map(|(rest, it)| ([vec![&**key], rest].concat(), it)));
    }
    leaves
}
