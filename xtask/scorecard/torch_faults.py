"""Faults planted in transformers, sharing no code with the simulator's or the replays'."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from transformers.models.llama import modeling_llama as llama

from .torch_engine import Engine

Inputs = dict[str, Any]
TILE = 20
LATE_SLOT, LATE_STEP = 2, 7


@dataclass
class Fault:
    cause: str | None
    """None for a fault of no listed kind."""
    plant: Callable[[Engine], object]
    onset: Callable[[int, int, int], int | None]
    """From a row's slot, its length and its padding. None for a clean row."""


def in_decode(change: Callable[[Engine, Inputs], object]) -> Callable[[Engine], None]:
    def plant(engine: Engine) -> None:
        engine.before_step = lambda inputs: engine.step > 0 and change(engine, inputs)

    return plant


def replace(name: str, wrap: Callable[..., Any]) -> Callable[[Engine], object]:
    """`wrap` gets the right function from the Llama module, then that function's arguments."""

    def plant(engine: Engine) -> None:
        right = getattr(llama, name)
        wrong = patch.object(llama, name, lambda *args, **more: wrap(right, *args, **more))
        engine.patches.enter_context(wrong)

    return plant


def zero_later_rows(rotate: Any, *args: Any) -> Any:
    rotated = rotate(*args)
    if rotated[0].shape[2] == 1:
        for tensor in rotated:
            tensor[1:] = 0
    return rotated


def interleaved(rotate: Any, q: Any, k: Any, *args: Any) -> Any:
    return rotate(*(torch.cat([x[..., 0::2], x[..., 1::2]], -1) for x in (q, k)), *args)


def default_theta(engine: Engine) -> None:
    frequencies = engine.model.model.rotary_emb.inv_freq
    frequencies.copy_(1e4 ** -(torch.arange(len(frequencies)) / len(frequencies)))


def fp8_cache(_: Engine, inputs: Inputs) -> None:
    for layer in inputs["cache"].layers:
        for cells in (layer.keys, layer.values):
            cells.copy_(cells.to(torch.float8_e4m3fn))


def drop_partial_tile(_: Engine, inputs: Inputs) -> None:
    mask = inputs["attention_mask"]
    if mask.shape[1] > TILE:
        mask[:, mask.shape[1] // TILE * TILE :] = 0


def neighbours_token(engine: Engine, inputs: Inputs) -> None:
    if engine.step == LATE_STEP:
        inputs["input_ids"][LATE_SLOT] = inputs["input_ids"][LATE_SLOT + 1]


def second_best(engine: Engine) -> None:
    def pick(logits: Any) -> Any:
        tokens = logits.argmax(-1)
        if engine.step >= LATE_STEP:
            tokens[LATE_SLOT] = logits[LATE_SLOT].topk(40).indices[-1]
        return tokens

    engine.pick = pick


def middle_layer(engine: Engine) -> Any:
    layers = engine.model.model.layers
    return layers[len(layers) // 2]


def late_noise(engine: Engine) -> None:
    def add(_: Any, __: Any, output: Any) -> None:
        if engine.step >= LATE_STEP:
            output[LATE_SLOT] += torch.randn_like(output[LATE_SLOT]) * output[LATE_SLOT].std()

    middle_layer(engine).mlp.register_forward_hook(add)


def int8_weights(engine: Engine) -> None:
    for module in engine.model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            scale = module.weight.float().abs().amax(1, keepdim=True) / 127
            module.weight.copy_((module.weight / scale).round() * scale)


def every_layer(part: str, name: str, value: Callable[[Any], Any]) -> Callable[[Engine], None]:
    def plant(engine: Engine) -> None:
        for layer in engine.model.model.layers:
            module = getattr(layer, part)
            setattr(module, name, value(getattr(module, name)))

    return plant


def everywhere(step: int) -> Callable[[int, int, int], int]:
    return lambda slot, length, padding: step


def late(slot: int, length: int, padding: int) -> int | None:
    return LATE_STEP if slot == LATE_SLOT else None


FAULTS = {
    "position": Fault(
        "decode-position", in_decode(lambda _, i: i["position_ids"].add_(1)), everywhere(1)
    ),
    "pad-leak": Fault(
        "pad-leak",
        in_decode(lambda _, inputs: inputs["attention_mask"].fill_(1)),
        lambda slot, length, padding: 1 if padding else None,
    ),
    "fp8-cache": Fault("kv-scale", in_decode(fp8_cache), everywhere(1)),
    "zeroed-rope": Fault(
        "row-stride",
        replace("apply_rotary_pos_emb", zero_later_rows),
        lambda slot, length, padding: 1 if slot else None,
    ),
    "theta": Fault("rope-config", default_theta, everywhere(0)),
    "interleaved": Fault(
        "rope-layout",
        replace("apply_rotary_pos_emb", interleaved),
        lambda slot, length, padding: int(length == 1),
    ),
    "dropped-tile": Fault(
        "tile-edge",
        in_decode(drop_partial_tile),
        lambda slot, length, padding: max(1, TILE + 1 - length - padding),
    ),
    "heads-in-turn": Fault(
        "weight-mapping",
        replace("repeat_kv", lambda _, states, times: states.repeat(1, times, 1, 1)),
        everywhere(0),
    ),
    "wrong-token": Fault("token-feedback", in_decode(neighbours_token), late),
    "wrong-pick": Fault("sampler-pick", second_best, late),
    "late-noise": Fault(None, late_noise, late),
    "int8-weights": Fault("rounding", int8_weights, everywhere(0)),
    "weak-mlp": Fault(
        None, lambda e: middle_layer(e).mlp.down_proj.weight.mul_(0.5), everywhere(0)
    ),
    "gelu": Fault(None, every_layer("mlp", "act_fn", lambda _: torch.nn.GELU()), everywhere(0)),
    "softmax-scale": Fault(
        None, every_layer("self_attn", "scaling", lambda scale: scale * 1.2), everywhere(0)
    ),
    "norm-epsilon": Fault(
        None, every_layer("input_layernorm", "variance_epsilon", lambda _: 0.1), everywhere(0)
    ),
}
WITHOUT_ROPE = ("position", "pad-leak", "fp8-cache", "dropped-tile", "wrong-token")
