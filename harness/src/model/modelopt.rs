//! Checkpoints of NVIDIA's Model Optimizer, whose settings may be in a file of their own.

use std::collections::BTreeMap;
use std::path::Path;

use regex::Regex;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::data::{Declared, Quant};
use crate::support::Result;

/// Our names for the layers' matrices, and their places in a layer.
const MODULES: [(&str, &str); 7] = [
    ("q", "self_attn.q_proj"),
    ("k", "self_attn.k_proj"),
    ("v", "self_attn.v_proj"),
    ("o", "self_attn.o_proj"),
    ("gate", "mlp.gate_proj"),
    ("up", "mlp.up_proj"),
    ("down", "mlp.down_proj"),
];

/// `config`, with the settings from `dir`'s own file if it has none, as vLLM reads them.
pub fn with_separate_settings(config: &Fields, dir: &Path) -> Result<Fields> {
    const KEY: &str = "quantization_config";
    let mut config = config.clone();
    if config.values.get(KEY).is_none_or(Value::is_null)
        && let Some(mut file) = Fields::read_if_present(&dir.join("hf_quant_config.json"))?
    {
        file.fill(json!({"quant_method": "modelopt"}));
        config.values.insert(KEY.into(), file.values.into());
    }
    Ok(config)
}

/// What a device rounds besides the weights. `own` is flat, or nested under `quantization`.
pub fn numerics(own: &Fields, config: &Fields, remedy: &str) -> Result<Declared> {
    let own = own.object("quantization")?.unwrap_or_else(|| own.clone());
    let by_tensor = "fp8:tensor".parse::<Quant>().ok();
    let activations = match own.or("quant_algo", String::new())?.to_uppercase().as_str() {
        "FP8" => by_tensor,
        "FP8_PER_CHANNEL_PER_TOKEN" => "fp8:row".parse().ok(),
        _ => return Err(own.unimplemented("quant_algo", remedy)),
    };
    let has_fp8_cache = match own.optional::<String>("kv_cache_quant_algo")? {
        Some(name) if name.eq_ignore_ascii_case("fp8") => true,
        Some(_) => return Err(own.unimplemented("kv_cache_quant_algo", remedy)),
        None => own.values.get("kv_cache_scheme").is_some_and(|scheme| scheme["num_bits"] == 8),
    };
    let excluded: Vec<String> = own.or("exclude_modules", own.or("ignore", Vec::new())?)?;
    let wildcard = |it: &String| Regex::new(&regex::escape(it).replace(r"\*", ".*")).ok();
    let excluded: Vec<Regex> = excluded.iter().filter_map(wildcard).collect();
    let layers = config.optional_size("num_hidden_layers")?.unwrap_or(1);
    // Numerics are declared for all layers alike, so a module that some layers quantise stays in.
    let is_excluded = |place: &str| {
        let mut paths = (0..layers).map(|layer| format!("model.layers.{layer}.{place}"));
        paths.all(|path| excluded.iter().any(|pattern| pattern.is_match(&path)))
    };
    let left_out = MODULES.iter().filter(|(_, place)| is_excluded(place));
    let left_out: BTreeMap<_, _> =
        left_out.map(|(name, _)| (name.to_string(), "none".into())).collect();
    let modules = (!left_out.is_empty()).then(|| left_out.try_into().ok()).flatten();
    let kv_cache = by_tensor.filter(|_| has_fp8_cache);
    Ok(Declared { activations, kv_cache, modules, ..Declared::default() })
}
