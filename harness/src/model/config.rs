//! `config.json`, reduced to the switches of the one decoder.

use serde_json::{Value, json};

use super::family::{Family, defaults};
use super::fields::Fields;
use super::quantised::Scheme;
use super::rope::Rope;
use crate::support::{Error, Result};

const FAMILIES: &str = "llama, gpt2, mistral, qwen2, qwen3, gemma3, phi3, granite, granitemoe, mixtral, qwen3_moe or gpt_oss";

/// Keys that change the maths, unless they are null or false.
const UNIMPLEMENTED: [&str; 9] = [
    "add_cross_attention",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "per_layer_config",
    "rope_interleaved",
    "use_bidirectional_attention",
];

const MOST_LAYERS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// RMS norm whose gain is one plus the stored weight.
    RmsPlusOne,
    Layer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Relu,
    Gelu,
    GeluTanh,
    /// `GeluTanh`, which transformers computes in eight separately rounded operations.
    GeluStepwise,
    /// `x sigmoid(alpha x)`, gating one plus the other projection. Both are clamped to `limit`.
    ClampedSwish {
        alpha: f32,
        limit: f32,
    },
}

/// What a router's logits become before the chosen ones weight their experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouterScores {
    Softmax,
    Sigmoid,
    Logits,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    pub intermediate: usize,
    /// Whether the chosen experts' weights are scaled to sum to 1.
    pub normalise: bool,
    pub scores: RouterScores,
    /// For each layer, whether it has experts.
    pub sparse: Vec<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub family: Family,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub context: usize,
    /// What attention scores are multiplied by; see [`Config::scale`].
    pub attention_scale: f32,
    pub eos: Vec<u32>,
    pub pad: Option<u32>,
    pub tied_head: bool,
    pub norm: NormKind,
    pub norm_epsilon: f32,
    pub activation: Activation,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    pub logit_scale: f32,
    pub experts: Option<Experts>,
    /// By layer and head: a score that takes its share of the softmax and has no value. They are
    /// weights, so only a [`super::Network`]'s config has them.
    pub(super) sinks: Vec<Vec<f32>>,
    pub(super) scheme: Option<Scheme>,
    scale_by_layer: bool,
    windows: Vec<Option<usize>>,
    pub(super) rope: Option<Rope>,
    /// For layers with a window, where it differs.
    local_rope: Option<Rope>,
}

impl Config {
    /// How many keys a query sees in this layer, its own included.
    pub fn window(&self, layer: usize) -> Option<usize> {
        self.windows[layer]
    }

    pub fn rope(&self, layer: usize) -> Option<&Rope> {
        self.window(layer).and(self.local_rope.as_ref()).or(self.rope.as_ref())
    }

    /// Of the last layer that has one.
    pub fn any_rope(&self) -> Option<&Rope> {
        (0..self.layers).rev().find_map(|layer| self.rope(layer))
    }

    pub fn any_window(&self) -> Option<usize> {
        self.windows.iter().find_map(|window| *window)
    }

    pub fn sink(&self, layer: usize, head: usize) -> Option<f32> {
        self.sinks.get(layer).map(|sinks| sinks[head])
    }

    pub fn scale(&self, layer: usize) -> f32 {
        self.attention_scale / if self.scale_by_layer { (layer + 1) as f32 } else { 1.0 }
    }

    /// Whether the two differ in nothing but how a layer attends.
    pub fn is_alike_outside_attention(&self, other: &Self) -> bool {
        let Self { attention_scale, scale_by_layer, windows, rope, local_rope, .. } = other.clone();
        *other
            == Self { attention_scale, scale_by_layer, windows, rope, local_rope, ..self.clone() }
    }

