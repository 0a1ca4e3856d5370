"""A worker to copy for your own engine. It needs the logitdiff package: see docs/python.md.

logitdiff conformance --command 'python3 example.py' --model HuggingFaceTB/SmolLM2-135M
"""

from __future__ import annotations

import os
from typing import Any

import logitdiff


class Engine(logitdiff.Engine):
    """Runs its rows one at a time. A real engine would run them as one batch."""

    def __init__(self, setup: logitdiff.Setup) -> None:
        from transformers import AutoModelForCausalLM

        # On another machine logitdiff's folder is absent, and the Hub id serves instead.
        source = setup.model_dir if os.path.isdir(setup.model_dir) else setup.model
        dtype = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}[setup.dtype]
        model = AutoModelForCausalLM.from_pretrained(source, revision=setup.revision, dtype=dtype)
        self.model = model.requires_grad_(False)
        self.caches: dict[int, Any] = {}

    def prefill(self, rows: list[logitdiff.Admission]) -> list[Any]:
        return [self.extend(row.slot, row.prompt) for row in rows]

    def decode(self, rows: list[logitdiff.Feed]) -> list[Any]:
        return [self.extend(row.slot, [row.token]) for row in rows]

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            del self.caches[slot]

    def extend(self, slot: int, tokens: list[int]) -> Any:
        import torch

        result = self.model(torch.tensor([tokens]), past_key_values=self.caches.get(slot))
        self.caches[slot] = result.past_key_values
        return result.logits[0, -1]


if __name__ == "__main__":
    logitdiff.serve(Engine)
