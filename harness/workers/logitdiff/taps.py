"""Records the tensors inside an engine: those that it taps, and those of its torch modules."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any, ClassVar, Iterator, List, Tuple, TypeVar

from . import arrays
from .arrays import Floats

Array = TypeVar("Array")
Named = List[Tuple[str, Floats]]

INPUT = ":input"
PARAMETER = ":parameter"
# A parameter is known by some pieces of it, each of so many values.
PIECE = 16
PIECES = 16
# One call's tensors are dropped past this, since a message holds at most 4 GiB.
MOST_BYTES = 2 << 30


def tap(name: str, array: Array) -> Array:
    """Shows logitdiff a tensor inside the engine, and returns it. It is free until a run fails.

    Tokens come first in its shape, as in [rows, tokens, width] or [tokens, width]. Any name serves,
    if the first one of a forward pass occurs only once in it.
    """
    Recorder.was_tapped = True
    if Recorder.active is not None:
        Recorder.active.add(str(name), array)
    return array


class Recorder:
    active: ClassVar[Recorder | None] = None
    was_tapped: ClassVar[bool] = False

    def __init__(self, module: Any) -> None:
        """Records until `close`. `module` is a torch module, or None."""
        self.records: Named = []
        self.distinct: dict[bytes, bytes] = {}
        self.size = 0
        self.hooks: list[Any] = []
        for name, part in module.named_modules() if module is not None else ():
            # TorchScript takes no hooks.
            if name and "ScriptModule" not in type(part).__name__:
                before, after = partial(self._before, name), partial(self._after, name)
                self.hooks.append(part.register_forward_pre_hook(before, with_kwargs=True))
                self.hooks.append(part.register_forward_hook(after))
        Recorder.active = self

    def close(self) -> None:
        Recorder.active = None
        for hook in self.hooks:
            hook.remove()

    def add(self, name: str, array: Any) -> None:
        """Copies the values, which the engine may go on to overwrite."""
        if self.size <= MOST_BYTES:
            dtype, shape, data = arrays.floats(array)
            self.size += 0 if data in self.distinct else len(data)
            if data and shape:
                data = self.distinct.setdefault(data, data)
                self.records.append((name, Floats(dtype, shape, data)))

    def take(self) -> list[Named]:
        """The forward passes since the last call. A name that repeats within one is numbered."""
        records = self.records if self.size <= MOST_BYTES else []
        self.records, self.distinct, self.size = [], {}, 0
        passes: list[Named] = []
        seen: Counter[str] = Counter()
        for name, array in records:
            if name == records[0][0]:
                passes.append([])
                seen.clear()
            passes[-1].append((numbered(name, seen), array))
        return passes

    def _before(self, module: str, _: Any, args: Any, kwargs: Any) -> None:
        for name, tensor in inputs_of(module, args, kwargs):
            self.add(name, tensor)

    def _after(self, module: str, _: Any, __: Any, result: Any) -> None:
        for name, tensor in outputs_of(module, result):
            self.add(name, tensor)


def numbered(name: str, seen: Counter[str]) -> str:
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}#{seen[name]}"


def inputs_of(module: str, args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    """A later input of four dimensions is a mask, and is left out."""
    tensors = [it for it in (*args, *kwargs.values()) if _is_tensor(it) and it.is_floating_point()]
    for index, tensor in enumerate(tensors):
        if index == 0 or tensor.dim() < 4:
            yield f"{module}{INPUT}{index or ''}", tensor


def outputs_of(module: str, result: Any) -> Iterator[tuple[str, Any]]:
    """A later output of four dimensions holds attention weights or a cache, and is left out."""
    for index, tensor in enumerate(result if isinstance(result, (tuple, list)) else [result]):
        if _is_tensor(tensor) and (index == 0 or tensor.dim() < 4):
            yield f"{module}:{index}" if index else module, tensor


def _is_tensor(value: Any) -> bool:
    is_real = hasattr(value, "is_complex") and not value.is_complex()
    return is_real and value.dim() >= 2 and not value.is_meta


def pieces(weight: Any) -> list[Any]:
    """A vector cut into pieces, or the starts of a matrix's rows and those of its columns.

    They stay whole where an engine fuses or transposes its weights, and in the first shard.
    """
    if weight.dim() == 1 and len(weight) >= PIECE:
        return [weight[: len(weight) // PIECE * PIECE].reshape(-1, PIECE)]
    matrix = weight.flatten(0, -2) if weight.dim() > 1 else None
    if matrix is None or min(matrix.shape) < PIECE:
        return []
    return [matrix[:, :PIECE], matrix[:PIECE].T]


def parameters_of(module: Any) -> Named:
    """Evenly spread `pieces` of each parameter that is not quantised."""
    import torch

    def spread(part: Any) -> Any:
        return part[[index * (len(part) - 1) // (PIECES - 1) for index in range(PIECES)]].cpu()

    sampled = []
    for name, weight in module.named_parameters():
        is_plain = type(weight.data) is torch.Tensor and not weight.is_meta
        if is_plain and weight.is_floating_point() and weight.element_size() > 1:
            parts = [spread(part) for part in pieces(weight.data)]
            sampled += [(name + PARAMETER, arrays.floats(torch.cat(parts)))] if parts else []
    return sampled
