"""Batched decoding with a transformers model."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers

from ..engine import (
    Admission,
    Capabilities,
    Description,
    Engine,
    Failure,
    Feed,
    Output,
    Padding,
    Reporter,
    Sampling,
    Shape,
)
from .blocks import Blocks
from .cache import SlotCache

PAD = 0
OTHER_CACHES = ("cache", "cache_params")


def _is_recurrent(model: Any) -> bool:
    """Its cache holds more than keys and values, so rows cannot be moved between slots."""
    config = getattr(model.config, "text_config", model.config)
    kinds = set(getattr(config, "layer_types", None) or ())
    return getattr(model, "_is_stateful", False) or bool(kinds & {"conv", "linear_attention"})


class Sampler:
    """One row's settings, applied by transformers' own warpers."""

    def __init__(self, sampling: Sampling) -> None:
        self.generator = torch.Generator().manual_seed(sampling.seed)
        self.warpers = []
        if not sampling.greedy:
            self.warpers.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
            if sampling.top_k > 0:
                self.warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
            if sampling.top_p < 1:
                self.warpers.append(transformers.TopPLogitsWarper(sampling.top_p))

    def pick(self, logits: torch.Tensor) -> int:
        if self.warpers:
            scores = logits.float()[None]
            for warper in self.warpers:
                scores = warper(None, scores)
            chances = scores[0].softmax(-1)
            # Non-finite logits are for the judge to report, and would make `multinomial` raise.
            if chances.isfinite().all():
                return int(torch.multinomial(chances, 1, generator=self.generator))
        return int(logits.argmax())


class TransformersEngine(Engine):
    def __init__(self, model: Any, shape: Shape, reporter: Reporter, continuous: bool) -> None:
        self.model = model
        self.reporter = reporter
        self.is_recurrent = _is_recurrent(model)
        self.continuous = continuous and not self.is_recurrent
        self.slots = SlotCache(shape.batch)
        self.samplers: dict[int, Sampler] = {}
        self.residuals: list[torch.Tensor] = []
        accepted = inspect.signature(model.forward).parameters
        # An outdated name would be swallowed by **kwargs, and the cache lost in silence.
        self.cache_name = next(
            (name for name in OTHER_CACHES if name in accepted), "past_key_values"
        )
        self.last_only = {k: 1 for k in ("logits_to_keep", "num_logits_to_keep") if k in accepted}

        self.blocks = Blocks(model, reporter)
        self.keeps_hidden_states = shape.hidden_states

    def _keep(self, stream: torch.Tensor) -> None:
        self.residuals.append(stream[:, -1].to("cpu", copy=True))

    def describe(self) -> Description:
        device = self.model.device
        facts = {"device": str(device), "attention": self.model.config._attn_implementation}
        if device.type == "cuda":
            facts["device_name"] = torch.cuda.get_device_name(device)
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        return Description(versions, facts)

    def capabilities(self) -> Capabilities:
        return Capabilities(
            forcing=True,
            continuous=self.continuous,
            partial_batch=not self.is_recurrent,
            known_slots=True,
            sampler=True,
            hidden_states=self.blocks.show_streams,
        )

    @torch.no_grad()
    def prefill(self, rows: list[Admission]) -> list[Output]:
        lengths = {row.slot: len(row.prompt) for row in rows}
        width = max(lengths.values())
        tokens = [[PAD] * (width - len(row.prompt)) + row.prompt for row in rows]
        # Given no config, this cache keeps whole rows and leaves sliding windows to the mask.
        takes_cache = getattr(self.model, "_supports_cache_class", True) and not self.is_recurrent
        empty = transformers.DynamicCache() if takes_cache else None
        cache, outputs = self._forward(tokens, list(lengths.values()), empty)
        self.slots.admit(cache, lengths)
        for row, output in zip(rows, outputs):
            self.samplers[row.slot] = Sampler(row.sampling)
            output.padding = Padding(width - len(row.prompt), 0, PAD)
            output.token = self.samplers[row.slot].pick(output.logits)
        return outputs

    @torch.no_grad()
    def decode(self, rows: list[Feed]) -> list[Output]:
        fed = {feed.slot: feed.token for feed in rows}
        if fed.keys() != self.slots.lengths.keys():
            raise Failure("protocol", f"fed slots {list(fed)}, not {sorted(self.slots.lengths)}")
        # An idle slot decodes padding that sees only itself.
        every_slot = range(self.slots.batch)
        tokens = [[fed.get(slot, PAD)] for slot in every_slot]
        lengths = [self.slots.lengths.get(slot, 0) + 1 for slot in every_slot]
        cache, outputs = self._forward(tokens, lengths, self.slots.cache)
        self.slots.advance(cache)
        for slot in fed:
            outputs[slot].token = self.samplers[slot].pick(outputs[slot].logits)
        return [outputs[slot] for slot in fed]

    def release(self, slots: list[int]) -> None:
        self.slots.release(slots)

    def _forward(
        self, tokens: list[list[int]], lengths: list[int], cache: Any
    ) -> tuple[Any, list[Output]]:
        """`lengths` counts each row's real tokens, both cached and new."""
        width = max(lengths)
        positions = torch.arange(width) - (width - torch.tensor(lengths))[:, None]
        device = self.model.device
        self.residuals.clear()
        with self.blocks.observed(self._keep if self.keeps_hidden_states else None):
            result = self.model(
                input_ids=torch.tensor(tokens, device=device),
                attention_mask=(positions >= 0).long().to(device),
                position_ids=positions[:, -len(tokens[0]) :].clamp(min=0).to(device),
                use_cache=True,
                return_dict=True,
                **{self.cache_name: cache},
                **self.last_only,
            )
        outputs = [Output(logits) for logits in result.logits[:, -1].cpu()]
        if self.residuals:
            for output, states in zip(outputs, torch.stack(self.residuals, dim=1)):
                output.hidden_states = states
        return result[self.cache_name], outputs
