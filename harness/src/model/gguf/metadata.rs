//! A GGUF file's settings, in transformers' terms.

use std::path::Path;

use candle_core::quantized::gguf_file::{Content, Value as Stored};
use serde_json::{Map, Value, json};

use crate::model::fields::Fields;
use crate::support::Result;

fn scalar(value: &Stored) -> Option<Value> {
    let number = || value.to_u64().ok().map(Value::from).or(value.to_i32().ok().map(Value::from));
    let text = || value.to_string().ok().map(|text| json!(text));
    number().or(value.to_f32().ok().map(Value::from)).or_else(text)
}

pub fn config(content: &Content, path: &Path) -> Result<Fields> {
    let all =
        content.metadata.iter().filter_map(|(key, value)| Some((key.clone(), scalar(value)?)));
    let all = Fields::new(path, all.collect());
    let family: String = all.required("general.architecture")?;
    let key = |name: &str| format!("{family}.{name}");
    let remedy = "use a dense llama, qwen2 or qwen3 file, or give the model that it was made from";
    if !["llama", "qwen2", "qwen3"].contains(&family.as_str()) {
        return Err(all.unimplemented("general.architecture", remedy));
    } else if all.or(&key("expert_count"), 0)? > 0 {
        return Err(all.unimplemented(&key("expert_count"), remedy));
    } else if all.or("split.count", 0)? > 1 {
        return Err(
            all.unimplemented("split.count", "join the parts with `llama-gguf-split --merge`")
        );
    }
    let (hidden, heads) =
        (all.size(&key("embedding_length"))?, all.size(&key("attention.head_count"))?);
    let head_dim = all.optional_size(&key("attention.key_length"))?.unwrap_or(hidden / heads);
    if all.or(&key("rope.dimension_count"), head_dim)? != head_dim {
        return Err(all.unimplemented(&key("rope.dimension_count"), remedy));
    }
    let own = |name: &str| all.values.get(&key(name));
    if all.or(&key("rope.scaling.attn_factor"), 1.0)? != 1.0 {
        return Err(all.unimplemented(&key("rope.scaling.attn_factor"), remedy));
    }
    // As in llama.cpp, scaling is linear unless a type is named, and a factor of 0 means none.
    let kind = all.or(&key("rope.scaling.type"), "linear".to_owned())?;
    if !["none", "linear", "yarn"].contains(&kind.as_str()) {
        return Err(all.unimplemented(&key("rope.scaling.type"), remedy));
    }
    let factor = own("rope.scaling.factor").or(own("rope.scale_linear"));
    let scaling = factor.filter(|&it| kind != "none" && it.as_f64() != Some(0.0)).map(|factor| {
        json!({
            "rope_type": kind, "factor": factor,
            "original_max_position_embeddings": own("rope.scaling.original_context_length"),
        })
    });
    let id = |name: &str| all.values.get(&format!("tokenizer.ggml.{name}_token_id"));
    let tensor = |name: &str| content.tensor_infos.get(name);
    let mut config = Fields::new(path, Map::new());
    config.fill(json!({
        "model_type": family, "hidden_size": hidden, "num_attention_heads": heads, "head_dim": head_dim,
        "vocab_size": tensor("token_embd.weight").and_then(|it| it.shape.dims().first()),
        "intermediate_size": all.size(&key("feed_forward_length"))?,
        "num_hidden_layers": all.size(&key("block_count"))?,
        "max_position_embeddings": all.size(&key("context_length"))?,
        "num_key_value_heads": own("attention.head_count_kv"),
        "rms_norm_eps": all.positive(&key("attention.layer_norm_rms_epsilon"))?,
        "rope_theta": own("rope.freq_base"), "rope_scaling": scaling,
        "tie_word_embeddings": tensor("output.weight").is_none(),
        "attention_bias": tensor("blk.0.attn_q.bias").is_some(),
        "mlp_bias": tensor("blk.0.ffn_up.bias").is_some(),
        "eos_token_id": [id("eos"), id("eot")], "pad_token_id": id("padding"),
        "quantization_config": {"quant_method": "gguf", "numerics": numerics(content)},
    }));
    Ok(config)
}

/// llama.cpp rounds what meets quantised weights to 8 bits, in blocks of their size.
fn numerics(content: &Content) -> Value {
    let block = |name: &str| Some(content.tensor_infos.get(name)?.ggml_dtype.block_size());
    let activations = match content.tensor_infos.values().map(|it| it.ggml_dtype.block_size()).max()
    {
        None | Some(1) => return json!({}),
        Some(32) => "int8:32",
        Some(_) => "q8_k",
    };
    // The twin rounds the head's input only if the head has a format, so give it the format that
    // changes its weights least.
    let head = block("output.weight").or(block("token_embd.weight")).filter(|&size| size > 1);
    json!({"activations": activations, "modules": head.map(|_| json!({"head": "int8:32"}))})
}
