"""Numbers from torch, NumPy or plain lists, as little-endian bytes."""

from __future__ import annotations

import math
import struct
from typing import Any, NamedTuple

DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class Floats(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def dtype_name(dtype: Any) -> str:
    """logitdiff's name for a torch or NumPy dtype, where it has one."""
    name = getattr(dtype, "__name__", str(dtype)).rpartition(".")[2]
    return DTYPES.get(name, name)


def floats(numbers: Any) -> Floats:
    """16-bit floats keep their format, and anything else becomes f32."""
    if isinstance(numbers, Floats):
        return numbers
    if not hasattr(numbers, "dtype"):
        if isinstance(numbers, (int, float)):
            return Floats("f32", (), struct.pack("<f", numbers))
        if isinstance(numbers, str):
            raise TypeError(f"{numbers!r} is not a number")
        if all(isinstance(number, (int, float)) for number in numbers):
            return Floats("f32", (len(numbers),), struct.pack(f"<{len(numbers)}f", *numbers))
        parts = [floats(part) for part in numbers]
        data = b"".join(part.data for part in parts)
        return Floats(parts[0].dtype, (len(parts), *parts[0].shape), data)

    import numpy

    dtype = dtype_name(numbers.dtype)
    is_half = dtype in ("f16", "bf16")
    if hasattr(numbers, "detach"):
        import torch

        # NumPy has no bf16, so the bits travel as integers.
        tensor = numbers.detach().cpu().contiguous()
        array = (tensor.view(torch.int16) if is_half else tensor.float()).numpy()
    else:
        array = numpy.asarray(numbers)
        array = array.view(numpy.int16) if is_half else array
    data = array.astype("<i2" if is_half else "<f4", copy=False).tobytes()
    return Floats(dtype if is_half else "f32", tuple(array.shape), data)
