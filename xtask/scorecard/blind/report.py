"""Faults whose author had not seen the replays."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from logitdiff import Admission, Feed, Output, Sampling, Shape

from .engine import PAD, Healthy, HealthyExperts, HealthyMistral

BLOCK = 16


def first_tokens(cache: dict[int, torch.Tensor], count: int) -> dict[int, torch.Tensor]:
    return {layer: entries[:, :, :count] for layer, entries in cache.items()}


# https://github.com/karpathy/nanochat/pull/456
class DecodeWithoutWindow(HealthyMistral):
    """The one-token attention path takes no mask, so it sees keys that have left the window."""

    cause = "window"

    def visible(self, slot: int, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return keys <= queries if self.decoding else super().visible(slot, queries, keys)


# https://github.com/m0at/rvllm/pull/32
class FillerRowsWriteCellZero(Healthy):
    """Rows that fill a decode batch up to its graph's size write to cell 0, which is in use."""

    cause = "pad-write"

    def decode(self, rows: list[Feed]) -> list[Output]:
        if len(rows) < self.batch and 0 in self.rows:
            self.caches[-1] = {}
            self.forward(-1, [PAD], 0)
            for layer, filler in self.caches.pop(-1).items():
                self.caches[0][layer][:, :, :1] = filler
        return super().decode(rows)


# https://github.com/casper-hansen/AutoAWQ/issues/170
class CursorNeverRewound(Healthy):
    """A slot's write cursor survives its row, so the next prompt follows the last row's text."""

    cause = "stale-slot"

    def prefill(self, rows: list[Admission]) -> list[Output]:
        self.leftovers = dict(self.caches)
        return super().prefill(rows)

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        if slot not in self.leftovers:
            return super().start(slot, prompt)
        self.caches[slot] = self.leftovers[slot]
        return self.forward(slot, prompt, self.cached(slot))


# https://github.com/PaddlePaddle/FastDeploy/pull/3080
class ResumedFromPromptAlone(Healthy):
    """A preempted row is prefilled again up to its prompt's length, and loses what it generated."""

    cause = "preemption"

    def step(self, feed: Feed) -> torch.Tensor:
        row = self.rows[feed.slot]
        # The pool runs dry when the newest row of a full batch asks for another block.
        newest = feed.slot == next(reversed(self.rows))
        if newest and 1 < self.batch == len(self.rows) and feed.position % BLOCK == 0:
            self.caches[feed.slot] = {}
            self.start(feed.slot, row.tokens[: row.prompt_length])
        return super().step(feed)


# No public report found.
class ChunksSeeOnlyThemselves(Healthy):
    """The prefill kernel is handed the chunk's own keys, and not those of earlier chunks."""

    cause = "chunked-prefill"
    chunk = 128

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        starts = range(0, len(prompt), self.chunk)
        return [self.forward(slot, prompt[at : at + self.chunk], at) for at in starts][-1]

    def store(self, slot: int, layer: int, new: torch.Tensor) -> torch.Tensor:
        whole = super().store(slot, layer, new)
        return whole if self.decoding else new


# https://github.com/ml-explore/mlx-lm/pull/1427
class FullRingKeepsDrafts(HealthyMistral):
    """Once the rotating cache is full it cannot be trimmed, so rejected drafts stay in it."""

    cause = "draft-rollback"

    def prepare(self, shape: Shape) -> None:
        super().prepare(shape)
        self.drafts: dict[int, int] = {}

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        self.drafts.pop(slot, None)
        return super().start(slot, prompt)

    def step(self, feed: Feed) -> torch.Tensor:
        slot = feed.slot
        if slot in self.drafts:
            trimmable = self.window is None or self.cached(slot) < self.window
            # An accepted draft is dropped and run again, which comes to the same as keeping it.
            if trimmable or self.drafts[slot] == feed.token:
                self.caches[slot] = first_tokens(self.caches[slot], self.cached(slot) - 1)
        logits = super().step(feed)
        # The drafter agrees with the model's best token three times in four.
        miss = self.rows[slot].generated % 4 == 0
        self.drafts[slot] = int(logits.topk(2).indices[int(miss)])
        self.forward(slot, [self.drafts[slot]], self.cached(slot))
        return logits


