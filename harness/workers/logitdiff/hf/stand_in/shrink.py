"""Makes a config small, and keeps the ratios by which kernels are chosen."""

from __future__ import annotations

import math
import re
from typing import Any, Dict

from . import keys

Values = Dict[str, Any]

VOCABULARY = 512
CONTEXT = 2048
WINDOW = 24
SWITCH = 64
CHUNK = 32
# A width keeps its alignment up to this, which is the largest block of any quantisation.
WIDTH = 256
# The tokenizer's special tokens. The first ends a text.
SPECIAL_TOKENS = 16
# A list with more distinct values than this numbers its layers, and tells no kinds.
MOST_KINDS = 4
# No layer is taken from a model with so few.
SHALLOW = 4
ROPES = ("rope_scaling", "rope_parameters")


def shrink(given: Values, config: Any) -> Values:
    """`given` is a config.json, and `config` what transformers made of it."""
    text = getattr(config, "text_config", None) or config
    hidden = keys.first(text.to_dict(), keys.is_hidden)
    ids = _TokenIds(getattr(text, "eos_token_id", None))
    small_hidden = keys.first(_own(given.get("text_config") or given, text, ids), keys.is_hidden)

    def whole(given: Values, config: Any) -> Values:
        inner = keys.parts(config)
        # Some files give the text model's keys at the top.
        is_flat = "text_config" in inner and "text_config" not in given and "vocab_size" in given
        small = _own(given, inner.pop("text_config") if is_flat else config, ids)
        for key, part in inner.items():
            kind = {"model_type": part.model_type} if part.model_type else {}
            small[key] = whole(given.get(key) or kind, part)
        # A tower or a projector ends in the text model's width.
        is_end = keys.named("^(out|output|projection|projector_output|text|word_embed_proj)_")
        ends = [key for key, it in _stated(given, config).items() if is_end(key) and it == hidden]
        return {**small, **dict.fromkeys(ends, small_hidden)}

    return whole(given, config)


def _stated(given: Values, config: Any) -> Values:
    """With the defaults that the file leaves out, but not the numbers that follow from others."""
    declared, inner = keys.defaults(config), keys.parts(config)
    has_rope = any(given.get(key) for key in ROPES)
    implied = {
        key: value
        for key, value in keys.values(config).items()
        if key not in inner and not (has_rope and key in ROPES)
        if declared[key] is not None or isinstance(value, (list, dict))
    }
    return {**implied, **{key: it for key, it in given.items() if key not in inner}}


def _own(given: Values, config: Any, ids: _TokenIds) -> Values:
    values = _stated(given, config)
    small = {key: _single(key, value, ids) for key, value in values.items()}
    small.update(_depth(values))
    small.update(_heads(small))
    small.update(_experts(values))
    return {**given, **{key: value for key, value in small.items() if value != values[key]}}


class _TokenIds:
    """Gives each special token a place among the tokenizer's, and the same one in every key."""

    def __init__(self, ends: Any) -> None:
        self.places = {ends[0] if isinstance(ends, list) and ends else ends: 0}

    def __call__(self, id: Any) -> Any:
        if isinstance(id, list):
            return [self(it) for it in id]
        if type(id) is not int or id < 0:
            return id
        return self.places.setdefault(id, min(len(self.places), SPECIAL_TOKENS - 1))


def _single(key: str, value: Any, ids: _TokenIds) -> Any:
    if keys.is_token(key):
        return ids(value)
    if isinstance(value, dict) and key != "per_layer_config":
        return {name: _single(name, it, ids) for name, it in value.items()}
    if isinstance(value, list) and keys.is_width(key) and not keys.is_layer_list(key):
        return [_single(key, it, ids) for it in value]
    if not keys.is_count(value):
        return value
    if keys.is_draft_depth(key):
        # transformers builds no such layers, so there are no weights for them.
        return 0
    limits = [
        (keys.is_vocabulary, VOCABULARY + value % 64),
        (lambda key: key == "unpadded_vocab_size", VOCABULARY),
        (keys.is_context, CONTEXT),
        (keys.is_window, WINDOW),
        (keys.is_switch, SWITCH),
        (keys.is_chunk, CHUNK),
        (keys.is_width, _aligned_like(value)),
        (lambda key: key in ("q_lora_rank", "o_lora_rank"), _aligned_like(value)),
    ]
    return min([value, *(limit for has_role, limit in limits if has_role(key))])


def _aligned_like(width: int, unit: int = 1) -> int:
    """The least multiple of `unit` from WIDTH on that has `width`'s alignment."""
    alignment = math.gcd(width, WIDTH)
    fits = (it for it in range(WIDTH, width) if it % unit == 0 and math.gcd(it, WIDTH) == alignment)
    return next(fits, width)


