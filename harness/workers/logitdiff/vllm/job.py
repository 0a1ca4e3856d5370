"""What to start vLLM with, for one batch size."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Sequence

from ..engine import Reporter, Setup, Shape

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Lora:
    base: str | None = None
    adapter: str | None = None
    """The judged rows run `base` with this, and the run's model is the two merged."""
    neighbours: Sequence[str] = ()
    """Each decodes a row of its own among the judged ones."""

    @property
    def adapters(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.adapter, *self.neighbours])))


@dataclass(frozen=True)
class Job:
    setup: Setup
    shape: Shape
    reporter: Reporter
    engine_options: dict[str, Any]
    """The user's arguments for vLLM's engine, which outrank our defaults."""
    seq_len: int | None
    continuous: bool
    lora: Lora = field(default_factory=Lora)
    on_neuron: bool = False
    """Any other platform is a failure, since the report would call it Neuron."""

    @property
    def rows(self) -> int:
        """The most requests that are live at once."""
        return self.shape.batch + len(self.lora.neighbours)

    @property
    def dtype(self) -> str:
        """As torch names it."""
        return DTYPES[self.setup.dtype]

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        """The model's config.json, before any override."""
        return json.loads(Path(self.setup.model_dir, "config.json").read_bytes())

    @property
    def long_rope_switch(self) -> int | None:
        """Above this `max_model_len`, vLLM gives every row long RoPE's long factors."""
        config, key = self.checkpoint, "original_max_position_embeddings"
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        return config.get(key) or rope.get(key) if "long_factor" in rope else None
