//! Names the flag or key in which two scenarios differ.

use serde_json::Value;

use crate::data::Scenario;
use crate::support::words;

/// Keys that only a scenario's file can set.
const WITHOUT_FLAG: [&str; 8] =
    ["sweep", "name", "description", "workloads", "worker", "buckets", "stack_options", "schema"];

impl Scenario {
    /// The first difference, as "--seed was 0, not 3". Models are told apart by their weights.
    pub(crate) fn difference(&self, other: &Self) -> Option<String> {
        let [own, theirs] = [self, other].map(|scenario| {
            let scenario = Self { model: String::new(), revision: None, ..scenario.clone() };
            serde_json::to_value(scenario).unwrap_or_default()
        });
        first_difference("", &own, &theirs)
    }
}

fn first_difference(key: &str, own: &Value, theirs: &Value) -> Option<String> {
    if own == theirs {
        return None;
    }
    let name = match WITHOUT_FLAG.contains(&key) {
        true => format!("`{key}`"),
        false => format!("--{}", key.replace('_', "-")),
    };
    let shown = |value: &Value| match value {
        Value::Null => "not given".to_owned(),
        Value::Number(number) if number.is_f64() => {
            (number.as_f64().unwrap_or_default() as f32).to_string()
        }
        other => words::beginning(&other.to_string(), 60),
    };
    match (own.as_object(), theirs.as_object()) {
        (Some(a), Some(b)) if matches!(key, "" | "sampling" | "backend") => {
            (a.keys().chain(b.keys()))
                .find_map(|key| first_difference(key, &own[key], &theirs[key]))
        }
        _ if matches!(key, "prompts" | "workloads") => Some(format!("its {key} differ")),
        _ => Some(format!("{name} was {}, not {}", shown(own), shown(theirs))),
    }
}
