"""Faults that hit every row alike and are not rounding, at a chosen size."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from .torch_engine import ONE_AT_A_TIME, Engine
from .torch_numerics import Plant, linears

Fault = Callable[[Engine, float], object]


def output_of(suffix: str, change: Callable[[Any, Any, float], Any]) -> Fault:
    """`change` gets a module's input and output in f32, and the strength."""

    def plant(engine: Engine, strength: float) -> None:
        def hook(_: Any, given: Any, result: Any) -> Any:
            return change(given[0].float(), result.float(), strength).to(result.dtype)

        for name, module in engine.model.named_modules():
            if name.endswith(suffix):
                module.register_forward_hook(hook)

    return plant


def noisy_weights(engine: Engine, strength: float) -> None:
    draws = torch.Generator().manual_seed(0)
    for _, linear in linears(engine):
        noise = torch.randn(linear.weight.shape, generator=draws) * linear.weight.float().std()
        linear.weight.copy_(linear.weight + strength * noise)


def stretched_rope(engine: Engine, strength: float) -> None:
    engine.model.model.rotary_emb.inv_freq /= 1 + strength


FAULTS: dict[str, Fault] = {
    "softmax-scale": output_of("q_proj", lambda x, y, s: y * (1 + s)),
    "activation": output_of("act_fn", lambda x, y, s: x * torch.sigmoid((1 + 4 * s) * x)),
    "mlp-scale": output_of("down_proj", lambda x, y, s: y * (1 - s)),
    "stray-bias": output_of("o_proj", lambda x, y, s: y + s * y.std()),
    "channel-bleed": output_of("up_proj", lambda x, y, s: y + s * y.roll(1, -1)),
    "norm-gain": output_of("input_layernorm", lambda x, y, s: y * (1 + s)),
    "one-layer": output_of("layers.1.mlp", lambda x, y, s: y * (1 + s)),
    "temperature": output_of("lm_head", lambda x, y, s: y * (1 + s)),
    "noisy-weights": noisy_weights,
    "rope-stretch": stretched_rope,
}


def sized(model: str, name: str, times: float) -> Plant:
    """The fault at the strength that adds about `times` the error of bf16."""
    trial, ids = 0.02, torch.arange(5, 45)[None]

    def logits(dtype: Any, strength: float) -> Any:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        FAULTS[name](Engine(loaded, None, ExitStack()), strength)
        return loaded(ids).logits[0, 8:].float()

    with ONE_AT_A_TIME, torch.no_grad():
        exact = logits(torch.float32, 0)
        others = logits(torch.bfloat16, 0), logits(torch.float32, trial)
        noise, effect = (float((it - exact).std(-1).median()) for it in others)
    return lambda engine: FAULTS[name](engine, trial * times * noise / effect)
