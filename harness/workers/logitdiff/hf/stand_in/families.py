"""Configs for a family of which only the name is given.

Keys are set off their defaults, since an engine that ignores a key gets its default right.
"""

from __future__ import annotations

from typing import Any

from transformers.models.auto import modeling_auto

from . import keys
from .shrink import WINDOW, Values

HIDDEN, HEADS, HEAD_SIZE = 128, 4, 32

# Switches that choose a kernel, an output or another task, and no other mathematics.
is_left_alone = keys.named(
    r"^(is_|output_|return_|summary_|classifier_|rescale_|use_(cache|mamba|mem_eff|assoc))"
    r"|bidirectional|cross_attention|_overlap$|slow_but_exact|prefix_lm|^causal$"
)
# Halves of other models, models whose prompts are not read causally, and a second name of GPT-2.
is_no_decoder = keys.named(
    r"^(bert-generation|blt|cpmant|gpt-sw3|musicgen.*|trocr|whisper|xlnet|speech_to_text_2"
    r"|transfo-xl|.*_assistant)$"
)
is_for_training = keys.named(r"drop|init|loss|jitter|noise|time_step|_std|_dt_|a_log")
is_cap = keys.named(r"soft_?cap|swiglu_limit$|^clip_qkv$")
is_epsilon = keys.named(r"(norm|rms)_eps(ilon)?")
is_factor = keys.named(r"multiplier|scal(e|ing|ar)|_alpha|_beta|temperature")

_HYBRID = {"mamba_n_heads": 8, "mamba_n_groups": 2}
_INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD_SIZE,
    "indexer_budget": WINDOW,
    "indexer_compress_ratio": 4,
}
_SECTIONED_ROPE = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [6, 5, 5]}
_LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 16 for pair in range(HEAD_SIZE // 2)],
    "long_factor": [1.0 + 2 * pair for pair in range(HEAD_SIZE // 2)],
}
# What a name's defaults lack to be a model of its kind, or what the rules below get wrong.
OWN_KEYS: dict[str, Values] = {
    "bamba": {**_HYBRID, "attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONED_ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 300.0, "clip_qkv": 2.0}},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {**_HYBRID, "mamba_d_ssm": 2 * HIDDEN},
    "granitemoehybrid": {**_HYBRID, "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "gpt_neox_japanese": {"intermediate_multiple_size": 2},
    "hrm_text": {"num_hidden_layers": 2},
    "kolibri1_1": {"index_num_heads": 2, "index_compression": 2, "index_num_local_tokens": 8},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 2},
    "phi3": {"rope_scaling": _LONG_ROPE},
    "phi4_multimodal": {
        "audio_config": {"num_blocks": 1},
        "vision_config": {"num_hidden_layers": 1},
    },
    "qwen4_exp_text": _INDEXER,
    "zamba": {"num_hidden_layers": 4, "attn_layer_offset": 0, "n_mamba_heads": 2},
}


def names() -> list[str]:
    """The text generators. A multimodal wrapper's text model has a name of its own."""
    others = {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    others.update(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
    others.update(getattr(modeling_auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", ()))
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted(name for name in causal if name not in others and not is_no_decoder(name))


def numbers(config: Any) -> Values:
    """Small sizes, and other numbers than the defaults."""
    declared, values = keys.defaults(config), keys.values(config)
    changes = {key: numbers(part) for key, part in keys.parts(config).items()}
    for key, part in keys.parts(config).items():
        changes[key].update({"model_type": part.model_type} if part.model_type else {})
    for key in declared.keys() - changes.keys():
        value = values.get(key)
        if (other := _number(key, value, declared[key] is None, values)) is not None:
            changes[key] = other
    for key, own in OWN_KEYS.get(config.model_type, {}).items():
        changes[key] = {**changes[key], **own} if key in keys.parts(config) else own
    return changes


def switches(config: Any) -> Values:
    """Each the other way."""
    declared = keys.defaults(config).items()
    return {key: not it for key, it in declared if type(it) is bool and not is_left_alone(key)}


def _number(key: str, value: Any, is_derived: bool, values: Values) -> Any:
    if key == "use_mamba_kernels":
        # Older releases refuse to run on a CPU with it.
        return False
    if key == "sliding_window":
        return WINDOW
    if isinstance(value, dict) and "rope" in key:
        return _rope(value)
    if key == "head_dim" and value == values.get("qk_rope_head_dim", 0):
        return HEAD_SIZE // 2
    if key == "head_dim" and value is None:
        return HEAD_SIZE
    if isinstance(value, list) and keys.is_width(key):
        return 2 * HIDDEN
    if keys.is_kv_heads(key):
        # Latent attention has no groups.
        return HEADS if "kv_lora_rank" in values else 1 if value == 1 else HEADS // 2
    if keys.is_experts(key) and value is None:
        return 8
    if keys.is_chosen(key) and value is None:
        return 2
    if type(value) not in (int, float) or value <= 0 or is_for_training(key):
        return None
    sizes = [
        (keys.is_hidden, HIDDEN),
        (keys.is_heads, HEADS),
        (lambda key: key in ("qk_rope_head_dim", "rotary_dim"), HEAD_SIZE // 2),
        (keys.is_head_size, None if is_derived else HEAD_SIZE),
        (keys.is_width, 64 if "moe" in key or "expert" in key else 2 * HIDDEN),
        (keys.is_rank, 32),
        (lambda key: key.endswith("embed_dim"), HIDDEN),
        (lambda key: key.endswith(("state_size", "d_state")), 16),
        (keys.is_experts, 8),
        (keys.is_chosen, min(value, 3) if value != 3 else 2),
        (keys.is_groups, min(value, 2)),
        (lambda key: key == "topk_group", 1),
        (keys.is_period, 1 if value == 1 else 3 if value == 2 else 2),
        (keys.is_lead, 1),
        (lambda key: key == "max_window_layers", 1),
        (lambda key: key == "query_pre_attn_scalar", 24),
        (keys.is_switch, None),
        (is_cap, 6.0),
        (is_epsilon, 0.02),
        (lambda key: "theta" in key or key.endswith(("base_freq", "emb_base")), _theta(value)),
        (is_factor, 0.75 * value if type(value) is float else None),
    ]
    return next((size for has_role, size in sizes if has_role(key)), None)


def _theta(default: float) -> float:
    """Low, so that even slow pairs turn within a short row."""
    return type(default)(default**0.5 * 3)


def _rope(settings: Values) -> Values:
    def other(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _rope(value)
        return _theta(value) if key == "rope_theta" else value

    return {key: other(key, value) for key, value in settings.items()}
