"""Ways to make vLLM emit given tokens, so that they go through its real decode path.

vLLM commits to a token when it samples, so a request carries all of its tokens from the start.
"""

from __future__ import annotations

import os
from typing import Any

TOKENS = "logitdiff_forced_tokens"


def next_token(params: Any, generated: int) -> int | None:
    """The token that a request's `SamplingParams` force next, if they force any."""
    tokens = (params.extra_args or {}).get(TOKENS)
    # Async scheduling can sample once more after a request's last token.
    return tokens[min(generated, len(tokens) - 1)] if tokens else None


class Forcing:
    method: str

    def __init__(self, drops_speculation: bool) -> None:
        self.drops_speculation = drops_speculation
        self.changes = ["speculation"] if drops_speculation else []
        """The served features that a forcing engine goes without."""

    def configure(self, served: dict[str, Any]) -> dict[str, Any]:
        """The options of an engine that can force."""
        return {**served, "speculative_config": None} if self.drops_speculation else dict(served)

    def attach(self, engine: Any) -> None:
        """Called once the engine has started."""

    def params(self, tokens: list[int]) -> dict[str, Any]:
        """For a request's `SamplingParams`."""
        return {"extra_args": {TOKENS: tokens}}


class TraceReplay(Forcing):
    method = "trace replay"

    def configure(self, served: dict[str, Any]) -> dict[str, Any]:
        return {**super().configure(served), "enable_trace_replay": True}

    def params(self, tokens: list[int]) -> dict[str, Any]:
        return {"trace_decode_token_ids": tokens}


class LogitsProcessor(Forcing):
    """For model runner V1, which takes the logits that it returns before any processor runs."""

    method = "a logits processor"

    def __init__(self, drops_speculation: bool, leaves_v2: bool) -> None:
        super().__init__(drops_speculation)
        self.changes += ["model runner V2"] if leaves_v2 else []

    def configure(self, served: dict[str, Any]) -> dict[str, Any]:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        processors = [*(served.get("logits_processors") or []), f"{__package__}.processor:Force"]
        return {**super().configure(served), "logits_processors": processors}
