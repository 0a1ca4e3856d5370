"""Faults to plant in one block of a transformers model, and a worker that has one.

It is a server for `forked.program`. The scenario's [backend.worker] table names the fault and its
layer.
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import forked

Change = Callable[[Any], Any]


@dataclass(frozen=True)
class Fault:
    block: str
    place: str
    """`input` or `output` of the block, `first` projection's output, or `last` one's input."""
    change: Change
    weights: bool = False
    """Changes the projection's weights instead."""

    def plant(self, model: Any, index: int) -> None:
        layer = (getattr(model.base_model, "layers", None) or model.base_model.h)[index]
        names = ["mlp"] if self.block == "mlp" else ["self_attn", "attn"]
        block = next(getattr(layer, name) for name in names if hasattr(layer, name))
        projections = [part for name, part in block.named_children() if name[-4:] in ENDINGS]
        last = next(getattr(block, name) for name in LAST if hasattr(block, name))
        others = [part for part in projections if part is not last]
        if self.weights:
            weight = (last if self.place == "last" else others[-1]).weight
            weight.data = self.change(weight.data)
        elif self.place == "last":
            last.register_forward_pre_hook(lambda _, inputs: self.change(inputs[0].clone()))
        elif self.place == "input":
            for part in others:
                part.register_forward_pre_hook(lambda _, inputs: self.change(inputs[0].clone()))
        else:
            part = last if self.place == "output" else others[0]
            part.register_forward_hook(lambda _, __, output: self.change(output.clone()))


ENDINGS = ("proj", "attn", "c_fc")
LAST = ("o_proj", "down_proj", "c_proj")


def quantised(bits: int) -> Change:
    def change(x: Any) -> Any:
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / (2 ** (bits - 1) - 1)
        return (x / scale).round() * scale

    return change


def zeroed(share: int) -> Change:
    def change(x: Any) -> Any:
        x[..., -x.shape[-1] // share :] = 0
        return x

    return change


def in_decode(change: Change) -> Change:
    return lambda x: change(x) if x.shape[1] == 1 else x


def in_prefill(change: Change) -> Change:
    return lambda x: change(x) if x.shape[1] > 1 else x


def at_step(step: int, change: Change) -> Change:
    calls = itertools.count()
    return lambda x: change(x) if next(calls) == step else x


def in_slots(slots: slice, change: Change) -> Change:
    def some(x: Any) -> Any:
        x[slots] = change(x[slots].clone())
        return x

    return some


def clipped(x: Any) -> Any:
    limit = x.abs().amax(-1, keepdim=True) / 2
    return x.clamp(-limit, limit)


def as_fp8(x: Any) -> Any:
    import torch

    return x.to(torch.float8_e5m2).to(x.dtype)


# For trying changes to the band.
TUNING = {
    "sharper-scores": Fault("attention", "first", lambda x: x * 1.25),
    "dropped-head": Fault("attention", "last", zeroed(4)),
    "attention-weights-int4": Fault("attention", "last", quantised(4), weights=True),
    "attention-scaled-in-decode": Fault("attention", "input", in_decode(lambda x: x * 1.1)),
    "mlp-weights-int4": Fault("mlp", "last", quantised(4), weights=True),
    "dropped-neurons": Fault("mlp", "last", zeroed(16)),
    "gate-scaled": Fault("mlp", "first", lambda x: x * 1.1),
    "mlp-skipped-in-slot-1": Fault("mlp", "output", in_slots(slice(1, 2), lambda x: x * 0)),
    "attention-input-fp8": Fault("attention", "input", as_fp8),
    "values-int3": Fault("attention", "first", quantised(3), weights=True),
    "heads-from-next-row": Fault("attention", "last", in_decode(lambda x: x.roll(1, 0))),
    "queries-halved-in-prefill": Fault("attention", "first", in_prefill(lambda x: x / 2)),
    "attention-nan-in-slot-2": Fault("attention", "last", in_slots(slice(2, 3), lambda x: x / 0)),
    "activations-clipped": Fault("mlp", "last", clipped),
    "activations-int4": Fault("mlp", "last", quantised(4)),
    "relu-gate": Fault("mlp", "first", lambda x: x.relu()),
    "mlp-input-shifted-in-decode": Fault("mlp", "input", in_decode(lambda x: x.roll(1, -1))),
    "partial-sum-lost-in-high-slots": Fault("mlp", "last", in_slots(slice(2, None), zeroed(2))),
}
# For the figures in the docs, and nothing else.
HELD_OUT = {
    "heads-int3-in-prefill": Fault("attention", "last", in_prefill(quantised(3))),
    "heads-reordered": Fault("attention", "last", lambda x: x.roll(x.shape[-1] // 2, -1)),
    "every-row-reads-slot-0": Fault("attention", "input", in_decode(lambda x: x[[0] * len(x)])),
    "attention-weights-clipped": Fault("attention", "last", clipped, weights=True),
    "half-the-heads-in-slot-3": Fault("attention", "last", in_slots(slice(3, 4), zeroed(2))),
    "mlp-skipped-in-prefill": Fault("mlp", "output", in_prefill(lambda x: x * 0)),
    "up-weights-int3": Fault("mlp", "first", quantised(3), weights=True),
    "mlp-garbled-at-step-3": Fault("mlp", "last", at_step(3, lambda x: x.flip(-1))),
    "overflow-in-slot-0": Fault("mlp", "last", in_decode(in_slots(slice(1), lambda x: x / 0))),
    "signs-lost": Fault("mlp", "last", lambda x: x.abs()),
}


def main(path: str) -> None:
    forked.import_libraries()
    from logitdiff import serve
    from logitdiff.hf import loading as hf
    from logitdiff.hf.__main__ import TransformersLoader

    healthy = hf.load

    def load(setup: Any) -> Any:
        model = healthy(setup)
        {**TUNING, **HELD_OUT}[setup.options["fault"]].plant(model, setup.options["layer"])
        return model

    hf.load = load
    forked.listen(path, lambda _: serve(TransformersLoader))


if __name__ == "__main__":
    main(sys.argv[1])
