"""The parts of a description that several built-in workers share."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Iterable

from .engine import Description


@dataclass
class Quantisation:
    """Each site is FORMAT[:SCALE], or None where values stay in the dtype."""

    weights: str | None = None
    activations: str | None = None
    kv_cache: str | None = None
    modules: dict[str, str] = field(default_factory=dict)
    """Those whose weights have another format, or "none"."""
    unknown: list[str] = field(default_factory=list)
    """The settings that the flags have no words for."""

    def describe(self, tp: int, stochastic_rounding: bool) -> Description:
        numerics: dict[str, Any] = {
            "weights": self.weights,
            "activations": self.activations,
            "kv_cache": self.kv_cache,
            "modules": self.modules,
            # Each shard's product is rounded to the dtype, and the collective adds them in it.
            "tp": tp if tp > 1 else None,
            "stochastic_rounding": stochastic_rounding,
        }
        return Description(
            numerics={site: value for site, value in numerics.items() if value},
            not_checked=[
                f"How {name} rounds: it counts as error until it is declared with flags"
                for name in self.unknown
            ],
        )


def bucket_list(lengths: Iterable[int]) -> str:
    """The value of the fact `buckets`."""
    return json.dumps(sorted(set(lengths)), separators=(",", ":"))
