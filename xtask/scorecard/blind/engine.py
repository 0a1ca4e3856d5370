"""A small continuous-batching engine over transformers, for faults to be planted in."""

from dataclasses import dataclass
from typing import Any

import logitdiff
import numpy as np
import torch
from logitdiff import Admission, Capabilities, Feed, Output, Sampling, Shape

PAD = 0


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
