"""transformers' own KV cache, arranged as slots.

A slot is a row of the batch. Rows are padded on the left and have no gaps, as in `generate`,
so that sliding windows count the right keys.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad


def tensors(cache: Any) -> list[torch.Tensor]:
    """Keys and values of each layer in turn, each [batch, heads, positions, width]."""
    if hasattr(cache, "layers"):
        return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    if hasattr(cache, "key_cache"):
        cache = zip(cache.key_cache, cache.value_cache)
    return [tensor for pair in cache for tensor in pair]


def with_tensors(cache: Any, flat: list[torch.Tensor]) -> Any:
    keys, values = flat[0::2], flat[1::2]
    if hasattr(cache, "layers"):
        for layer, key, value in zip(cache.layers, keys, values):
            layer.keys, layer.values = key, value
    elif hasattr(cache, "key_cache"):
        cache.key_cache, cache.value_cache = keys, values
    else:
        return tuple(zip(keys, values))
    return cache


def last_positions(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Cuts or pads on the left to `count` positions."""
    return pad(tensor, (0, 0, count - tensor.shape[2], 0))


class SlotCache:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.cache: Any = None
        self.lengths: dict[int, int] = {}
        """The tokens cached in each live slot."""

    @property
    def width(self) -> int:
        return max(self.lengths.values())

    def admit(self, prefilled: Any, lengths: dict[int, int]) -> None:
        """Moves the rows of a prefill's cache into their slots."""
        had_rows = bool(self.lengths)
        self.lengths.update(lengths)
        if len(lengths) == self.batch:
            self.cache = prefilled
            return
        new = [last_positions(tensor, self.width) for tensor in tensors(prefilled)]
        if had_rows:
            merged = [last_positions(tensor, self.width) for tensor in tensors(self.cache)]
        else:
            merged = [tensor.new_zeros((self.batch, *tensor.shape[1:])) for tensor in new]
        for whole, rows in zip(merged, new):
            whole[list(lengths)] = rows
        self.cache = with_tensors(prefilled, merged)

    def advance(self, cache: Any) -> None:
        self.cache = cache
        self.lengths = {slot: length + 1 for slot, length in self.lengths.items()}

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            del self.lengths[slot]
        if not self.lengths:
            self.cache = None
            return
        # Otherwise a busy batch would grow past the model's context.
        kept = [last_positions(tensor, self.width) for tensor in tensors(self.cache)]
        self.cache = with_tensors(self.cache, kept)
