"""More faults from public reports."""

from typing import Any

import numpy as np
import torch
from logitdiff import Admission, Feed, Output, Sampling, Shape

from ..engine import PAD, Healthy, HealthyExperts, HealthyMistral, attention

SCRATCH = -1


def candidates(logits: Any, temperature: float, top_k: int | None, top_p: float) -> tuple[Any, Any]:
    """The tokens that may be drawn, and their chances."""
    best = np.argsort(-logits, kind="stable")[: top_k or None]
    chances = np.exp((logits[best] - logits.max()) / temperature)
    chances /= chances.sum()
    kept = chances.cumsum() - chances < top_p
    return best[kept], chances[kept] / chances[kept].sum()


# https://github.com/huggingface/transformers/issues/39408
class InclusiveWindow(HealthyMistral):
    """The kernel takes the window as a distance, so each query sees one key too many."""

    cause = "window"

    def alter_model(self) -> None:
        assert self.window
        self.window += 1


# https://github.com/sgl-project/sglang/pull/24743
class StaleWriteAddresses(Healthy):
    """The unused lanes of a decode step write a pad where those lanes last wrote a real token."""

    cause = "pad-write"

    def prepare(self, shape: Shape) -> None:
        super().prepare(shape)
        self.addresses: dict[int, tuple[int, int]] = {}

    def decode(self, rows: list[Feed]) -> list[Output]:
        for lane, (slot, position) in self.addresses.items():
            if lane >= len(rows) and position < self.cached(slot):
                self.caches[SCRATCH] = {}
                self.forward(SCRATCH, [PAD], 0)
                for layer, pad in self.caches.pop(SCRATCH).items():
                    self.caches[slot][layer][:, :, position] = pad[:, :, 0]
        for lane, row in enumerate(rows):
            self.addresses[lane] = (row.slot, self.cached(row.slot))
        return super().decode(rows)


# https://github.com/ollama/ollama/pull/6831
class UnclearedCells(Healthy):
    """A slot keeps its last row's cells beside the new ones, and both are masked by position."""

    cause = "stale-slot"

    def prepare(self, shape: Shape) -> None:
        super().prepare(shape)
        self.left: dict[int, dict[int, torch.Tensor]] = {}

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            self.left[slot] = self.caches[slot]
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


# https://github.com/tenstorrent/vllm-tt-plugin/issues/57
class ResumedWithStaleToken(Healthy):
    """The newest of several rows is evicted when it needs a block, and replays its last token."""

    cause = "preemption"

    def step(self, feed: Feed) -> torch.Tensor:
        row, cached = self.rows[feed.slot], self.cached(feed.slot)
        newest = len(self.rows) > 1 and feed.slot == list(self.rows)[-1]
        resumed = cached >= len(row.tokens)
        if not newest or resumed or cached % 16 or row.generated < 2:
            return super().step(feed)
        self.caches[feed.slot] = {}
        return self.forward(feed.slot, [*row.tokens[:-1], *row.tokens[-2:]], 0)


