"""How the reference's worker spends its share of `--max-memory`. Mapped weights do not count."""

from __future__ import annotations

import json
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..engine import Failure, Setup

# Python with torch and transformers imported, measured at 450 MB.
BASE_BYTES = 500e6
# logitdiff itself holds the logits that it is sent in the rest.
WORKER_SHARE = 3 / 4
# Weights that take more than this share in f32 are converted a layer at a time.
CONVERTED_SHARE = 1 / 8
FLOATS = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
# transformers joins these into one tensor for each layer, which copies them.
ONE_EXPERT = re.compile(r"experts\.\d+\.")


class Stored(NamedTuple):
    file: Path
    name: str
    dtype: str
    size: int

    @property
    def bytes(self) -> int:
        return self.size * (4 if self.dtype == "f32" else 2)


class Memory:
    def __init__(self, setup: Setup) -> None:
        options, folder = setup.options, Path(setup.model_dir)
        device = options.get("device") or "cpu"
        given = options.get("max_memory")
        self.limit = given if given and device == "cpu" else math.inf
        self.tensors = _stored(folder)
        self.wide_bytes = 4 * sum(tensor.size for tensor in self.tensors)
        budget = given or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
        # Quantisers, adapters and accelerate each put modules or hooks of their own in the model.
        is_plain = not (
            "," in device
            or options.get("adapter")
            or (folder / "adapter_config.json").exists()
            or "quantization_config" in (folder / "config.json").read_text("utf-8")
        )
        self.converts_by_layer = is_plain and self.wide_bytes > CONVERTED_SHARE * budget

    def check_weights(self) -> None:
        """Refuses a model that cannot fit, before it is loaded."""
        held = 1.5 * self.wide_bytes
        if self.converts_by_layer:
            copied = sum(it.bytes for it in self.tensors if ONE_EXPERT.search(it.name))
            held = copied + 4 * max(tensor.size for tensor in self.tensors)
        self._check(BASE_BYTES + held)

    def spare_bytes(self) -> float:
        return WORKER_SHARE * self.limit - _anonymous_bytes()

    def check_more(self, more: float) -> None:
        self._check(_anonymous_bytes() + more)

    def _check(self, needed: float) -> None:
        if needed > WORKER_SHARE * self.limit:
            raise Failure(
                "missing",
                f"this job needs about {needed / WORKER_SHARE / 1e9:.2f} GB, "
                f"and --max-memory is {self.limit / 1e9:.2f} GB",
                "raise --max-memory, use shorter rows, or give --reference-device",
            )


def _stored(folder: Path) -> list[Stored]:
    """The floating-point tensors of safetensors files, whose headers logitdiff checked."""
    tensors = []
    whole = folder / "model.safetensors"
    for file in [whole] if whole.exists() else sorted(folder.glob("model*.safetensors")):
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        tensors += [
            Stored(file, name, FLOATS[entry["dtype"]], math.prod(entry["shape"]))
            for name, entry in header.items()
            if entry and entry.get("dtype") in FLOATS
        ]
    return tensors


def _anonymous_bytes() -> float:
    status = Path("/proc/self/status")
    found = re.search(r"RssAnon:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else BASE_BYTES
