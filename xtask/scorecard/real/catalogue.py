"""The bugs, in two halves: one to tune logitdiff on, and one to report on.

To split them, the names were ordered by SHA-256 and dealt in turn, the first to `tuning`.
"""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HALVES = ("tuning", "report")


@dataclass(frozen=True, kw_only=True)
class Bug:
    name: str
    engine: str
    """transformers, llama.cpp or vllm."""
    bad: str
    fixed: str | None = None
    """A later release that is right on this model, not always the first with the fix."""
    url: str | None = None
    summary: str
    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    """What config.json holds beyond `checkpoints.BASE_CONFIG`."""
    tokenizer_class: str = "PreTrainedTokenizerFast"
    options: dict[str, Any] = field(default_factory=dict)
    """How the user serves: `load` and `generate` keywords for transformers, a server's `flags`."""
    fault: str
    """config, module, cache, mask, scheduler, sampler or tokenizer."""
    at: str | None = None
    """The config key or the module, by its name in transformers."""
    trigger: str
    """For the record. A tool under test must be given neither this nor `probe`."""
    probe: dict[str, Any]
    """The keywords of `confirm.Probe` that meet the trigger."""


def load(half: str) -> list[Bug]:
    text = Path(__file__).with_name(f"{half}.toml").read_text(encoding="utf-8")
    return [Bug(**entry) for entry in tomllib.loads(text)["bug"]]
