"""What a device gave, read back from traces and captures, beside the reference's logits."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from .bench import Bench, Json

Array = Any


@dataclass
class Row:
    slot: int
    prompt: list[int]
    tokens: list[int]
    """Each was fed back, as in a free pass."""
    logits: Array
    reference: Array = None
    twin: Array = None


def trace_index(path: Path) -> Json:
    with path.open("rb") as file:
        end = file.seek(-8, 2)
        start = file.seek(struct.unpack("<Q", file.read(8))[0])
        return json.loads(file.read(end - start))


def trace_indexes(run: Path) -> list[Json]:
    """In the order in which a finding's `row` counts their rows."""
    cells = json.loads((run / "run.json").read_text())["cells"]
    paths = [run / "traces" / "batch{batch}-{workload}-{pass}.trace".format(**c) for c in cells]
    return [trace_index(path) for path in paths if path.exists()]


def from_run(run: Path) -> list[Row]:
    rows = []
    for path in sorted(run.glob("traces/*-free.trace")):
        index, data = trace_index(path), path.read_bytes()
        for row, records in zip(index["rows"], index["records"], strict=True):
            logits = np.stack([_decode(data, record) for record in records])
            rows.append(Row(row["slot"], row["prompt_tokens"], row["tokens"], logits))
    return rows


def _decode(data: bytes, record: Json) -> Array:
    raw = data[record["offset"] : record["offset"] + record["bytes"]]
    if record["encoding"] == "bf16":
        return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(raw, {"f16": "<f2", "f32": "<f4"}[record["encoding"]]).astype(np.float32)


def from_capture(path: Path) -> list[Row]:
    from safetensors.torch import load_file as load_tensors

    capture = load_tensors(path)
    parts = [capture[name] for name in ("input_ids", "attention_mask", "tokens", "logits")]
    return [
        Row(slot, ids[mask == 1].tolist(), tokens.tolist(), logits.float().numpy())
        for slot, (ids, mask, tokens, logits) in enumerate(zip(*parts, strict=True))
    ]


def add_reference(bench: Bench, rows: list[Row], model: str, dtype: str) -> list[Row]:
    with bench.scratch() as folder:
        prompts, out = folder / "prompts.json", folder / "logits"
        prompts.write_text(json.dumps([row.prompt + row.tokens[:-1] for row in rows]))
        for field, precision in (("reference", "f32"), ("twin", dtype)):
            flags = ["--prompts", prompts, "--dtype", precision, "--out", out]
            bench.call("logits", "--model", model, *flags)
            logits = load_file(out)
            for index, row in enumerate(rows):
                setattr(row, field, logits[f"logits.{index}"][len(row.prompt) - 1 :].copy())
    return rows
