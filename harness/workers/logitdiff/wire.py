"""Messages as bytes."""

from __future__ import annotations

import json
import threading
from typing import Any, BinaryIO, Mapping, Sequence

from . import arrays
from .engine import Failure, Output

PROTOCOL = 1
START = b"@logitdiff "
END = b"@end\n"


class Channel:
    """The way back to the harness. Any thread may send."""

    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._lock = threading.Lock()

    def send(self, kind: str, payload: Sequence[bytes] = (), /, **fields: Any) -> None:
        size = sum(map(len, payload))
        header = json.dumps({"type": kind, **fields, "bytes": size}, default=str)
        with self._lock:
            self._replies.write(START + header.encode() + b"\n")
            if size:
                self._replies.writelines([*payload, END])
            self._replies.flush()

    def send_scores(self, tensors: Sequence[Any], tokens: list[int], outline: Any = None) -> None:
        """The embedded reference's answer to `score`."""
        parts = [arrays.floats(tensor) for tensor in tensors]
        sizes = [{"dtype": part.dtype, "count": part.size} for part in parts]
        payload = [part.data for part in parts]
        self.send("scored", payload, arrays=sizes, tokens=tokens, outline=outline)

    def send_outputs(self, outputs: Sequence[Output]) -> None:
        rows, payload = [], []
        for output in outputs:
            row: dict[str, Any] = {"ended": bool(output.ended)}
            if output.token is not None:
                row["token"] = int(output.token)
            if output.slot is not None:
                row["slot"] = int(output.slot)
            if output.sampling is not None:
                row["sampling"] = vars(output.sampling)
            if output.ids is not None:
                row["ids"] = [int(token) for token in output.ids]
            if output.padding is not None:
                row["padding"] = {key: int(n) for key, n in vars(output.padding).items()}
            for name in ("logits", "hidden_states"):
                if getattr(output, name) is not None:
                    array = arrays.floats(getattr(output, name))
                    if name == "logits":
                        _check_one_position(array)
                    row[name] = {"dtype": array.dtype, "count": array.size}
                    payload.append(array.data)
            if output.tensors:
                row["tensors"] = _tensors(output.tensors, payload)
            rows.append(row)
        self.send("outputs", payload, rows=rows)


def _tensors(named: Any, payload: list[bytes]) -> list[dict[str, Any]]:
    """Values that several modules pass on are sent once."""
    entries: dict[tuple[str, int, bytes], dict[str, Any]] = {}
    for name, tensor in named.items() if isinstance(named, Mapping) else named:
        array = arrays.floats(tensor)
        width = array.size // array.shape[0] if len(array.shape) > 1 else array.size
        if entry := entries.get((array.dtype, width, array.data)):
            entry["aliases"].append(name)
        elif array.size:
            entry = dict(name=name, aliases=[], dtype=array.dtype, count=array.size, width=width)
            entries[array.dtype, width, array.data] = entry
            payload.append(array.data)
    return list(entries.values())


def _check_one_position(logits: arrays.Floats) -> None:
    """Flattened, later positions would pass for padding columns, and the first would be judged."""
    if logits.shape[-1:] != (logits.size,):
        raise Failure(
            "protocol",
            f"the engine gave logits of shape {list(logits.shape)} for one row",
            "give each row the logits of its last position alone, as in logits[:, -1], "
            "or Output(token=...) if there are none",
        )
