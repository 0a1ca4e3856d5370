"""What a key of config.json stands for, as its name tells."""

from __future__ import annotations

import inspect
import re
from typing import Any, Callable

import transformers


def named(pattern: str) -> Callable[[str], bool]:
    return lambda key: re.search(pattern, key) is not None


is_depth = named(r"^(num_hidden_layers|n_layers?|num_layers|num_blocks|depth)$")
is_hidden = named(r"^(hidden_size|d_model|n_embd|emb_dim|embedding_dim|embed_dim)$")
# An indexer keeps its heads. With few, many keys tie at 0, and an engine may choose any of them.
is_heads = named(r"^(?!index)(.*_)?(n_head|heads|heads_per_layer|query_groups)$")
is_kv_heads = named(r"(key_value|kv|key)_heads$|query_groups$")
is_head_size = named(r"head_?dim$|^(kv_channels|d_head|dim_head|mamba_d_head|head_size)$")
is_width = named(r"intermediate|ffn_(hidden_size|dim)$|^(n_inner|d_inner|dff|dim_ff|block_ff_dim)$")
is_rank = named(r"_rank$|^hc_lowrank$|^(router_hidden_size|hidden_size_per_layer_input)$")
is_experts = named(r"^(num|n|moe_num|num_local|n_routed)_experts$|^zero_expert_num$")
is_chosen = named(r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$")
is_groups = named(r"^(n_group|num_expert_group)$")
is_vocabulary = named(r"^(padded_|unpadded_)?vocab_size(_per_layer_input)?$")
is_token = named(r"token_(id|index|ids)$")
is_context = named(
    r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len|seq_length|context_length"
    r"|model_max_length|max_sequence_length)$"
)
is_window = named(
    r"^(sliding_window(_size)?|(attention_|keep_)?window_size|local_attention|rel_extent"
    r"|attention_chunk_size|index_topk|indexer_budget)$"
)
is_switch = named(r"^(original_max_position_embeddings|floor_scale|log_scaling_n_floor)$")
is_chunk = named(r"^((mamba_)?chunk_size|block_size)$")
is_draft_depth = named(r"^(num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_layers)$")
# These make a layer of another kind come once in so many, or after so many.
is_period = named(
    r"(_period|_interval|_pattern|sparse_step|layer_step|layer_freq|every_n_layers|layer_group_size)$"
)
is_lead = named(
    r"^(first_k_dense_replace|num_dense_(layers|blocks)|moe_layer_start_index)$|_layer_offset$"
)
is_layer_list = named(r"_(layers|layer_ids|layer_indices|idxs|indexes|layers_indices)$")


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def first(given: dict[str, Any], has_role: Callable[[str], bool]) -> Any:
    return next((value for key, value in given.items() if has_role(key) and is_count(value)), None)


def defaults(config: Any) -> dict[str, Any]:
    """Of the keys that the config's own class declares. None is often derived from other keys."""
    declared = inspect.signature(type(config).__init__).parameters
    common = inspect.signature(transformers.PretrainedConfig.__init__).parameters
    return {key: it.default for key, it in declared.items() if key not in common or is_token(key)}


def values(config: Any) -> dict[str, Any]:
    """Of the declared keys, as the config has worked them out."""
    own = vars(config)
    return {
        key: own.get(config.attribute_map.get(key, key), own.get(key)) for key in defaults(config)
    }


def parts(config: Any) -> dict[str, Any]:
    """The configs inside a config, such as a vision tower's."""
    inner = vars(config).items()
    return {key: it for key, it in inner if isinstance(it, transformers.PretrainedConfig)}
