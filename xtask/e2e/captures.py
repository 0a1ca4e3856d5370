"""Captures as transformers' own `generate` makes them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "The history of the printing press begins",
    "My grandmother always told me that the best way to bake bread is",
    "Bees communicate by",
    "In 1969, the first humans",
]
STEPS = 20


@functools.cache
def load(name: str, dtype: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)), tokenizer


@functools.cache
def generate(
    name: str,
    dtype: str = "bfloat16",
    fault: tuple[int, int] | None = None,
    strength: float = 0.3,
    **options: Any,
) -> tuple[Any, Any]:
    """The inputs and the output. `fault` is a slot, and the step from which its stream is noisy."""
    model, tokenizer = load(name, dtype)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    body = model.base_model
    layers = getattr(body, "layers", None) or body.h
    settings = {"max_new_tokens": STEPS, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    kept = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    torch.manual_seed(0)
    with layers[0].register_forward_hook(_noise(fault, strength)):
        return inputs, model.generate(**inputs, **(settings | kept | options))


def _noise(fault: tuple[int, int] | None, strength: float) -> Callable[..., None]:
    steps = iter(range(1 << 30))

    def hook(_module: Any, _inputs: Any, stream: torch.Tensor) -> None:
        if fault and next(steps) >= fault[1]:
            row = stream[fault[0], -1]
            row += strength * row.std() * torch.randn_like(row)

    return hook


def tensors(inputs: Any, output: Any) -> dict[str, torch.Tensor]:
    return {
        "input_ids": inputs.input_ids,
        "attention_mask": inputs.attention_mask,
        "tokens": output.sequences[:, inputs.input_ids.shape[1] :].contiguous(),
        "logits": torch.stack(output.logits, dim=1),
    }
