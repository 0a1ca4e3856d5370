"""Faults from public reports."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from logitdiff import Admission, Feed, Output, Sampling, Shape

from ..engine import PAD, Healthy, HealthyExperts, HealthyMistral, attention


# After https://github.com/vllm-project/vllm-gaudi/pull/1395
class WindowInWholeBlocks(HealthyMistral):
    """Decode reads `window // 8` blocks of 8, and so loses the block where the window begins."""

    cause = "window"

    def visible(self, slot: int, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        mask = super().visible(slot, queries, keys)
        if self.decoding and self.window:
            mask &= keys // 8 > queries // 8 - self.window // 8
        return mask


# After https://github.com/vllm-project/vllm/issues/43810
class PadWritesToLastCell(Healthy):
    """The rows that fill up a decode batch have address -1: the last live row's newest cell."""

    cause = "pad-write"

    def decode(self, rows: list[Feed]) -> list[Output]:
        outputs = super().decode(rows)
        if len(rows) < self.batch:
            self.caches[-1] = {}
            self.forward(-1, [PAD], 0)
            for layer, pad in self.caches[-1].items():
                self.caches[rows[-1].slot][layer][:, :, -1:] = pad
        return outputs


# After https://github.com/ollama/ollama/pull/6831
class OldCellsStay(Healthy):
    """A new row's cells are added to the last row's, and the mask goes by position alone."""

    cause = "stale-slot"

    def prepare(self, shape: Shape) -> None:
        super().prepare(shape)
        self.left: dict[int, dict[int, torch.Tensor]] = {}

    def release(self, slots: list[int]) -> None:
        self.left |= {slot: self.caches[slot] for slot in slots}
        super().release(slots)

    def attend(
        self, slot: int, layer: int, query: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        if slot not in self.left:
            return super().attend(slot, layer, query, cache)
        old = self.left[slot][layer]
        keys = torch.cat([torch.arange(old.shape[2]), torch.arange(cache.shape[2])])
        mask = self.visible(slot, keys[-query.shape[1] :, None], keys)
        return attention(query, torch.cat([old, cache], 2), mask)


# After https://github.com/tenstorrent/vllm-tt-plugin/issues/57
class ResumeRepeatsToken(Healthy):
    """The youngest of several rows is evicted at its 11th token, and resumes with one twice."""

    cause = "preemption"

    def step(self, feed: Feed) -> torch.Tensor:
        row = self.rows[feed.slot]
        if len(self.rows) > 1 and feed.slot == list(self.rows)[-1] and row.generated == 11:
            self.caches[feed.slot] = {}
            return self.forward(feed.slot, [*row.tokens[:-1], *row.tokens[-2:]], 0)
        return super().step(feed)


# After https://github.com/lablup/mlxcel/pull/891
class ChunkMaskWithoutOffset(Healthy):
    """Query i of every chunk of 48 sees the prompt's first i + 1 keys, as in the first chunk."""

    cause = "chunked-prefill"

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        return [self.forward(slot, prompt[at : at + 48], at) for at in range(0, len(prompt), 48)][
            -1
        ]

    def visible(self, slot: int, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return super().visible(slot, queries if self.decoding else queries - queries[0], keys)


# After https://github.com/huggingface/transformers/issues/43082
class ChunkPositionsRestart(Healthy):
    """Every chunk of 64 is rotated from position 0. Decode has the true positions."""

    cause = "prefix-resume"

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        return [self.forward(slot, prompt[at : at + 64], 0) for at in range(0, len(prompt), 64)][-1]


# After https://github.com/ml-explore/mlx-lm/pull/1109
class DraftNeverTrimmed(Healthy):
    """The draft is whatever last followed the previous token. A wrong one is not taken back."""

    cause = "draft-rollback"

    def step(self, feed: Feed) -> torch.Tensor:
        row = self.rows[feed.slot]
        known = row.tokens[:-1]
        drafts = [known[at + 1] for at in range(len(known) - 1) if known[at] == known[-1]]
        # Prefill drafts nothing.
        if row.generated > 1 and drafts and drafts[-1] != feed.token:
            super().step(replace(feed, token=drafts[-1]))
        return super().step(feed)


# After https://github.com/pytorch/torchtitan/issues/1448
class RouterNotNormalised(HealthyExperts):
    """The chosen experts keep their shares of the softmax over all experts."""

    cause = "router-weights"

    def alter_model(self) -> None:
        for layer in self.layers:
            if hasattr(layer.mlp, "gate"):
                layer.mlp.gate.norm_topk_prob = False


# After https://github.com/vllm-project/vllm/pull/10198
class TemperatureOne(Healthy):
    """Every row that is not greedy samples at temperature 1."""

    cause = "temperature-ignored"

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        return super().pick(logits, replace(sampling, temperature=float(not sampling.greedy)), rng)


# After https://github.com/vllm-project/tpu-inference/pull/1189
class GeneratorMadeEachStep(Healthy):
    """Each pick comes from a new generator with the row's seed."""

    cause = "rng-reseeded"

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        return super().pick(logits, sampling, np.random.default_rng(sampling.seed))


class TopPDropped(Healthy):
    """Top-p never reaches the sampler."""

    cause = "top-p-ignored"

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        return super().pick(logits, replace(sampling, top_p=1), rng)


# After https://github.com/vllm-project/vllm/pull/9503
class DefaultTheta(Healthy):
    """Theta is 10,000, whatever the config says."""

    cause = "rope-config"

    def alter_model(self) -> None:
        pairs = len(self.frequencies)
        self.frequencies = 10_000 ** -(torch.arange(pairs, dtype=torch.float32) / pairs)


# After https://github.com/sgl-project/sglang-jax/issues/1472
class RoundedFrequencies(Healthy):
    """The frequencies are rounded to bf16. Positions and their products stay in f32."""

    cause = "rope-precision"

    def alter_model(self) -> None:
        self.frequencies = self.frequencies.bfloat16().float()


# After https://github.com/tenstorrent/tt-metal/issues/26844
class InterleavedRotation(Healthy):
    """Neighbouring dimensions are paired, where the checkpoint pairs the two halves."""

    cause = "rope-layout"

    def rotate(self, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return super().rotate(torch.cat([heads[..., ::2], heads[..., 1::2]], -1), cos, sin)


# After https://github.com/GeeeekExplorer/nano-vllm/pull/67
class PositionIsLength(Healthy):
    """A decoded token's position is the row's length with that token counted."""

    cause = "decode-position"

    def step(self, feed: Feed) -> torch.Tensor:
        return self.forward(feed.slot, [feed.token], feed.position + 1)


# After https://github.com/tenstorrent/tt-forge-onnx/pull/384
class LogitsOfLastPad(Healthy):
    """Prompts are padded on the right to a multiple of 16, and the last column is read."""

    cause = "last-logit-index"

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        logits = super().start(slot, [*prompt, *[PAD] * (-len(prompt) % 16)])
        self.caches[slot] = {at: kv[:, :, : len(prompt)] for at, kv in self.caches[slot].items()}
        return logits


# After https://github.com/thu-nics/C2C/pull/19
class DecodeForgetsPadMask(Healthy):
    """Prompts that come together are padded on the left, and only prefill masks the pads."""

    cause = "pad-leak"

    def prefill(self, rows: list[Admission]) -> list[Output]:
        longest = max(len(row.prompt) for row in rows)
        self.pads = {row.slot: longest - len(row.prompt) for row in rows}
        return super().prefill(rows)

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        return super().start(slot, [*[PAD] * self.pads[slot], *prompt])

    def visible(self, slot: int, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        mask = super().visible(slot, queries, keys)
        # A pad sees itself, so that its softmax is defined.
        return mask if self.decoding else mask & ((keys >= self.pads[slot]) | (keys == queries))


# After https://github.com/sgl-project/sglang/pull/34765
class ValueScaleNotUndone(Healthy):
    """An fp8 cache holds keys and values over 0.8, and decode scales only the keys back."""

    cause = "kv-scale"

    def store(self, slot: int, layer: int, new: torch.Tensor) -> torch.Tensor:
        cache = super().store(slot, layer, (new / 0.8).to(torch.float8_e4m3fn).to(new.dtype))
        return torch.stack([cache[0] * 0.8, cache[1]]) if self.decoding else new


# After https://github.com/tenstorrent/tt-xla/pull/5799
class MovedWithoutCache(Healthy):
    """The highest row fills the lowest hole, and goes on with the cells that were there."""

    cause = "compaction"

    def prepare(self, shape: Shape) -> None:
        super().prepare(shape)
        self.holes: set[int] = set()

    def release(self, slots: list[int]) -> None:
        super().release(slots)
        self.holes |= set(slots)

    def decode(self, rows: list[Feed]) -> list[Output]:
        # A hole that a new row has taken needs no filling.
        holes, self.holes = sorted(self.holes - set(self.rows)), set()
        for hole, moved in zip(holes, sorted(self.rows, reverse=True), strict=False):
            if hole < moved:
                for layer, cells in self.caches[moved].items():
                    found = self.caches[hole][layer][:, :, : cells.shape[2]]
                    cells.zero_()[:, :, : found.shape[2]] = found
        return super().decode(rows)


class TilesAveraged(Healthy):
    """Decode attends to each tile of 128 keys apart, and gives the results equal weight."""

    cause = "tile-edge"

    def attend(
        self, slot: int, layer: int, query: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        if not self.decoding:
            return super().attend(slot, layer, query, cache)
        parts = [attention(query, tile, torch.tensor(True)) for tile in cache.split(128, 2)]
        return torch.stack(parts).mean(0)


class GateAndUpSwapped(Healthy):
    """The two halves of every fused MLP projection are loaded in the wrong order."""

    cause = "weight-mapping"

    def alter_model(self) -> None:
        for layer in self.layers:
            layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj


ENGINES: list[type[Healthy]] = [
    WindowInWholeBlocks,
    PadWritesToLastCell,
    OldCellsStay,
    ResumeRepeatsToken,
    ChunkMaskWithoutOffset,
    ChunkPositionsRestart,
    DraftNeverTrimmed,
    RouterNotNormalised,
    TemperatureOne,
    GeneratorMadeEachStep,
    TopPDropped,
    DefaultTheta,
    RoundedFrequencies,
    InterleavedRotation,
    PositionIsLength,
    LogitsOfLastPad,
    DecodeForgetsPadMask,
    ValueScaleNotUndone,
    MovedWithoutCache,
    TilesAveraged,
    GateAndUpSwapped,
]
