"""A model in another dtype that shares a loaded one's weights, and converts them as it runs."""

from __future__ import annotations

import copy
from collections import Counter
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import torch
from safetensors import safe_open

from .loading import DTYPE_KEYWORD, empty_weights
from .memory import Stored

# Each converted tensor starts on a cache line, as it would in memory of its own.
ALIGNMENT = 64


def bulk_dtype(tensors: list[Stored]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]


def exact_state(model: Any, tensors: list[Stored]) -> dict[str, torch.Tensor] | None:
    """The state of a model that was loaded in the bulk's dtype, with what that rounded put back.

    transformers renames tensors, so they are found by value. None if one cannot be found.
    """
    state, bulk = dict(model.state_dict()), bulk_dtype(tensors)
    for stored in (tensor for tensor in tensors if tensor.dtype != bulk and bulk != "f32"):
        with safe_open(stored.file, "pt") as file:
            exact = file.get_tensor(stored.name).to(model.device)
        if torch.equal(exact.to(model.dtype).float(), exact.float()):
            continue
        names = [name for name, it in state.items() if torch.equal(it, exact.to(it.dtype))]
        if not names:
            return None
        state[max(names, key=lambda it: SequenceMatcher(None, it, stored.name).ratio())] = exact
    return state


def converting(
    loaded: Any, state: dict[str, torch.Tensor], dtype: torch.dtype, config: Any = None
) -> Any:
    """What `from_pretrained` gives for `dtype`, holding only one layer in it at a time.

    A weight is NaN outside its own layer's call, so a model that reads it there gives no
    plausible logits.
    """
    model, device = _without_weights(loaded, config or loaded.config, dtype), loaded.device
    kept_wide = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        kept_wide += getattr(model, "_keep_in_fp32_modules", None) or ()
    layers = _layers(model)
    in_layers = {module for layer in layers for module in layer.modules()}
    sources = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, state.get(prefix + name, buffer).to(device, buffer.dtype))
        for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            source = state[prefix + name]
            own = torch.float32 if any(it in prefix + name for it in kept_wide) else empty.dtype
            is_converted = module in in_layers and source.dtype != own
            data = _absent(source, own) if is_converted else source.to(own)
            setattr(module, name, torch.nn.Parameter(data, requires_grad=False))
            if is_converted:
                sources[getattr(module, name)] = source
    parts = [[(it, sources[it]) for it in layer.parameters() if it in sources] for layer in layers]
    # One buffer serves every layer, since fresh pages cost more than the conversion does.
    size = max((sum(_room(weight) for weight, _ in part) for part in parts), default=0)
    scratch = torch.zeros(size, dtype=torch.uint8, device=device)
    for layer, part in zip(layers, parts):
        layer.register_forward_pre_hook(partial(_convert, part, scratch))
        layer.register_forward_hook(partial(_forget, part))
    return model.eval()


def _without_weights(loaded: Any, config: Any, dtype: torch.dtype) -> Any:
    """Buffers are computed anew, since a narrow dtype may have rounded the loaded model's."""
    arguments = {DTYPE_KEYWORD: dtype, "attn_implementation": "eager"}
    with empty_weights():
        return type(loaded)._from_config(copy.deepcopy(config), **arguments)


def _layers(model: Any) -> list[Any]:
    """The members of each outermost list of modules, the embedding and the head."""

    def within(module: Any) -> list[Any]:
        if isinstance(module, torch.nn.ModuleList):
            return list(module)
        return [layer for child in module.children() for layer in within(child)]

    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    return [*within(model), *(end for end in ends if end is not None)]


def _room(weight: torch.Tensor) -> int:
    return -(-weight.numel() * weight.element_size() // ALIGNMENT) * ALIGNMENT


def _absent(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=like.device).expand(like.shape)


def _convert(part: list[tuple[Any, Any]], scratch: torch.Tensor, *_: Any) -> None:
    for weight, source in part:
        place, scratch = scratch[: _room(weight)].view(weight.dtype), scratch[_room(weight) :]
        weight.data = place[: source.numel()].view(source.shape).copy_(source)


def _forget(part: list[tuple[Any, Any]], *_: Any) -> None:
    for weight, source in part:
        weight.data = _absent(source, weight.dtype)
