"""Our own decode loop, for rows that join and leave a batch, which `generate` cannot do."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers

from ..engine import Admission, Failure, Feed, Output, Padding
from .blocks import Blocks
from .cache import SlotCache
from .generation import cache_keyword, left_padded, pad_token
from .sampling import Sampler


class Stepping:
    def __init__(self, blocks: Blocks, model: Any, batch: int, streams: bool) -> None:
        self.blocks, self.model, self.streams = blocks, model, streams
        self.pad, self.cache_name = pad_token(model), cache_keyword(model) or ""
        self.slots = SlotCache(batch)
        self.samplers: dict[int, Sampler] = {}
        accepted = inspect.signature(model.forward).parameters
        self.last_only = {k: 1 for k in ("logits_to_keep", "num_logits_to_keep") if k in accepted}

    @torch.no_grad()
    def prefill(self, rows: list[Admission]) -> list[Output]:
        lengths = {row.slot: len(row.prompt) for row in rows}
        ids, _ = left_padded([row.prompt for row in rows], self.pad)
        # Given no config, this cache keeps whole rows and leaves sliding windows to the mask.
        takes_cache = getattr(self.model, "_supports_cache_class", True)
        empty = transformers.DynamicCache() if takes_cache else None
        cache, outputs = self._forward(ids, list(lengths.values()), empty)
        self.slots.admit(cache, lengths)
        for row, output in zip(rows, outputs):
            self.samplers[row.slot] = Sampler(row.sampling)
            output.padding = Padding(ids.shape[1] - len(row.prompt), 0, self.pad)
            output.token = self.samplers[row.slot].pick(output.logits)
        return outputs

    @torch.no_grad()
    def decode(self, rows: list[Feed]) -> list[Output]:
        fed = {feed.slot: feed.token for feed in rows}
        if fed.keys() != self.slots.lengths.keys():
            raise Failure("protocol", f"fed slots {list(fed)}, not {sorted(self.slots.lengths)}")
        # An idle slot decodes padding that sees only itself.
        every_slot = range(self.slots.batch)
        ids = torch.tensor([[fed.get(slot, self.pad)] for slot in every_slot])
        lengths = [self.slots.lengths.get(slot, 0) + 1 for slot in every_slot]
        cache, outputs = self._forward(ids, lengths, self.slots.cache)
        self.slots.advance(cache)
        for slot in fed:
            outputs[slot].token = self.samplers[slot].pick(outputs[slot].logits)
        return [outputs[slot] for slot in fed]

    def release(self, slots: list[int]) -> None:
        if self.slots.lengths:
            self.slots.release(slots)

    def _forward(
        self, ids: torch.Tensor, lengths: list[int], cache: Any
    ) -> tuple[Any, list[Output]]:
        """`lengths` counts each row's real tokens, both cached and new."""
        width, device = max(lengths), self.model.device
        positions = torch.arange(width) - (width - torch.tensor(lengths))[:, None]
        residuals: list[torch.Tensor] = []

        def keep(stream: torch.Tensor) -> None:
            residuals.append(stream[:, -1].to("cpu", copy=True))

        with self.blocks.observed(keep if self.streams else None):
            result = self.model(
                input_ids=ids.to(device),
                attention_mask=(positions >= 0).long().to(device),
                position_ids=positions[:, -ids.shape[1] :].clamp(min=0).to(device),
                use_cache=True,
                return_dict=True,
                **{self.cache_name: cache},
                **self.last_only,
            )
        outputs = [Output(logits) for logits in result.logits[:, -1].cpu()]
        if residuals:
            for output, states in zip(outputs, torch.stack(residuals, dim=1)):
                output.hidden_states = states
        return result[self.cache_name], outputs