# https://github.com/huggingface/transformers/issues/41151
class RouterFlagLostOnLoad(HealthyExperts):
    """The loader does not carry `norm_topk_prob` over, and the router gets the other setting."""

    cause = "router-weights"

    def alter_model(self) -> None:
        for layer in self.layers:
            if hasattr(layer.mlp, "gate"):
                layer.mlp.gate.norm_topk_prob = not self.model.config.norm_topk_prob


# No public report found.
class TemperatureOnlySelectsGreedy(Healthy):
    """The temperature chooses between argmax and sampling, but never divides the logits."""

    cause = "temperature-ignored"

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        unscaled = sampling if sampling.greedy else replace(sampling, temperature=1.0)
        return super().pick(logits, unscaled, rng)


# https://github.com/kekzl/imp/pull/2013
class SeedBakedIntoGraph(Healthy):
    """The captured sampler holds the fallback seed, so every draw lands on the same quantile."""

    cause = "rng-stuck"

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        return super().pick(logits, sampling, np.random.default_rng(42))


# https://github.com/EleutherAI/gpt-neox/issues/1003
class AnglesInModelDtype(Healthy):
    """Positions, frequencies and their products all take the model's dtype."""

    cause = "rope-precision"

    def forward(self, slot: int, tokens: list[int], position: int) -> torch.Tensor:
        dtype = self.model.dtype
        positions = torch.arange(position, position + len(tokens)).to(dtype)
        self.angles = positions[:, None] * self.frequencies.to(dtype)
        return super().forward(slot, tokens, position)

    def rotate(self, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return super().rotate(heads, self.angles.cos(), self.angles.sin())


# https://github.com/sgl-project/sglang/issues/18818
class CacheScalesNeverArrive(Healthy):
    """The calibrated scales do not reach the cache, which casts to fp8 at a scale of 1."""

    cause = "kv-scale"

    def store(self, slot: int, layer: int, new: torch.Tensor) -> torch.Tensor:
        rounded = new.clamp(-448, 448).to(torch.float8_e4m3fn).to(new.dtype)
        whole = super().store(slot, layer, rounded)
        # A prefill attends to the keys and values that it has just computed.
        return whole if self.decoding else new


# https://github.com/huggingface/transformers/pull/33129
class LongFactorsOverShortKeys(Healthy):
    """Past the original length the long rotary factors take over, and the cache is not redone."""

    cause = "rope-switch"
    original_length = 256

    def forward(self, slot: int, tokens: list[int], position: int) -> torch.Tensor:
        self.frequencies = self.model.model.rotary_emb.inv_freq.float()
        if position + len(tokens) > self.original_length:
            factors = 32 ** torch.linspace(0, 1, len(self.frequencies))
            self.frequencies = self.frequencies / factors
        return super().forward(slot, tokens, position)


# https://github.com/EvolvingLMMs-Lab/lmms-eval/pull/1423
class FirstRowSetsSampling(Healthy):
    """The sampling settings are read from a batch's first request and used for all of it."""

    cause = "sampler-row-state"

    def prefill(self, rows: list[Admission]) -> list[Output]:
        if rows:
            self.settings = rows[0].sampling
        return super().prefill(rows)

    def decode(self, rows: list[Feed]) -> list[Output]:
        if rows:
            self.settings = self.rows[rows[0].slot].sampling
        return super().decode(rows)

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        return super().pick(logits, self.settings, rng)


# https://github.com/huggingface/text-generation-inference/issues/1794
class TopKNotForwarded(Healthy):
    """The request is copied into the sampler's parameters without its top-k."""

    cause = "top-k-ignored"

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        return super().pick(logits, replace(sampling, top_k=0), rng)


# https://github.com/unslothai/unsloth/issues/772
class LastColumnOfRightPadding(Healthy):
    """Prompts are padded on the right and masked, but the logits come from the last column."""

    cause = "last-logit-index"

    def prefill(self, rows: list[Admission]) -> list[Output]:
        self.width = max((len(row.prompt) for row in rows), default=0)
        return super().prefill(rows)

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        logits = super().start(slot, [*prompt, *[PAD] * (self.width - len(prompt))])
        self.caches[slot] = first_tokens(self.caches[slot], len(prompt))
        return logits

    def visible(self, slot: int, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return super().visible(slot, queries, keys) & (keys < len(self.rows[slot].tokens))


# https://github.com/ml-explore/mlx-lm/issues/1906
class LeftPaddingUnmasked(Healthy):
    """The mask is built without the cache's left padding, in prefill and in every decode step."""

    cause = "pad-leak"

    def prefill(self, rows: list[Admission]) -> list[Output]:
        self.width = max((len(row.prompt) for row in rows), default=0)
        return super().prefill(rows)

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        pads = self.width - len(prompt)
        return self.forward(slot, [*[PAD] * pads, *prompt], -pads)

    def step(self, feed: Feed) -> torch.Tensor:
        return self.forward(feed.slot, [feed.token], feed.position)


# https://github.com/Blaizzy/mlx-vlm/issues/1983
class PositionsWithoutCacheOffset(Healthy):
    """Positions count the call's own tokens, so every decoded token is at position 0."""

    cause = "decode-position"

    def step(self, feed: Feed) -> torch.Tensor:
        return self.forward(feed.slot, [feed.token], 0)


# https://github.com/pegainfer-project/kern/pull/3
class OneTileOfRows(Healthy):
    """The decode GEMM writes one tile of rows, and later rows keep what a prefill left there."""

    cause = "row-stride"
    tile = 2

    def alter_model(self) -> None:
        for index, layer in enumerate(self.layers):
            layer.mlp.down_proj.register_forward_hook(partial(self.project, index))

    def prepare(self, shape: Shape) -> None:
        super().prepare(shape)
        size = (len(self.layers), shape.batch, self.model.config.hidden_size)
        self.workspace = torch.zeros(size, dtype=self.model.dtype)

    def decode(self, rows: list[Feed]) -> list[Output]:
        self.lanes = {row.slot: lane for lane, row in enumerate(rows)}
        return super().decode(rows)

    def step(self, feed: Feed) -> torch.Tensor:
        self.lane = self.lanes[feed.slot]
        return super().step(feed)

    def project(self, layer: int, module: Any, inputs: Any, result: torch.Tensor) -> torch.Tensor:
        if not self.decoding:
            written = result[0, : self.batch]
            self.workspace[layer, : len(written)] = written
        elif self.lane >= self.tile:
            return self.workspace[layer, self.lane].expand_as(result)
        return result


# https://github.com/vllm-project/vllm/pull/53020
class HeadLeftAtInit(Healthy):
    """No checkpoint name is mapped to the output head, which keeps its random initial values."""

    cause = "weight-mapping"

    def alter_model(self) -> None:
        head = self.model.lm_head
        bound = head.in_features**-0.5
        generator = torch.Generator().manual_seed(53020)
        initial = torch.empty(head.weight.shape).uniform_(-bound, bound, generator=generator)
        head.weight = torch.nn.Parameter(initial.to(head.weight.dtype), requires_grad=False)


# https://github.com/vllm-project/vllm-metal/pull/144
class PrefixRestoredWithoutOffset(Healthy):
    """A prefix hit restores keys and values but not the offset, so the rest counts from 0."""

    cause = "prefix-resume"

    def prepare(self, shape: Shape) -> None:
        super().prepare(shape)
        self.prefixes: dict[tuple[int, ...], dict[int, torch.Tensor]] = {}
        self.restored: dict[int, int] = {}

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        ends = range(BLOCK, len(prompt), BLOCK)
        hit = max((end for end in ends if tuple(prompt[:end]) in self.prefixes), default=0)
        self.restored[slot] = hit
        if hit:
            self.caches[slot] = dict(self.prefixes[tuple(prompt[:hit])])
        logits = self.forward(slot, prompt[hit:], 0)
        if not hit:
            for end in ends:
                self.prefixes[tuple(prompt[:end])] = first_tokens(self.caches[slot], end)
        return logits

    def step(self, feed: Feed) -> torch.Tensor:
        return self.forward(feed.slot, [feed.token], feed.position - self.restored[feed.slot])


ENGINES: list[type[Healthy]] = [
    DecodeWithoutWindow,
    FillerRowsWriteCellZero,
    CursorNeverRewound,
    ResumedFromPromptAlone,
    ChunksSeeOnlyThemselves,
    FullRingKeepsDrafts,
    RouterFlagLostOnLoad,
    TemperatureOnlySelectsGreedy,
    SeedBakedIntoGraph,
    AnglesInModelDtype,
    CacheScalesNeverArrive,
    LongFactorsOverShortKeys,
    FirstRowSetsSampling,
    TopKNotForwarded,
    LastColumnOfRightPadding,
    LeftPaddingUnmasked,
    PositionsWithoutCacheOffset,
    OneTileOfRows,
    HeadLeftAtInit,
    PrefixRestoredWithoutOffset,
]
