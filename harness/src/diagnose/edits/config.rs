//! Each key of the config absent, off, flipped or fitted: an engine that ignores or misreads it.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use super::{Candidate, Edited, Place, about};
use crate::data::{Key, Outline};
use crate::reference::fault::{Kind, kinds};

/// Keys that are no part of the text model's arithmetic, or that the weights' shapes pin down.
static IDLE: LazyLock<Regex> = LazyLock::new(|| {
    let words = "token_i|version|dtype|architectures|auto_map|drop|init|_cache|loss|^output_|^return_|label|^_|\
        vision|audio|quantization|task_specific|summary_|^tie_|^is_|pretraining|^chunk_size_feed";
    let sizes = "(hidden|intermediate|vocab|state)_size$|heads?$|_dim$|_rank$|num_hidden_layers|^n_(embd|layer|inner)$";
    Regex::new(&format!("{words}|{sizes}")).expect("the pattern is valid")
});
/// Whole numbers under such names are real ones.
static REAL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("theta|base|scal|factor|multiplier|limit|beta|cap").expect("the pattern is valid")
});

const ACTIVATIONS: &[&str] = &["silu", "gelu", "gelu_pytorch_tanh", "relu"];
const ROUTER_SCORES: &[&str] = &["softmax", "sigmoid", "none"];
/// A config that lists sliding layers must have a window.
const UNLIMITED: u32 = 1 << 24;
/// A smaller whole number may stand for a real one, which rounding would change too much.
const LEAST_ROUNDED: f64 = 16.0;
/// Logarithms of a number's ratio to the right one.
const RATIOS: &[f32] = &[-0.6, 0.6, -2.3, 2.3];
const RATIOS_OF_THETA: &[f32] = &[-0.6, 0.6, -2.3, 2.3, -4.6, 4.6];

/// Edits that need no fitting come first, which is the order of preference among equals.
pub fn candidates(outline: &Outline) -> Vec<Candidate<'_>> {
    let mut keys = outline.keys();
    keys.retain(|key| !key.value.is_null() && !key.path.iter().any(|name| IDLE.is_match(name)));
    let mut candidates = Vec::new();
    for key in &keys {
        let is_selector = key.name().ends_with("type");
        let absent = (key.is_in_file && !is_selector).then_some(None);
        let values = absent.into_iter().chain(other_values(key, &keys).into_iter().map(Some));
        candidates.extend(values.map(|value| Candidate::fixed(edited(outline, &key.path, value))));
    }
    let equal = kinds::router_weights::equal_experts(outline).map(|(edit, router)| Edited {
        edit,
        words: "the chosen experts were weighted equally".into(),
        kind: Some(kinds::router_weights::KIND),
        place: Place::of(&Vec::from_iter(outline.peers(router))),
    });
    candidates.extend(equal.map(Candidate::fixed));
    candidates.extend(stretched_rope(outline, &keys));
    candidates.extend(keys.into_iter().filter_map(|key| fitted(outline, key)));
    candidates
}

fn is_real(key: &Key) -> bool {
    key.value.is_f64() || key.value.is_number() && REAL.is_match(key.name())
}

fn other_values(key: &Key, keys: &[Key]) -> Vec<Value> {
    let names = |names: &[&str]| names.iter().map(|name| json!(name)).collect();
    let mut values = match key.value {
        Value::Bool(flag) => vec![json!(!flag)],
        Value::Number(number) => match number.as_u64().filter(|_| !is_real(key)) {
            Some(n) => vec![
                Value::Null,
                json!(n + 1),
                json!(n.max(2) - 1),
                json!(2 * n),
                json!(n.div_ceil(2)),
            ],
            None => vec![Value::Null],
        },
        Value::String(_) if key.name().contains("act") => names(ACTIVATIONS),
        Value::String(_) if key.name() == "scoring_func" => names(ROUTER_SCORES),
        // A list with an entry for each layer, of which an engine takes one for all.
        Value::Array(items)
            if items.iter().all(|it| it.is_string() || it.as_u64().is_some_and(|n| n < 2)) =>
        {
            items.iter().map(|item| json!(vec![item; items.len()])).collect()
        }
        // Settings for one kind of layer, which an engine takes from another kind.
        Value::Object(_) if key.path.len() > 1 => {
            let is_sibling = |it: &&Key| {
                it.value.is_object()
                    && it.path.split_last().map(|it| it.1) == key.path.split_last().map(|it| it.1)
            };
            keys.iter().filter(is_sibling).map(|it| it.value.clone()).collect()
        }
        _ => Vec::new(),
    };
    values.extend((key.name() == "sliding_window").then_some(json!(UNLIMITED)));
    let mut seen = vec![key.value.clone()];
    values.retain(|value| {
        !seen.contains(value) && {
            seen.push(value.clone());
            true
        }
    });
    values
}

fn fitted<'a>(outline: &'a Outline, key: Key<'a>) -> Option<Candidate<'a>> {
    let right = key.value.as_f64().filter(|&it| it != 0.0 && is_real(&key))?;
    let sizes = if key.name().contains("theta") { RATIOS_OF_THETA } else { RATIOS };
    Some(Candidate::sized(sizes, move |size| {
        let value = right * f64::from(size).exp();
        let words = format!("`{}` were about {}", key.dotted(), about(value));
        // transformers refuses a fraction where it declares a whole number.
        let is_whole = key.value.is_u64() && value >= LEAST_ROUNDED;
        let value = if is_whole { json!(value.round() as u64) } else { json!(value) };
        Edited { words, ..edited(outline, &key.path, Some(value)) }
    }))
}

/// A scaling that the config does not ask for.
fn stretched_rope<'a>(outline: &'a Outline, keys: &[Key<'a>]) -> Option<Candidate<'a>> {
    let is_scaled = |key: &Key| key.path[0].contains("rope") && key.name() == "factor";
    let theta = keys
        .iter()
        .find(|key| key.name() == "rope_theta")
        .filter(|_| !keys.iter().any(is_scaled))?;
    let (mut path, value) = (theta.path.clone(), theta.value);
    path.pop();
    if !path.iter().any(|name| name.contains("rope")) {
        path.push("rope_scaling");
    }
    Some(Candidate::sized(&[0.7, 2.1], move |size| {
        let factor = f64::from(size).exp();
        let linear = json!({"rope_type": "linear", "factor": factor, "rope_theta": value});
        let words =
            format!("`{}` were linear, with a factor of about {}", path.join("."), about(factor));
        Edited { words, ..edited(outline, &path, Some(linear)) }
    }))
}

fn edited(outline: &Outline, path: &[&str], value: Option<Value>) -> Edited {
    let key = path.join(".");
    let what = match &value {
        None => "absent".into(),
        Some(Value::Array(items)) => format!("{} throughout", items[0]),
        Some(value) if *value == UNLIMITED => "unlimited".into(),
        Some(value) => value.to_string(),
    };
    Edited {
        edit: outline.with_key(path, value),
        words: format!("`{key}` were {what}"),
        kind: kind_of(&key),
        place: Place { config: Some(key), ..Place::default() },
    }
}

fn kind_of(key: &str) -> Option<Kind> {
    let kinds = [
        (kinds::rope_config::KIND, &["rope", "rotary", "max_position"][..]),
        (kinds::window::KIND, &["window", "chunk_size"]),
        (kinds::router_weights::KIND, &["topk_prob", "scoring_func", "routed_scaling"]),
    ];
    kinds.into_iter().find(|(_, words)| words.iter().any(|word| key.contains(word))).map(|it| it.0)
}
