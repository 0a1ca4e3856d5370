"""`check`: judges outputs that the caller already has."""

from __future__ import annotations

import json
import math
import os
import struct
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

from . import arrays, binary, runs
from .errors import InputError
from .report import Report

FILE = "checked.safetensors"
WIDTHS = {"i64": 8, "f32": 4, "f16": 2, "bf16": 2}


class Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    chunks: Iterable[bytes]


def check(
    input_ids: Any,
    tokens: Any,
    logits: Any = None,
    *,
    model: str | os.PathLike[str],
    attention_mask: Any = None,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **flags: Any,
) -> Report:
    """Judges what an engine generated. Tensors may be torch's, NumPy's or lists of rows.

    Args:
        input_ids: The prompts, [batch, length]: padded on either side, or of unequal lengths.
        tokens: What the engine picked, [batch, steps].
        logits: What it picked them from, [batch, steps, vocabulary], or the tuple with a tensor
            for each step that `generate` returns. Without them, only the tokens are judged.
        model: The Hub id or the folder of the weights that the engine should be running.
        attention_mask: Marks the prompts' padding, which is otherwise told by its id.
        out: The run's folder, by default a new one under logitdiff-runs.
        quiet: Prints no progress.
        flags: Any flag of `logitdiff check`, such as `dtype="bf16"` or `top_k=50`.

    Raises:
        InputError: The tensors or the flags cannot be used, or do not belong to `model`.
    """
    __tracebackhide__ = True
    prompts = _rows("input_ids", input_ids)
    tensors = {"input_ids": _padded(prompts, 0)}
    if attention_mask is not None:
        tensors["attention_mask"] = _padded(_rows("attention_mask", attention_mask), 0)
    elif len(set(map(len, prompts))) > 1:
        tensors["attention_mask"] = _padded([[1] * len(row) for row in prompts], 0)
    if tokens is not None:
        tensors["tokens"] = _padded(_rows("tokens", tokens), -1)
    if logits is not None:
        tensors["logits"] = _logits(logits)
        if isinstance(logits, tuple) and _is_by_step(tensors):
            flags.setdefault("axes", "sbv")
    keywords = {"model": model_name(model), **flags}

    with runs.folder(out, "check") as folder:
        path, is_kept = folder / FILE, False
        try:
            _write(path, tensors)
            command = ["check", str(path), *binary.flags({**keywords, "out": folder}), "--json"]
            data = binary.document(binary.call(command, quiet=quiet, env=runs.environment("check")))
            # The tensors are large, and only a failure is looked into again.
            is_kept = data["verdict"] != "pass"
        except InputError as error:
            raise InputError(error.message.replace(str(path), "the capture"), error.help) from None
        finally:
            if not is_kept:
                path.unlink(missing_ok=True)
    return runs.keep(Report(folder, data))


def model_name(model: Any) -> str:
    """A transformers model stands for the checkpoint that it was loaded from."""
    name = model if isinstance(model, (str, os.PathLike)) else getattr(model, "name_or_path", None)
    if not name:
        raise InputError(
            "the reference needs the weights that the engine should be running",
            "give model= their Hub id or folder; `save_pretrained` writes such a folder",
        )
    return os.fspath(name)


def _is_by_step(tensors: dict[str, Tensor]) -> bool:
    """With as many steps as rows, the shape cannot say that a tuple is `generate`'s."""
    return tensors["logits"].shape[:2] == [tensors["input_ids"].shape[0]] * 2


def _rows(name: str, values: Any) -> list[list[int]]:
    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        return value.tolist() if hasattr(value, "tolist") else value

    rows = plain(values)
    if isinstance(rows, list) and rows and not isinstance(rows[0], list):
        rows = [rows]
    is_grid = isinstance(rows, list) and all(isinstance(row, list) for row in rows)
    if not is_grid or not all(isinstance(n, int) and abs(n) < 2**63 for row in rows for n in row):
        raise InputError(f"{name} is not rows of integers", "give it as [batch, length]")
    if not any(rows):
        raise InputError(f"{name} is empty", "give at least one row and one token")
    return rows


def _padded(rows: list[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    chunks = (struct.pack(f"<{width}q", *row, *[filler] * (width - len(row))) for row in rows)
    return Tensor("i64", [len(rows), width], chunks)


def _logits(logits: Any) -> Tensor:
    """Converts one entry of the first axis at a time, so that the whole is never copied."""
    unusable = InputError(
        "logits is not an array of numbers", "give it as [batch, steps, vocabulary]"
    )

    def convert(part: Any) -> arrays.Floats:
        try:
            return arrays.floats(part)
        except (TypeError, ValueError, struct.error) as error:
            raise unusable from error

    try:
        first, longest = convert(logits[0]), max(map(len, logits))
    except (TypeError, LookupError) as error:
        raise unusable from error
    shape = [longest, *first.shape[1:]]
    size = math.prod(shape) * WIDTHS[first.dtype]

    def chunks() -> Iterator[bytes]:
        for part in map(convert, logits):
            # Rows may stop early, but no step may lack some of the vocabulary.
            same_from = 1 if len(shape) > 1 else 0
            expected = (first.dtype, first.shape[same_from:], part.size * WIDTHS[first.dtype])
            if (part.dtype, part.shape[same_from:], len(part.data)) != expected:
                message = f"logits mixes {first.dtype} {first.shape} and {part.dtype} {part.shape}"
                raise InputError(message, "give every step the same dtype and vocabulary")
            yield part.data.ljust(size, b"\0")

    return Tensor(first.dtype, [len(logits), *shape], chunks())


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    header, end = {}, 0
    for name, (dtype, shape, _) in tensors.items():
        start, end = end, end + math.prod(shape) * WIDTHS[dtype]
        header[name] = {"dtype": dtype.upper(), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    try:
        with open(path, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for tensor in tensors.values():
                file.writelines(tensor.chunks)
    except OSError as error:
        raise InputError(f"cannot save the tensors: {error}", "choose a disk with out=") from None
