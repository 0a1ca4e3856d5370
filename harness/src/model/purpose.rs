//! What a model is for, as its `config.json` tells: only generating text can be checked.

use serde_json::Value;

use super::fields::Fields;
use crate::support::{Error, Result};

/// How the names of transformers' classes end, for tasks other than generating text.
const OTHER_TASKS: [&str; 6] = [
    "ForMaskedLM",
    "Classification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForRetrieval",
    "ForCTC",
];

/// The words in the keys that configure each tower.
const TOWERS: [(&str, &str, &[&str]); 2] = [
    ("vision", "image", &["vision", "visual", "vit", "img"]),
    ("audio", "sound", &["audio", "speech", "whisper"]),
];

pub fn require_generator(config: &Fields, name: &str) -> Result<()> {
    let letters = |text: &str| text.replace(['-', '_'], "").to_lowercase();
    let value = |key: &str| config.values.get(key).unwrap_or(&Value::Null);
    let headless = letters(value("model_type").as_str().unwrap_or_default()) + "model";
    let is_other = |class: &&str| {
        letters(class) == headless || OTHER_TASKS.iter().any(|task| class.ends_with(task))
    };
    let classes = value("architectures").as_array().into_iter().flatten();
    let classes: Vec<&str> = classes.filter_map(Value::as_str).collect();
    // Some models that bring their own code name a generator as others do a bare model.
    let has_own_generator = value("auto_map").get("AutoModelForCausalLM").is_some();
    if !classes.is_empty() && classes.iter().all(is_other) && !has_own_generator {
        return Err(Error::input(
            format!(
                "{name} is no text generator: its config.json names {}, which gives embeddings or \
                 scores, and no next token",
                classes[0]
            ),
            "give a causal language model, such as HuggingFaceTB/SmolLM2-135M",
        ));
    }
    Ok(())
}

pub fn unused_parts(config: &Fields) -> Vec<String> {
    let inner = config.values.values().filter_map(Value::as_object).flatten();
    let is_part = |key: &str, value: &Value| value.is_object() || key.ends_with("_tower");
    let parts =
        config.values.iter().chain(inner).filter(|(key, it)| is_part(key, it) && !it.is_null());
    let words: Vec<&str> = parts.flat_map(|(key, _)| key.split('_')).collect();
    let present = TOWERS.iter().filter(|(.., names)| names.iter().any(|it| words.contains(it)));
    let sentence = |(tower, input, _): &(_, _, _)| {
        format!("The model's {tower} tower, and prompts with any {input}: the rows hold only text")
    };
    present.map(sentence).collect()
}