# https://github.com/gittensor-ai-lab/sparkinfer/issues/3
class TopLeftMask(Healthy):
    """Prompts go in chunks of 128, whose causal mask counts the queries from the first key."""

    cause = "chunked-prefill"

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        starts = range(0, len(prompt), 128)
        logits = [self.forward(slot, prompt[at : at + 128], at) for at in starts]
        return logits[-1]

    def visible(self, slot: int, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return super().visible(slot, queries if self.decoding else queries - queries[0], keys)


# https://github.com/ml-explore/mlx-lm/pull/1109
class UntrimmedDrafts(Healthy):
    """A token is drafted when the last two have occurred before, and is kept though rejected."""

    cause = "draft-rollback"

    def step(self, feed: Feed) -> torch.Tensor:
        row = self.rows[feed.slot]
        seen = row.tokens[:-1]
        drafts = [seen[at] for at in range(2, len(seen)) if seen[at - 2 : at] == seen[-2:]]
        if row.generated > 1 and drafts and drafts[-1] != feed.token:
            self.forward(feed.slot, drafts[-1:], self.cached(feed.slot))
        return super().step(feed)


# https://github.com/sgl-project/sglang/pull/35160
class RawRouterLogits(HealthyExperts):
    """The chosen experts are weighted by the router's logits, with no softmax."""

    cause = "router-weights"

    def alter_model(self) -> None:
        def raw(module: Any, inputs: Any, outputs: Any) -> Any:
            logits, _, chosen = outputs
            return logits, logits.gather(-1, chosen), chosen

        for layer in self.layers:
            if hasattr(layer.mlp, "gate"):
                layer.mlp.gate.register_forward_hook(raw)


class TemperatureAfterNoise(Healthy):
    """The temperature divides the scores after the Gumbel noise is added, so it changes nothing."""

    cause = "temperature-ignored"

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        if sampling.greedy:
            return super().pick(logits, sampling, rng)
        best, chances = candidates(logits, 1.0, sampling.top_k, sampling.top_p)
        scores = (np.log(chances) + rng.gumbel(size=len(best))) / sampling.temperature
        return int(best[scores.argmax()])


# https://github.com/sgl-project/sglang-jax/pull/940
class CapturedKey(Healthy):
    """The random key is compiled in, so a slot gets the same Gumbel noise at every step."""

    cause = "rng-reseeded"

    def output(self, slot: int, logits: torch.Tensor) -> Output:
        sampling = self.rows[slot].sampling
        if sampling.greedy:
            return super().output(slot, logits)
        scores = logits.double().numpy()
        best, chances = candidates(scores, sampling.temperature, sampling.top_k, sampling.top_p)
        noise = np.random.default_rng(slot).gumbel(size=len(scores))
        return Output(logits, token=int(best[(np.log(chances) + noise[best]).argmax()]))


# https://github.com/sgl-project/sglang-jax/issues/1472
class RoundedFrequencies(Healthy):
    """The rotary frequencies are rounded to bf16, though the angles are computed in f32."""

    cause = "rope-precision"

    def alter_model(self) -> None:
        self.frequencies = self.frequencies.bfloat16().float()


# https://github.com/lightseekorg/tokenspeed/pull/759
class ScalesNotUndone(Healthy):
    """Keys and values are divided by their scales and stored in fp8, then read as they are."""

    cause = "kv-scale"

    def store(self, slot: int, layer: int, new: torch.Tensor) -> torch.Tensor:
        scaled = new.float() / torch.tensor([0.8, 0.6])[:, None, None, None]
        return super().store(slot, layer, scaled.to(torch.float8_e4m3fn).to(new.dtype))


# https://github.com/huggingface/transformers/issues/25104
class GrowingBase(Healthy):
    """Past 256 tokens the rotary base grows with the row, while cached keys stay as they were."""

    cause = "rope-switch"

    def forward(self, slot: int, tokens: list[int], position: int) -> torch.Tensor:
        plain = self.model.model.rotary_emb.inv_freq.float()
        stretch = max(1.0, 2 * (position + len(tokens)) / 256 - 1)
        self.frequencies = plain / stretch ** torch.linspace(0, 1, len(plain))
        return super().forward(slot, tokens, position)


# https://github.com/Blaizzy/mlx-vlm/pull/1647
class FirstRequestWins(Healthy):
    """A batch samples with its first row's settings until it is empty."""

    cause = "sampler-row-state"

    def prefill(self, rows: list[Admission]) -> list[Output]:
        if not self.rows:
            self.shared: Sampling = rows[0].sampling
        return super().prefill(rows)

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        return super().pick(logits, self.shared, rng)


# https://github.com/Blaizzy/mlx-vlm/pull/1647
class DroppedTopK(Healthy):
    """The sampler is built from the temperature and top-p alone."""

    cause = "top-k-ignored"

    def pick(self, logits: Any, sampling: Sampling, rng: Any) -> int:
        if sampling.greedy:
            return super().pick(logits, sampling, rng)
        best, chances = candidates(logits, sampling.temperature, None, sampling.top_p)
        return int(rng.choice(best, p=chances))


class PaddedPrefill(Healthy):
    """Knows the longest of the prompts that were admitted together."""

    def prefill(self, rows: list[Admission]) -> list[Output]:
        self.width = max(len(row.prompt) for row in rows)
        return super().prefill(rows)


# https://github.com/huggingface/transformers/issues/14521
class LastColumn(PaddedPrefill):
    """Prompts are padded on the right to the longest, and the last column gives the logits."""

    cause = "last-logit-index"

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        logits = super().start(slot, prompt + [PAD] * (self.width - len(prompt)))
        cache = self.caches[slot]
        self.caches[slot] = {layer: cache[layer][:, :, : len(prompt)] for layer in cache}
        return logits


# https://github.com/turboderp-org/exllamav2/issues/606
class UnmaskedLeftPads(PaddedPrefill):
    """Prompts are padded on the left, with positions offset to match, but with no mask."""

    cause = "pad-leak"

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        pads = self.width - len(prompt)
        return self.forward(slot, [PAD] * pads + prompt, -pads)

    def step(self, feed: Feed) -> torch.Tensor:
        return self.forward(feed.slot, [feed.token], len(self.rows[feed.slot].tokens) - 1)


# https://github.com/scouzi1966/maclocal-api/issues/92
class SharedCursor(Healthy):
    """Rows are prefilled alone, but all decode at the longest row's position."""

    cause = "decode-position"

    def decode(self, rows: list[Feed]) -> list[Output]:
        self.cursor = max(self.cached(row.slot) for row in rows)
        return super().decode(rows)

    def step(self, feed: Feed) -> torch.Tensor:
        return self.forward(feed.slot, [feed.token], self.cursor)


# https://github.com/ml-explore/mlx/issues/3494
class RotatesFirstRowOnly(Healthy):
    """In decode the rotary kernel covers the first row, and leaves zeros for the others."""

    cause = "row-stride"
    skipped = False

    def decode(self, rows: list[Feed]) -> list[Output]:
        self.first = rows[0].slot
        return super().decode(rows)

    def forward(self, slot: int, tokens: list[int], position: int) -> torch.Tensor:
        self.skipped = self.decoding and slot != self.first
        return super().forward(slot, tokens, position)

    def rotate(self, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(heads) if self.skipped else super().rotate(heads, cos, sin)


# https://github.com/NVIDIA-NeMo/Automodel/pull/1324
class FusedThenSharded(Healthy):
    """Gate and up are joined end to end and cut for two ranks, which each halve their part."""

    cause = "weight-mapping"

    def alter_model(self) -> None:
        for layer in self.layers:
            gate, up = layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight
            parts = torch.cat([gate.data, up.data]).chunk(4)
            gate.data, up.data = torch.cat(parts[0::2]), torch.cat(parts[1::2])


# After https://github.com/huggingface/transformers/issues/43082
class ChunkLocalPositions(Healthy):
    """Prompts go in chunks of 64, each numbered from 0; decode counts from the cache's length."""

    cause = "prefix-resume"

    def start(self, slot: int, prompt: list[int]) -> torch.Tensor:
        logits = [self.forward(slot, prompt[at : at + 64], 0) for at in range(0, len(prompt), 64)]
        return logits[-1]


ENGINES: list[type[Healthy]] = [
    InclusiveWindow,
    StaleWriteAddresses,
    UnclearedCells,
    ResumedWithStaleToken,
    TopLeftMask,
    UntrimmedDrafts,
    RawRouterLogits,
    TemperatureAfterNoise,
    CapturedKey,
    RoundedFrequencies,
    ScalesNotUndone,
    GrowingBase,
    FirstRequestWins,
    DroppedTopK,
    LastColumn,
    UnmaskedLeftPads,
    SharedCursor,
    RotatesFirstRowOnly,
    FusedThenSharded,
    ChunkLocalPositions,
]
