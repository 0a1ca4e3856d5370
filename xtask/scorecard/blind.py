"""Faults whose author had not seen how logitdiff replays them, most after public bug reports.

Each fault and its label were fixed before the first run. Changing either to suit an answer would
spoil the measure. Only `TopPDropped` was rewritten, since its first form altered no row of the run.
"""

import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import logitdiff
import numpy as np
import torch
from logitdiff import Admission, Capabilities, Feed, Output, Sampling, Shape
from transformers import AutoModelForCausalLM

from .bench import Bench, Jobs, Json, outcome

PAD = 0
# While it loads a model, transformers changes state that all threads share.
LOADING = threading.Lock()


@dataclass
class Row:
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    rng: Any

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


class Healthy(logitdiff.Engine):
    """Uses the model's own modules, but its own attention, so that faults can reach the cache."""

    family = "llama"
    cause: str | None = None

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers = model.model.layers
        self.window: int | None = getattr(model.config, "sliding_window", None)
        self.frequencies = model.model.rotary_emb.inv_freq.float()
        self.alter_model()

    def alter_model(self) -> None:
        pass

    def capabilities(self) -> Capabilities:
        return Capabilities(sampler=True)

    def prepare(self, shape: Shape) -> None:
        self.batch = shape.batch
        self.decoding = False
        self.rows: dict[int, Row] = {}
        # By slot and layer: [key or value, head, token, dimension].
        self.caches: dict[int, dict[int, torch.Tensor]] = {}

    def prefill(self, rows: list[Admission]) -> list[Output]:
        self.decoding = False
        for row in rows:
            rng = np.random.default_rng(row.sampling.seed)
            self.rows[row.slot] = Row(list(row.prompt), len(row.prompt), row.sampling, rng)
            self.caches[row.slot] = {}
        return [self.output(row.slot, self.start(row.slot, row.prompt)) for row in rows]

    def decode(self, rows: list[Feed]) -> list[Output]:
        self.decoding = True
        for row in rows:
            self.rows[row.slot].tokens.append(row.token)
        return [self.output(row.slot, self.step(row)) for row in rows]

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            del self.rows[slot]

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        return self.forward(slot, prompt, 0)

    def step(self, feed: Feed) -> torch.Tensor:
        return self.forward(feed.slot, [feed.token], self.cached(feed.slot))

    def cached(self, slot: int) -> int:
        return self.caches[slot][0].shape[2]

    @torch.no_grad()
    def forward(self, slot: int, tokens: list[int], position: int) -> torch.Tensor:
        """Appends tokens to the slot's cache, and gives the last one's logits."""
        hidden = self.model.model.embed_tokens(torch.tensor(tokens))
        angles = torch.arange(position, position + len(tokens))[:, None] * self.frequencies
        cos, sin = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        for index, layer in enumerate(self.layers):
            block, normed = layer.self_attn, layer.input_layernorm(hidden)
            query, key, value = (
                project(normed).view(len(tokens), -1, block.head_dim).transpose(0, 1)
                for project in (block.q_proj, block.k_proj, block.v_proj)
            )
            if hasattr(block, "q_norm"):
                query, key = block.q_norm(query), block.k_norm(key)
            cache = self.store(slot, index, torch.stack([self.rotate(key, cos, sin), value]))
            mixed = self.attend(slot, index, self.rotate(query, cos, sin), cache)
            hidden = hidden + block.o_proj(mixed.transpose(0, 1).flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden)[None])[0]
        return self.model.lm_head(self.model.model.norm(hidden[-1])).float()

    def rotate(self, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def store(self, slot: int, layer: int, new: torch.Tensor) -> torch.Tensor:
        cache = self.caches[slot]
        cache[layer] = torch.cat([cache[layer], new], 2) if layer in cache else new
        return cache[layer]

    def attend(
        self, slot: int, layer: int, query: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        keys = torch.arange(cache.shape[2])
        return attention(query, cache, self.visible(slot, keys[-query.shape[1] :, None], keys))

    def visible(self, slot: int, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        causal = keys <= queries
        return causal & (keys > queries - self.window) if self.window else causal

    def output(self, slot: int, logits: torch.Tensor) -> Output:
        row = self.rows[slot]
        return Output(logits, token=self.pick(logits.double().numpy(), row.sampling, row.rng))

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        if sampling.greedy:
            return int(logits.argmax())
        best = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
        chances = np.exp((logits[best] - logits.max()) / sampling.temperature)
        chances /= chances.sum()
        chances[chances.cumsum() - chances >= sampling.top_p] = 0
        return int(rng.choice(best, p=chances / chances.sum()))


def attention(query: torch.Tensor, cache: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Accumulates in f32, as fused kernels do."""
    keys, values = cache.float().repeat_interleave(query.shape[0] // cache.shape[1], 1)
    scores = query.float() @ keys.mT * query.shape[-1] ** -0.5
    return (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ values).to(query.dtype)


class HealthyMistral(Healthy):
    family = "mistral"


class HealthyExperts(Healthy):
    family = "qwen3_moe"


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
    Healthy,
    HealthyMistral,
    HealthyExperts,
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


def measure(bench: Bench, engine: type[Healthy]) -> Json:
    with LOADING:
        folder = bench.tiny(engine.family)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
    with bench.scratch() as scratch:
        report = logitdiff.run(
            engine(model),
            "nightly",
            model=folder,
            dtype="bf16",
            batch=[1, 4],
            out=scratch / "run",
            quiet=True,
        ).data
    suspected = [finding["suspected"] for finding in report["findings"]]
    return {**outcome(report), "cause": engine.cause, "suspected": suspected}


def jobs(bench: Bench) -> Jobs:
    return {
        f"{engine.family}-{engine.cause or 'healthy'}": partial(measure, bench, engine)
        for engine in ENGINES
    }