    pub(super) fn parse(fields: Fields) -> Result<Self> {
        use Family::*;
        let (family, fields) = standardise(&fields)?;
        let hidden = fields.size("hidden_size")?;
        let heads = fields.size("num_attention_heads")?;
        let grouped = fields.optional_size("num_key_value_heads")?.filter(|_| family != Gpt2);
        let kv_heads = grouped.unwrap_or(heads);
        if heads % kv_heads != 0 {
            let why = format!("{kv_heads} does not divide the {heads} attention heads");
            return Err(fields.invalid("num_key_value_heads", why));
        }
        let head_dim = fields.optional_size("head_dim")?.unwrap_or(hidden / heads);
        if head_dim == 0 {
            return Err(fields.invalid("num_attention_heads", "it is above hidden_size"));
        }
        let layers = fields.size("num_hidden_layers")?;
        if layers > MOST_LAYERS {
            return Err(fields.invalid("num_hidden_layers", format!("it is above {MOST_LAYERS}")));
        }
        let biased =
            matches!(family, Llama | Qwen3 | Gemma3 | Granite | GraniteMoe | Qwen3Moe | GptOss)
                && fields.or("attention_bias", false)?;
        let granite = |key| match family {
            Granite | GraniteMoe => {
                Ok::<_, Error>(fields.optional_positive(key)?.unwrap_or(1.0) as f32)
            }
            _ => Ok(1.0),
        };
        let (rope, local_rope) = Rope::parse(&fields, family, head_dim)?;
        let mut context = fields.size("max_position_embeddings")?;
        context = context.max(rope.as_ref().map_or(0, Rope::extended_context));
        Ok(Self {
            family,
            vocabulary: fields.size("vocab_size")?,
            hidden,
            intermediate: match family {
                Gpt2 => fields.optional_size("n_inner")?.unwrap_or(4 * hidden),
                _ => fields.size("intermediate_size")?,
            },
            layers,
            heads,
            kv_heads,
            head_dim,
            context,
            attention_scale: match family {
                Granite | GraniteMoe => granite("attention_multiplier")?,
                Gemma3 => fields.positive("query_pre_attn_scalar")?.powf(-0.5) as f32,
                Gpt2 if !fields.or("scale_attn_weights", true)? => 1.0,
                _ => (head_dim as f64).powf(-0.5) as f32,
            },
            eos: fields.token_ids("eos_token_id"),
            pad: fields.token_ids("pad_token_id").first().copied(),
            tied_head: fields.or("tie_word_embeddings", matches!(family, Gpt2 | Gemma3))?,
            norm: match family {
                Gpt2 => NormKind::Layer,
                Gemma3 => NormKind::RmsPlusOne,
                _ => NormKind::Rms,
            },
            norm_epsilon: match family {
                Gpt2 => fields.or("layer_norm_epsilon", 1e-5)?,
                Phi3 | Mixtral | GptOss => fields.or("rms_norm_eps", 1e-5)?,
                _ => fields.or("rms_norm_eps", 1e-6)?,
            },
            activation: activation(&fields, family)?,
            qkv_bias: biased || matches!(family, Gpt2 | Qwen2),
            output_bias: biased || family == Gpt2,
            mlp_bias: family == Gpt2
                || matches!(family, Llama | Granite) && fields.or("mlp_bias", false)?,
            embedding_scale: match family {
                Gemma3 => (hidden as f32).sqrt(),
                _ => granite("embedding_multiplier")?,
            },
            residual_scale: granite("residual_multiplier")?,
            logit_scale: granite("logits_scaling")?.recip(),
            experts: experts(&fields, family, layers)?,
            sinks: Vec::new(),
            scheme: Scheme::parse(&fields)?,
            scale_by_layer: family == Gpt2
                && fields.or("scale_attn_by_inverse_layer_idx", false)?,
            windows: windows(&fields, family, layers)?,
            rope,
            local_rope,
        })
    }
}

/// Finds the family, refuses what we lack, and fills in transformers' defaults and aliases.
fn standardise(outer: &Fields) -> Result<(Family, Fields)> {
    let mut fields = outer.text_model()?;
    let kind: String = fields.required("model_type")?;
    let family = match kind.as_str() {
        "llama" => Family::Llama,
        "gpt2" => Family::Gpt2,
        "mistral" => Family::Mistral,
        "qwen2" => Family::Qwen2,
        "qwen3" => Family::Qwen3,
        "gemma3" | "gemma3_text" => Family::Gemma3,
        "phi3" => Family::Phi3,
        "granite" => Family::Granite,
        "granitemoe" => Family::GraniteMoe,
        "mixtral" => Family::Mixtral,
        "qwen3_moe" => Family::Qwen3Moe,
        "gpt_oss" => Family::GptOss,
        _ => return Err(fields.unimplemented("model_type", format!("use one of {FAMILIES}"))),
    };
    for key in UNIMPLEMENTED {
        if !matches!(fields.values.get(key), None | Some(Value::Null | Value::Bool(false))) {
            return Err(fields.unimplemented(key, "use --reference transformers"));
        }
    }
    if family == Family::Gpt2 {
        for (alias, key) in [
            ("n_embd", "hidden_size"),
            ("n_head", "num_attention_heads"),
            ("n_layer", "num_hidden_layers"),
            ("n_positions", "max_position_embeddings"),
        ] {
            if let Some(size) = fields.optional_size(alias)? {
                fields.fill(json!({ key: size }));
            }
        }
    }
    if family == Family::GptOss && !fields.values.contains_key("rope_parameters") {
        fields.fill(json!({"rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": false,
        }}));
    }
    fields.fill(defaults(family));
    Ok((family, fields))
}

