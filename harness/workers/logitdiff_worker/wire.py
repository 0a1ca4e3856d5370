"""Messages as bytes, on streams that vendor code cannot reach."""

from __future__ import annotations

import json
import os
import struct
import sys
import threading
from typing import Any, Sequence

PROTOCOL = 1
START = b"@logitdiff "
END = b"@end\n"


class Channel:
    """Takes over standard input and output.

    Afterwards descriptor 1 leads to the log and descriptor 0 is empty, for C code and
    child processes too.
    """

    def __init__(self) -> None:
        self.requests = os.fdopen(os.dup(0), "rb")
        self._replies = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout.flush()
        sys.stdout = sys.stderr

    def send(self, kind: str, payload: Sequence[bytes] = (), /, **fields: Any) -> None:
        size = sum(map(len, payload))
        header = json.dumps({"type": kind, **fields, "bytes": size}, default=str)
        with self._lock:
            self._replies.write(START + header.encode() + b"\n")
            if size:
                self._replies.writelines([*payload, END])
            self._replies.flush()


def encode(numbers: Any) -> tuple[dict[str, Any], bytes]:
    """An array's description and its bytes. 16-bit floats keep their format."""
    dtype = "f32"
    if hasattr(numbers, "detach"):
        import torch

        numbers = numbers.detach().cpu().contiguous()
        dtype = {torch.float16: "f16", torch.bfloat16: "bf16"}.get(numbers.dtype, "f32")
        numbers = (numbers.float() if dtype == "f32" else numbers.view(torch.int16)).numpy()
        data = numbers.astype("<f4" if dtype == "f32" else "<i2", copy=False).tobytes()
    elif hasattr(numbers, "astype"):
        dtype = "f16" if numbers.dtype.name == "float16" else "f32"
        data = numbers.astype("<f4" if dtype == "f32" else "<f2", copy=False).tobytes()
    else:
        data = struct.pack(f"<{len(numbers)}f", *numbers)
    return {"dtype": dtype, "count": len(data) // (4 if dtype == "f32" else 2)}, data
