"""What to start vLLM with, for one batch size."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

from ..engine import Reporter, Setup, Shape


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