/// The key that names the activation, and its value in a file that leaves it out.
pub(super) fn default_activation(family: Family) -> (&'static str, &'static str) {
    match family {
        Family::Gpt2 => ("activation_function", "gelu_new"),
        Family::Gemma3 => ("hidden_activation", "gelu_pytorch_tanh"),
        _ => ("hidden_act", "silu"),
    }
}

fn activation(fields: &Fields, family: Family) -> Result<Activation> {
    if family == Family::GptOss {
        let (alpha, limit) = (fields.positive("swiglu_alpha")?, fields.positive("swiglu_limit")?);
        return Ok(Activation::ClampedSwish { alpha: alpha as f32, limit: limit as f32 });
    }
    let (key, default) = default_activation(family);
    match fields.or(key, default.to_owned())?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "relu" => Ok(Activation::Relu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "gelu_new" | "gelu_fast" => Ok(Activation::GeluStepwise),
        _ => Err(fields.unimplemented(key, "use a model with silu, relu or gelu")),
    }
}

fn windows(fields: &Fields, family: Family, layers: usize) -> Result<Vec<Option<usize>>> {
    use Family::*;
    let slides = match family {
        Llama | Gpt2 | Granite | GraniteMoe => false,
        Qwen2 | Qwen3 | Qwen3Moe => fields.or("use_sliding_window", false)?,
        Mistral | Gemma3 | Phi3 | Mixtral | GptOss => true,
    };
    let window = if slides { fields.optional_size("sliding_window")? } else { None };
    if let Some(kinds) = fields.optional::<Vec<String>>("layer_types")? {
        if kinds.len() != layers {
            return Err(fields.invalid("layer_types", format!("it must list {layers} layers")));
        }
        let of_kind = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" if window.is_some() => Ok(window),
            _ => Err(fields.unimplemented("layer_types", "use a model with plain attention")),
        };
        return kinds.iter().map(of_kind).collect();
    }
    let full_layers = fields.or("max_window_layers", 28)?;
    let period = fields.optional_size("sliding_window_pattern")?.unwrap_or(6);
    let has_window = |layer: usize| match family {
        Qwen2 | Qwen3 => layer >= full_layers,
        GptOss => layer.is_multiple_of(2),
        Gemma3 => !(layer + 1).is_multiple_of(period),
        _ => true,
    };
    Ok((0..layers).map(|layer| window.filter(|_| has_window(layer))).collect())
}

fn experts(fields: &Fields, family: Family, layers: usize) -> Result<Option<Experts>> {
    let (intermediate, normalise) = match family {
        Family::Mixtral | Family::GptOss | Family::GraniteMoe => ("intermediate_size", true),
        Family::Qwen3Moe => ("moe_intermediate_size", fields.or("norm_topk_prob", false)?),
        _ => return Ok(None),
    };
    let count = match fields.optional_size("num_experts")? {
        Some(count) => count,
        None => fields.size("num_local_experts")?,
    };
    let chosen = fields.size("num_experts_per_tok")?;
    if chosen > count {
        return Err(fields.invalid("num_experts_per_tok", format!("there are {count} experts")));
    }
    let period = fields.optional_size("decoder_sparse_step")?.unwrap_or(1);
    let dense: Vec<usize> = fields.or("mlp_only_layers", Vec::new())?;
    let sparse = (0..layers).map(|i| (i + 1) % period == 0 && !dense.contains(&i)).collect();
    let (intermediate, scores) = (fields.size(intermediate)?, RouterScores::Softmax);
    Ok(Some(Experts { count, chosen, intermediate, normalise, scores, sparse }))
}
