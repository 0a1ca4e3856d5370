"""Loaded by name in vLLM's workers, and only by model runner V1."""

from __future__ import annotations

from typing import Any

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from .forcing import next_token


class Force(AdapterLogitsProcessor):
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Any:
        def force(generated: list[int], logits: Any) -> Any:
            logits.fill_(float("-inf"))[next_token(params, len(generated))] = 0
            return logits

        return None if next_token(params, 0) is None else force
