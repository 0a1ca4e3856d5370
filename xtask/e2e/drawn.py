"""Faults whose module, layer and kind of damage are drawn at random."""

import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import planted
import ports
import torch
from torch.nn import functional

Change = Callable[[Any], Any]
EVERY_LAYER = 0.2


class Drawn(NamedTuple):
    module: str
    """As transformers names it, with `*` for every layer."""
    damage: str


def _noisy(x: Any) -> Any:
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return x + (0.3 * x.float().square().mean().sqrt() * noise).to(x.dtype)


def _half_missing(x: Any) -> Any:
    return planted.zeroed(2)(x.clone())


OF_WEIGHTS: dict[str, Change] = {
    "half missing": _half_missing,
    "transposed": lambda x: x.mT.reshape(x.shape) if x.dim() > 1 else x.flip(0),
    "rolled": lambda x: x.roll(1, 0),
    "noise": _noisy,
    "int3": planted.quantised(3),
    "initialised": lambda x: torch.ones_like(x) if x.dim() == 1 else x.flip(0, 1),
    "scaled": lambda x: x * 1.3,
}
OF_OUTPUTS: dict[str, Change] = {
    "gain": lambda x: x * 0.7,
    "zero": lambda x: x * 0,
    "a quarter lost": lambda x: planted.zeroed(4)(x.clone()),
    "columns rolled": lambda x: x.roll(x.shape[-1] // 2, -1),
    "clipped": planted.clipped,
    "signs lost": lambda x: x.abs(),
    "int3": planted.quantised(3),
    "offset": lambda x: x + 0.5 * x.abs().mean(-1, keepdim=True),
}
WHEN: dict[str, Callable[[Any], bool]] = {
    "always": lambda x: True,
    "in decode": lambda x: x[..., 0].numel() == 1,
    "in prefill": lambda x: x[..., 0].numel() > 1,
}
# The port's modules, and the reference's for each part of them.
OF_THE_PORT = {
    "n1": ["input_layernorm"],
    "mixer": ["self_attn"],
    "mixer.qkv": [f"self_attn.{part}_proj" for part in "qkv"],
    "mixer.out": ["self_attn.o_proj"],
    "n2": ["post_attention_layernorm"],
    "ffn": ["mlp"],
    "ffn.w_in": ["mlp.up_proj", "mlp.gate_proj"],
    "ffn.w_out": ["mlp.down_proj"],
}


def _damage(draw: random.Random, modules: list[Any], columns: slice = slice(None)) -> str:
    """`columns` is the part of a fused output that is hit."""
    weights: list[Any] = [next(it.parameters(recurse=False), None) for it in modules]
    if weights[0] is not None and draw.random() < 0.6:
        kind = draw.choice(list(OF_WEIGHTS))
        for weight in weights:
            weight.data[..., columns] = OF_WEIGHTS[kind](weight.data[..., columns].clone())
        return f"weights {kind}"
    kind, when = draw.choice(list(OF_OUTPUTS)), draw.choices(list(WHEN), [3, 1, 1])[0]

    def hook(_: Any, __: Any, result: Any) -> Any:
        first = (result[0] if isinstance(result, tuple) else result).clone()
        if WHEN[when](first):
            first[..., columns] = OF_OUTPUTS[kind](first[..., columns].clone())
        return (first, *result[1:]) if isinstance(result, tuple) else first

    for module in modules:
        module.register_forward_hook(hook)
    return f"output {kind} {when}"


def in_transformers(model: Any, draw: random.Random) -> Drawn:
    """Any module that runs, the layers and what lies outside them included."""
    called: dict[str, Any] = {}
    hooks = [
        module.register_forward_hook(lambda it, *_, name=name: called.update({name: it}))
        for name, module in model.named_modules()
        if module not in (model, model.base_model)
        and not isinstance(module, torch.nn.Dropout | torch.nn.Identity)
    ]
    model(torch.tensor([[1, 2, 3]]))
    for hook in hooks:
        hook.remove()
    name = draw.choice(list(called))
    pattern = re.sub(r"\d+", "*", name, count=1)
    is_everywhere = pattern != name and draw.random() < EVERY_LAYER
    hit = [it for it in called if is_everywhere and re.sub(r"\d+", "*", it, count=1) == pattern]
    damage = _damage(draw, [called[it] for it in hit or [name]])
    return Drawn(pattern if len(hit) > 1 else name, damage)


def in_the_port(port: ports.TorchPort, draw: random.Random) -> Drawn:
    blocks, name = port.module.blocks, draw.choice(list(OF_THE_PORT))
    layer = "*" if draw.random() < EVERY_LAYER else draw.randrange(len(blocks))
    modules = [it.get_submodule(name) for n, it in enumerate(blocks) if layer in ("*", n)]
    part = draw.randrange(len(OF_THE_PORT[name]))
    if name in ("mixer", "ffn") and draw.random() < 0.6:
        own = {"scale": 0.5, "base": 50.0} if name == "mixer" else {"activation": functional.relu}
        damage = draw.choice(list(own))
        for module in modules:
            setattr(module, damage, own[damage])
    else:
        widths = getattr(modules[0], "widths", None)
        columns = slice(sum(widths[:part]), sum(widths[: part + 1])) if widths else slice(None)
        damage = _damage(draw, modules, columns)
    return Drawn(f"model.layers.{layer}.{OF_THE_PORT[name][part]}", damage)


def grade(truth: str, named: str | None) -> str:
    """`one layer` is the right module of a fault in all; `coarse` is a module that holds it."""
    if named in (truth, None):
        return "exact" if named else "unnamed"
    pairs = list(zip(truth.split("."), named.split("."), strict=False))
    if len(pairs) <= named.count(".") or any(own not in (other, "*") for own, other in pairs):
        return "wrong"
    return "one layer" if len(pairs) > truth.count(".") else "coarse"
