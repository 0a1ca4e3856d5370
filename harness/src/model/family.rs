//! The architectures that the decoder knows.

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Gpt2,
    Mistral,
    Qwen2,
    Qwen3,
    Gemma3,
    Phi3,
    Granite,
    GraniteMoe,
    Mixtral,
    Qwen3Moe,
    GptOss,
}

/// Published files leave out some values that equal transformers' defaults.
pub fn defaults(family: Family) -> Value {
    match family {
        Family::Llama | Family::Granite | Family::GraniteMoe => json!({
            "max_position_embeddings": 2048, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000,
        }),
        Family::Gpt2 => json!({"max_position_embeddings": 1024, "vocab_size": 50257}),
        Family::Mistral => json!({"sliding_window": 4096, "num_key_value_heads": 8}),
        Family::Qwen2 => json!({"sliding_window": 4096}),
        Family::Qwen3 => json!({"sliding_window": 4096, "head_dim": 128}),
        Family::Gemma3 => json!({
            "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "max_position_embeddings": 131_072, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "rope_theta": 1e6, "eos_token_id": 1, "pad_token_id": 0,
        }),
        Family::Phi3 => json!({"original_max_position_embeddings": 4096}),
        Family::Mixtral => json!({"rope_theta": 1e6, "num_key_value_heads": 8}),
        Family::GptOss => json!({
            "sliding_window": 128, "head_dim": 64, "num_key_value_heads": 8, "rope_theta": 1.5e5,
            "attention_bias": true, "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "num_experts_per_tok": 4,
        }),
        Family::Qwen3Moe => json!({"sliding_window": 4096, "num_key_value_heads": 4}),
    }
}