def _depth(values: Values) -> Values:
    """Keeps the first layers, up to where every kind of layer has come once."""
    depth = keys.first(values, keys.is_depth)
    if not depth:
        return {}
    by_layer, listed, needed = {}, {}, [2]
    for key, value in values.items():
        is_pattern = isinstance(value, str) and key.endswith("pattern")
        if (
            (isinstance(value, list) or is_pattern)
            and len(value) == depth
            and not keys.is_token(key)
        ):
            by_layer[key] = value
            kinds = [value.index(it) + 1 for it in value]
            needed += kinds if len(set(kinds)) <= MOST_KINDS else []
        elif isinstance(value, list) and keys.is_layer_list(key):
            listed[key] = value
            needed += [min(value, default=0) + 1, min(set(range(depth + 1)) - set(value)) + 1]
        elif keys.is_count(value) and (keys.is_period(key) or keys.is_lead(key)):
            needed.append(value + keys.is_lead(key))
        elif key == "block_types":
            needed.append(len(value))
        elif key == "attention_types":
            needed.append(len(value[0][0]))
    kept = max(count for count in needed if count <= depth) if depth > SHALLOW else depth
    changes: Values = {}
    if "attention_types" in values:
        changes["attention_types"] = [[values["attention_types"][0][0], 1]]
    # The last layers read the cache of earlier ones, and both parts need every kind.
    if values.get("num_kv_shared_layers"):
        kept = 1 + max(map(values["layer_types"].index, values["layer_types"]))
        kept, changes["num_kv_shared_layers"] = 2 * kept, kept
    for key in ("max_window_layers", "moe_layer_end_index"):
        if keys.is_count(values.get(key)):
            changes[key] = min(values[key], kept - max(depth - values[key], 0), kept)
            changes[key] = max(changes[key], 1)
    changes.update({key: kept for key, it in values.items() if keys.is_depth(key) and it == depth})
    changes.update({key: value[:kept] for key, value in by_layer.items()})
    changes.update({key: [it for it in value if it < kept] for key, value in listed.items()})
    return changes


def _heads(values: Values) -> Values:
    """Divides counts of heads alike, which keeps each head's size and each group's."""
    hidden = keys.first(values, keys.is_hidden)
    if not hidden or hidden <= WIDTH:
        return {}
    counts = {
        key: count
        for key, count in values.items()
        if keys.is_count(count) and count > (2 if key.endswith("n_groups") else 1)
        if keys.is_heads(key) or key.endswith("n_groups")
    }
    # A layer's heads follow from the model's width, unless the config gives them a size.
    is_sized = any(keys.is_count(values.get(key)) for key in ("head_dim", "qk_rope_head_dim"))
    is_free = is_sized and ("mamba_head_dim" in values or not any("expand" in it for it in values))
    if is_free:
        changes = {}
        for key, count in counts.items():
            alike = [other for name, other in counts.items() if _mixer(name) == _mixer(key)]
            changes[key] = count // _divisor(alike, count)
        heads = changes.get("num_attention_heads", 1)
        divisor = counts.get("num_attention_heads", 1) // heads
        small = _aligned_like(hidden, heads if hidden % (heads * divisor) == 0 else 1)
    else:
        divisor = _divisor([hidden, *counts.values()], 2 * hidden // WIDTH)
        changes, small = {key: it // divisor for key, it in counts.items()}, hidden // divisor
    for key, value in values.items():
        if keys.is_heads(key) and isinstance(value, list):
            changes[key] = [max(count // divisor, 1) for count in value]
        elif keys.is_hidden(key) and value == hidden:
            changes[key] = small
        elif key in ("mamba_d_ssm", "lru_width", "attention_hidden_size", "block_dim", "conv_dim"):
            changes[key] = value and value // divisor
    return changes


def _mixer(key: str) -> str:
    """The kind of layer that a count of heads belongs to. Attention has no prefix."""
    found = re.match(r"mamba|linear|swa", "mamba" if key == "n_groups" else key)
    return found[0] if found else ""


def _divisor(counts: list[int], most: int) -> int:
    """The largest that leaves two of each: with one group, a wrong choice of it would go unseen."""
    suits = (it for it in range(1, most + 1) if all(n % it == 0 and n >= 2 * it for n in counts))
    return max(suits, default=1)


def _experts(values: Values) -> Values:
    """Keeps the groups, and how many are chosen. Twice as many remain to choose from."""
    chosen = keys.first(values, keys.is_chosen) or 2
    groups = keys.first(values, keys.is_groups) or 1
    each = max(2, math.ceil(2 * chosen / (values.get("topk_group") or groups)))
    few = groups * max(each, 8 // groups)
    counts = {key: it for key, it in values.items() if keys.is_experts(key) and keys.is_count(it)}
    return {key: min(count, few) for key, count in counts.items()}
