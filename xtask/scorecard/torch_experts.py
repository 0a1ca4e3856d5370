"""Faults in a trained mixture of experts, at a chosen multiple of its healthy error."""

from collections.abc import Callable
from typing import Any

import torch

from .torch_engine import Engine

Change = Callable[[Any, float], Any]
SENTENCES = (
    "The committee met on Tuesday to discuss the new bridge, and after a long debate it agreed "
    "to ask the engineers for a cheaper design. Work is now expected to begin in the spring."
)


def gain(output: Any, strength: float) -> Any:
    return output * (1 + strength)


def bleed(output: Any, strength: float) -> Any:
    return output + strength * output.roll(1, -1)


# The end of the modules' names, and what becomes of their output.
FAULTS: dict[str, tuple[str, Change]] = {
    "softmax-scale": ("q_proj", gain),
    "key-bleed": ("k_proj", bleed),
    "value-scale": ("v_proj", gain),
    "stray-bias": ("o_proj", lambda output, strength: output + strength * output.std()),
    "norm-gain": ("post_attention_layernorm", gain),
    "experts-scale": ("block_sparse_moe", gain),
    "experts-bleed": ("block_sparse_moe", bleed),
    "one-layer-experts": ("layers.11.block_sparse_moe", bleed),
    "one-layer-attention": ("layers.17.self_attn.o_proj", gain),
    "final-norm": ("model.norm", bleed),
}


def sized(name: str, times: float, engine: Engine) -> None:
    """Plants the fault at the strength that adds about `times` the error of bf16."""
    import transformers

    model, (ending, change), strength = engine.model, FAULTS[name], 0.0
    ids = transformers.AutoTokenizer.from_pretrained(model.name_or_path)(SENTENCES).input_ids

    def logits(of: Any) -> Any:
        return of(torch.tensor([ids])).logits[0, 4:].float()

    exact = logits(type(model).from_pretrained(model.name_or_path, dtype=torch.float32))
    noise = float((logits(model) - exact).std(-1).median())
    for path, module in model.named_modules():
        if path.endswith(ending):
            module.register_forward_hook(lambda _, __, output: change(output, strength))
    strength = 0.05
    for _ in range(4):
        ratio = float((logits(model) - exact).std(-1).median()) / noise
        strength *= times / max(ratio**2 - 1, 0.25) ** 0.5
