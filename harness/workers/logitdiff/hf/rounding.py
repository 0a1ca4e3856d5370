"""Makes a model's linear layers round as a device declares, beyond its dtype."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

# The projections whose inputs tensor parallelism splits, under transformers' various names.
SUMMED = ("o_proj", "out_proj", "dense", "down_proj", "dense_4h_to_h", "c_proj", "fc2", "w2")


def declare(model: Any, shards: int, is_stochastic: bool) -> None:
    for name, module in model.named_modules():
        own = shards if name.rpartition(".")[2] in SUMMED else 1
        if type(module) is torch.nn.Linear and (own > 1 or is_stochastic):
            module.forward = partial(_product, module, own, is_stochastic)  # type: ignore[method-assign]


def _product(module: Any, shards: int, is_stochastic: bool, inputs: torch.Tensor) -> torch.Tensor:
    # Draws must differ between additions, or the errors of a sum all take one sign.
    generator = torch.Generator().manual_seed(0)

    def rounded(values: torch.Tensor) -> torch.Tensor:
        if is_stochastic:
            gap = torch.finfo(inputs.dtype).eps * values.abs().log2().floor().exp2()
            chance = torch.rand(values.shape, generator=generator)
            values = values + (chance.to(values.device) - 0.5) * gap
        return values.to(inputs.dtype).float()

    parts = zip(inputs.chunk(shards, -1), module.weight.chunk(shards, -1))
    total, *others = (rounded(linear(part.float(), weights.float())) for part, weights in parts)
    for other in others:
        total = rounded(total + other)
    return (total if module.bias is None else total + module.bias).to(inputs.dtype)
