"""A transformers model as an engine."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from ..engine import (
    Admission,
    Capabilities,
    Description,
    Engine,
    Feed,
    Output,
    Reporter,
    Shape,
    Turn,
)
from . import text, trials
from .blocks import Blocks
from .generation import Generation
from .options import DRAFTING, for_generate
from .stepping import Stepping


class TransformersEngine(Engine):
    def __init__(
        self,
        model: Any,
        options: dict[str, Any],
        shape: Shape,
        reporter: Reporter,
        tokenizer: Any = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.picks: dict[int, list[int]] = {}
        """By slot, of the free rows that `generate` runs."""
        self.model, self.shape, self.blocks = model, shape, Blocks(model, reporter)
        self.keywords = for_generate(options, model)
        self.generation = Generation(self.blocks, model, self.keywords, shape.hidden_states)
        self.stepping = Stepping(self.blocks, model, shape.batch, shape.hidden_states)
        # Drafts pass through the model too, and cannot be told from a row's own tokens.
        self.module = None if any(key in self.keywords for key in DRAFTING) else model
        self.is_static = options.get("batching") == "static"

    def prepare(self, shape: Shape) -> None:
        generation, wanted = self.generation, shape.serving
        has_chunks = hasattr(transformers.GenerationConfig(), "prefill_chunk_size")
        # A user's options say how `generate` is called, and we add no ways of our own to those.
        has_chunks &= not self.keywords
        self.chunks = has_chunks and (
            not wanted.chunk or trials.works(lambda: trials.chunks(generation))
        )
        if wanted.prompt_cache and generation.can_resume:
            generation.can_resume = trials.works(lambda: trials.second_turn(generation))
        # Our loop must never be what makes a device fail.
        spare = Stepping(self.blocks, self.model, 2, streams=False)
        self.continuous = not self.is_static and (
            not wanted.continuous or trials.works(lambda: trials.own_loop(generation, spare))
        )

    def describe(self) -> Description:
        device = self.model.device
        facts = {"device": str(device), "attention": self.model.config._attn_implementation}
        if device.type == "cuda":
            facts["device_name"] = torch.cuda.get_device_name(device)
        if self.keywords.get("prefill_chunk_size"):
            facts["chunk_size"] = self.keywords["prefill_chunk_size"]
        gaps = {
            "Going on from an earlier turn's cache: `generate` refuses it, or was given options": (
                self.shape.serving.prompt_cache and not self.generation.can_resume
            ),
            "Assisted decoding of several rows: `generate` takes one at a time": (
                self.shape.batch > 1 and any(key in self.keywords for key in DRAFTING)
            ),
        }
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        return Description(versions, facts, not_checked=[gap for gap in gaps if gaps[gap]])

    def capabilities(self) -> Capabilities:
        return Capabilities(
            continuous=self.continuous,
            sampler=True,
            hidden_states=self.blocks.show_streams,
            chunks=self.chunks,
        )

    def run_whole(self, rows: list[Admission], turn: Turn) -> bool:
        if rows[0].serving.continuous:
            return False
        self.picks = {row.slot: [] for row in rows if self.tokenizer is not None and not row.forced}

        def noting(outputs: Any) -> list[Feed] | None:
            for row, output in zip(rows, outputs):
                if row.slot in self.picks and len(self.picks[row.slot]) < row.steps:
                    self.picks[row.slot].append(output.token)
            return turn(outputs)

        self.generation.run(rows, noting)
        return True

    def prefill(self, rows: list[Admission]) -> list[Output]:
        return self.stepping.prefill(rows)

    def decode(self, rows: list[Feed]) -> list[Output]:
        return self.stepping.decode(rows)

    def release(self, slots: list[int]) -> list[str | None]:
        self.stepping.release(slots)
        return [text.decode(self.tokenizer, self.picks.pop(slot, [])) for slot in slots]
