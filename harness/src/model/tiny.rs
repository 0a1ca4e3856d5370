//! Seeded models of a few hundred kilobytes, for tests that need no download.

use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use super::checkpoint::ENTRY_FILES;
use super::config::{Config, NormKind};
use super::family::Family;
use super::fields::Fields;
use crate::data::Dtype;
use crate::support::{Error, Result, files};

pub const FAMILIES: [&str; 12] = [
    "llama",
    "gpt2",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3",
    "phi3",
    "granite",
    "granitemoe",
    "mixtral",
    "qwen3_moe",
    "gpt_oss",
];

const VOCABULARY: usize = 512;
const SPECIAL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
/// About that of a trained model.
const LOGIT_SPREAD: f32 = 2.5;
/// Enough for a query to favour a few keys, so that positions matter.
const SCORE_SPREAD: f32 = 1.7;
const CHAT_TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[cfg(test)]
pub fn write(dir: &Path, family: &str, seed: u64) -> Result<()> {
    write_with(dir, family, seed, Map::new())
}

/// `changes` replace values in the family's `config.json`.
pub fn write_with(dir: &Path, family: &str, seed: u64, changes: Map<String, Value>) -> Result<()> {
    let mut settings = settings(family)?;
    settings.extend(changes);
    let config_path = dir.join("config.json");
    let config = Config::parse(Fields::new(&config_path, settings.clone()))?;
    refuse_to_overwrite(dir)?;
    let dtype = if config.family == Family::Gpt2 { Dtype::F32 } else { Dtype::Bf16 };
    let random = ChaCha8Rng::seed_from_u64(seed);
    let mut tensors = Tensors { config: &config, dtype, random, list: Vec::new() };
    tensors.model();
    for (name, contents) in tokenizer_files() {
        files::write_json(&dir.join(name), &contents)?;
    }
    files::write_json(&config_path, &settings)?;
    tensors.save(&dir.join(ENTRY_FILES[0]))
}

/// The same for every family and seed.
fn tokenizer_files() -> [(&'static str, Value); 2] {
    let config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[0],
        "chat_template": CHAT_TEMPLATE,
    });
    [("tokenizer.json", tokenizer()), ("tokenizer_config.json", config)]
}

/// Our own models are known by their tokenizer, and by a config that starts as ours do.
fn refuse_to_overwrite(dir: &Path) -> Result<()> {
    let read = |name: &str| Fields::read(&dir.join(name)).map(|fields| fields.values).ok();
    let is_ours =
        tokenizer_files().iter().all(|(name, ours)| read(name).as_ref() == ours.as_object())
            && read("config.json")
                .is_none_or(|config| config.keys().take(2).eq(["model_type", "vocab_size"]));
    let names = ["config.json", "tokenizer.json", "tokenizer_config.json"].into_iter();
    match names.chain(ENTRY_FILES).find(|name| dir.join(name).symlink_metadata().is_ok()) {
        Some(name) if !is_ours => Err(Error::input(
            format!("{} holds a model that tiny-model did not write: it has {name}", dir.display()),
            "give a new or empty folder",
        )),
        _ => Ok(()),
    }
}

fn settings(family: &str) -> Result<Map<String, Value>> {
    let shared = json!({
        "model_type": family, "vocab_size": VOCABULARY,
        "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": null,
    });
    let shape = match family {
        "gpt2" => json!({"n_embd": 64, "n_head": 4, "n_layer": 3, "n_positions": 2048}),
        _ => json!({
            "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3,
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048,
            "rope_theta": 1e5, "rms_norm_eps": 1e-5,
        }),
    };
    let own = match family {
        "llama" | "gpt2" => json!({"tie_word_embeddings": true}),
        "mistral" => json!({"sliding_window": 24}),
        "qwen2" => {
            json!({"use_sliding_window": true, "sliding_window": 24, "max_window_layers": 1})
        }
        "qwen3" => json!({"head_dim": 32, "rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64,
        }}),
        "gemma3" => json!({
            "model_type": "gemma3_text", "head_dim": 32, "query_pre_attn_scalar": 24,
            "sliding_window": 24, "sliding_window_pattern": 2, "rope_local_base_freq": 1e3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        }),
        "phi3" => json!({"original_max_position_embeddings": 64, "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.5, 1.8, 2.0],
            "long_factor": [1.0, 1.5, 2.5, 4.0, 8.0, 16.0, 24.0, 32.0],
        }}),
        "granite" => json!({
            "tie_word_embeddings": true, "embedding_multiplier": 3.0, "logits_scaling": 6.0,
            "residual_multiplier": 0.6, "attention_multiplier": 0.125,
        }),
        "granitemoe" => json!({
            "tie_word_embeddings": true, "embedding_multiplier": 3.0, "logits_scaling": 6.0,
            "residual_multiplier": 0.6, "attention_multiplier": 0.125,
            "num_local_experts": 8, "num_experts_per_tok": 4, "intermediate_size": 32,
        }),
        "gpt_oss" => json!({
            "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "head_dim": 16,
            "sliding_window": 24, "swiglu_limit": 1.5, "rope_scaling": {
                "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "truncate": false,
            },
        }),
        "mixtral" => json!({"num_local_experts": 4, "num_experts_per_tok": 2}),
        "qwen3_moe" => json!({
            "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
            "norm_topk_prob": true, "mlp_only_layers": [1],
        }),
        _ => {
            return Err(Error::input(
                format!("there is no tiny model of the family \"{family}\""),
                format!("use one of {}", FAMILIES.join(", ")),
            ));
        }
    };
    let parts = [shared, shape, own];
    Ok(parts.iter().filter_map(Value::as_object).flat_map(Map::clone).collect())
}

