"""Tiny random models that transformers builds, of families that the candle reference lacks."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES: dict[str, dict[str, Any]] = {
    # Multi-head latent attention, and experts that are chosen by group.
    "deepseek_v3": {
        **EXPERTS,
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    # Linear attention in one layer, and full attention in the other.
    "qwen3_next": {
        **EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "llama4_text": {"head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 128},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "gemma2": {"head_dim": 16, "sliding_window": 24, "query_pre_attn_scalar": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "cohere": {"logit_scale": 1.0},
    "olmo2": {},
    "gpt_neox": {},
    "starcoder2": {},
    "phi": {},
    # A multimodal wrapper, whose text model is the Cohere 2 below.
    "aya_vision": {},
}
VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}


def build(config: Any, auto_class: Any, folder: Path, tokenizer: Path) -> Path:
    """Saves a model whose attention is selective, and whose logits spread as trained ones do."""
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    with torch.no_grad():
        for weights in model.parameters():
            if weights.ndim > 1:
                weights.normal_(std=0.12)
        model.get_output_embeddings().weight.normal_(std=0.3)
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    return folder


def write(family: str, folder: Path, tokenizer: Path) -> Path:
    if family == "aya_vision":
        text = {**SIZES, "model_type": "cohere2", "sliding_window": 24, "logit_scale": 1.0}
        config = transformers.AyaVisionConfig(
            text_config=text, vision_config=dict(VISION), alignment_intermediate_size=32
        )
        return build(config, transformers.AutoModelForImageTextToText, folder, tokenizer)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family]})
    return build(config, transformers.AutoModelForCausalLM, folder, tokenizer)