struct Tensors<'a> {
    config: &'a Config,
    dtype: Dtype,
    random: ChaCha8Rng,
    list: Vec<(String, Vec<usize>, Vec<u8>)>,
}

impl Tensors<'_> {
    fn add(&mut self, name: String, shape: &[usize], value: impl Fn(usize, f32) -> f32) {
        let draw = |index| value(index, self.random.sample(StandardNormal));
        let values: Vec<f32> = (0..shape.iter().product()).map(draw).collect();
        let mut bytes = Vec::new();
        self.dtype.encode(&values, &mut bytes);
        self.list.push((name, shape.to_vec(), bytes));
    }

    fn table(&mut self, name: &str, rows: usize, spread: f32) {
        self.add(format!("{name}.weight"), &[rows, self.config.hidden], |_, z| z * spread);
    }

    fn norm(&mut self, name: &str, size: usize, gain: impl Fn(usize) -> f32) {
        let offset = if self.config.norm == NormKind::RmsPlusOne { 1.0 } else { 0.0 };
        self.add(format!("{name}.weight"), &[size], |i, z| gain(i) * (1.0 + 0.1 * z) - offset);
        if self.config.norm == NormKind::Layer {
            self.add(format!("{name}.bias"), &[size], |_, z| 0.05 * z);
        }
    }

    /// Takes inputs of spread 1 to outputs of spread `gain`.
    fn linear(&mut self, name: &str, [outputs, inputs]: [usize; 2], gain: f32, bias: bool) {
        let is_gpt2 = self.config.family == Family::Gpt2;
        let shape = if is_gpt2 { [inputs, outputs] } else { [outputs, inputs] };
        self.add(format!("{name}.weight"), &shape, |_, z| z * gain / (inputs as f32).sqrt());
        if bias {
            self.add(format!("{name}.bias"), &[outputs], |_, z| 0.05 * z);
        }
    }

    fn model(&mut self) {
        let config = self.config;
        let Config { hidden, vocabulary, .. } = *config;
        let spread = config.embedding_scale.recip();
        let final_norm = if config.family == Family::Gpt2 {
            self.table("transformer.wte", vocabulary, spread);
            self.table("transformer.wpe", config.context, spread / 2.0);
            (0..config.layers).for_each(|index| self.gpt2_layer(index));
            "transformer.ln_f"
        } else {
            self.table("model.embed_tokens", vocabulary, spread);
            (0..config.layers).for_each(|index| self.layer(index));
            "model.norm"
        };
        if !config.tied_head {
            self.table("lm_head", vocabulary, spread);
        }
        // Mixed signs keep a tied head from always predicting the token that it was given.
        let gain = LOGIT_SPREAD / (spread * config.logit_scale * (hidden as f32).sqrt());
        self.norm(final_norm, hidden, |index| if index % 2 == 0 { gain } else { -gain });
    }

    fn gpt2_layer(&mut self, index: usize) {
        let Config { hidden, intermediate, .. } = *self.config;
        let name = |part| format!("transformer.h.{index}.{part}");
        self.norm(&name("ln_1"), hidden, |_| 1.0);
        self.norm(&name("ln_2"), hidden, |_| 1.0);
        self.linear(&name("attn.c_attn"), [3 * hidden, hidden], SCORE_SPREAD.sqrt(), true);
        self.linear(&name("attn.c_proj"), [hidden, hidden], 0.6, true);
        self.linear(&name("mlp.c_fc"), [intermediate, hidden], 1.0, true);
        self.linear(&name("mlp.c_proj"), [hidden, intermediate], 0.7, true);
    }

    fn layer(&mut self, index: usize) {
        let config = self.config;
        let Config { family, hidden, head_dim, qkv_bias, .. } = *config;
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let (wide, narrow) = (config.heads * head_dim, config.kv_heads * head_dim);
        let amplitude = config.rope(index).map_or(1.0, |rope| rope.frequencies(1).amplitude);
        let unit_score = config.attention_scale * (head_dim as f32).sqrt();
        let sharp = (SCORE_SPREAD / unit_score).sqrt() / amplitude;
        self.norm(&name("input_layernorm"), hidden, |_| 1.0);
        if family == Family::Gemma3 {
            self.norm(&name("post_attention_layernorm"), hidden, |_| 0.5);
            self.norm(&name("pre_feedforward_layernorm"), hidden, |_| 1.0);
            self.norm(&name("post_feedforward_layernorm"), hidden, |_| 0.5);
        } else {
            self.norm(&name("post_attention_layernorm"), hidden, |_| 1.0);
        }
        if family == Family::Phi3 {
            self.linear(&name("self_attn.qkv_proj"), [wide + 2 * narrow, hidden], sharp, false);
        } else {
            self.linear(&name("self_attn.q_proj"), [wide, hidden], sharp, qkv_bias);
            self.linear(&name("self_attn.k_proj"), [narrow, hidden], sharp, qkv_bias);
            self.linear(&name("self_attn.v_proj"), [narrow, hidden], 1.0, qkv_bias);
        }
        if matches!(family, Family::Qwen3 | Family::Qwen3Moe | Family::Gemma3) {
            self.norm(&name("self_attn.q_norm"), head_dim, |_| sharp);
            self.norm(&name("self_attn.k_norm"), head_dim, |_| sharp);
        }
        self.linear(&name("self_attn.o_proj"), [hidden, wide], 0.8, config.output_bias);
        let Some(experts) = config.experts.as_ref().filter(|experts| experts.sparse[index]) else {
            return self.mlp(&name("mlp"), config.intermediate);
        };
        if family == Family::GptOss {
            let (count, width) = (experts.count, experts.intermediate);
            self.add(name("self_attn.sinks"), &[config.heads], |_, z| 1.0 + z);
            self.linear(&name("mlp.router"), [count, hidden], 1.5, true);
            for (part, inputs, outputs) in [("gate_up", hidden, 2 * width), ("down", width, hidden)]
            {
                let part = name(&format!("mlp.experts.{part}_proj"));
                self.add(format!("{part}_bias"), &[count, outputs], |_, z| 0.05 * z);
                self.add(part, &[count, inputs, outputs], |_, z| 0.8 * z / (inputs as f32).sqrt());
            }
            return;
        }
        if family == Family::GraniteMoe {
            let (count, width) = (experts.count, experts.intermediate);
            self.linear(&name("block_sparse_moe.router.layer"), [count, hidden], 1.5, false);
            for (part, inputs, outputs) in [("input", hidden, 2 * width), ("output", width, hidden)]
            {
                let part = name(&format!("block_sparse_moe.{part}_linear.weight"));
                self.add(part, &[count, outputs, inputs], |_, z| 0.8 * z / (inputs as f32).sqrt());
            }
            return;
        }
        let block = name(if family == Family::Mixtral { "block_sparse_moe" } else { "mlp" });
        self.linear(&format!("{block}.gate"), [experts.count, hidden], 1.5, false);
        for expert in 0..experts.count {
            self.mlp(&format!("{block}.experts.{expert}"), experts.intermediate);
        }
    }

    fn mlp(&mut self, prefix: &str, width: usize) {
        let Config { family, hidden, mlp_bias, .. } = *self.config;
        let (inputs, rows, down): (&[&str], _, _) = match family {
            Family::Mixtral => (&["w1", "w3"], width, "w2"),
            Family::Phi3 => (&["gate_up_proj"], 2 * width, "down_proj"),
            _ => (&["gate_proj", "up_proj"], width, "down_proj"),
        };
        for name in inputs {
            self.linear(&format!("{prefix}.{name}"), [rows, hidden], 1.0, mlp_bias);
        }
        self.linear(&format!("{prefix}.{down}"), [hidden, width], 0.8, mlp_bias);
    }

    fn save(&self, path: &Path) -> Result<()> {
        let dtype = match self.dtype {
            Dtype::F32 => safetensors::Dtype::F32,
            _ => safetensors::Dtype::BF16,
        };
        let views = self.list.iter().map(|(name, shape, bytes)| {
            TensorView::new(dtype, shape.clone(), bytes).map(|view| (name, view))
        });
        let metadata = [("format".to_owned(), "pt".to_owned())].into();
        let bytes = views
            .collect::<Result<Vec<_>, _>>()
            .and_then(|views| safetensors::serialize(views, Some(metadata)))
            .map_err(|e| Error::input(format!("cannot store the model: {e}"), "make it smaller"))?;
        files::write(path, &bytes)
    }
}

/// Byte-level BPE: special tokens, every byte, then pairs of common letters.
fn tokenizer() -> Value {
    let mut bytes: Vec<char> =
        tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet().into_iter().collect();
    bytes.sort_unstable();
    let letters = "etaoinshrdlcumwf";
    let merges: Vec<[char; 2]> = ("Ġ".chars().chain(letters.chars()))
        .flat_map(|first| letters.chars().map(move |second| [first, second]))
        .take(VOCABULARY - SPECIAL_TOKENS.len() - bytes.len())
        .collect();
    let pieces = (SPECIAL_TOKENS.map(String::from).into_iter())
        .chain(bytes.iter().map(char::to_string))
        .chain(merges.iter().map(String::from_iter));
    let vocabulary: Map<String, Value> = pieces.zip((0..).map(|id: u32| id.into())).collect();
    let added = SPECIAL_TOKENS.iter().enumerate().map(|(id, content)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true,
    });
    json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    })
}
