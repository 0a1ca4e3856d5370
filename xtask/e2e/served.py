"""Engines over transformers, with faults that share no code with the simulator or the replays."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import logitdiff
import torch
import transformers


def load(folder: Path | str, **config: Any) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", **config)
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class Place:
    """Where a step is computed."""

    batch: int
    live: int
    slot: int
    prompt: int
    length: int


@dataclass(frozen=True)
class Trigger:
    """One edge, together with one batch size, slot or live count."""

    edge: int
    how: str
    batch: int
    slot: int | None = None
    live: int | None = None

    @classmethod
    def draw(cls, rng: random.Random, edges: list[int]) -> "Trigger":
        how = rng.choice(["past", "across", "under", "at", "over"])
        edge, needs, batch = rng.choice(edges), rng.randrange(3), rng.choice([4, 32])
        if needs == 0:
            return cls(edge, how, rng.choice([1, 4, 32]))
        if needs == 1:
            return cls(edge, how, batch, slot=rng.choice([0, rng.randrange(batch), batch - 1]))
        return cls(edge, how, batch, live=rng.choice([1, rng.randrange(1, batch), batch - 1]))

    def __call__(self, at: Place) -> bool:
        reached = {
            "past": at.length > self.edge,
            "across": at.prompt < at.length == self.edge + 1,
            "under": at.prompt == self.edge - 1,
            "at": at.prompt == self.edge,
            "over": at.prompt == self.edge + 1,
        }[self.how]
        is_there = self.slot in (None, at.slot) and self.live in (None, at.live)
        return reached and is_there and at.batch == self.batch


class Remembering(logitdiff.Engine):
    """Computes each context once, so that many runs are cheap. A row that meets `trigger` loses
    its cache, and `draw` picks the tokens of sampled rows."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.known: dict[int, Any] = {}
        self.trigger: Callable[[Place], bool] = lambda place: False
        self.draw = Draws("sound")
        self.can = logitdiff.Capabilities(sampler=True)

    def capabilities(self) -> logitdiff.Capabilities:
        return self.can

    def prepare(self, shape: logitdiff.Shape) -> None:
        self.batch = shape.batch
        self.rows: dict[int, tuple[logitdiff.Admission, list[int]]] = {}
        self.hit: set[int] = set()

    def prefill(self, rows: list[logitdiff.Admission]) -> list[logitdiff.Output]:
        for row in rows:
            self.rows[row.slot] = (row, list(row.prompt))
            self.draw.start(row)
        return [self.output(row.slot) for row in rows]

    def decode(self, rows: list[logitdiff.Feed]) -> list[logitdiff.Output]:
        for row in rows:
            self.rows[row.slot][1].append(row.token)
        return [self.output(row.slot) for row in rows]

    def release(self, slots: list[int]) -> None:
        self.hit -= set(slots)
        for slot in slots:
            del self.rows[slot]

    def output(self, slot: int) -> logitdiff.Output:
        row, tokens = self.rows[slot]
        if self.trigger(Place(self.batch, len(self.rows), slot, len(row.prompt), len(tokens))):
            self.hit.add(slot)
        tokens = tokens[-1:] if slot in self.hit else tokens
        if (key := hash(tuple(tokens))) not in self.known:
            logits = self.model(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1]
            self.known[key] = (logits.float().numpy(), int(logits.argmax()))
        logits, best = self.known[key]
        token = best if row.sampling.greedy else self.draw(row, torch.tensor(logits))
        return logitdiff.Output(logits, token=token)


class Draws:
    """transformers' warpers and torch's own sampling, with one thing perhaps wrong."""

    def __init__(self, flaw: str) -> None:
        self.flaw = flaw
        self.generators: dict[int, Any] = {}

    def start(self, row: logitdiff.Admission) -> None:
        seed = 7 if self.flaw == "rng-shared" else row.sampling.seed
        self.generators[row.slot] = torch.Generator().manual_seed(seed)

    def __call__(self, row: logitdiff.Admission, logits: Any) -> int:
        ignored = {
            "temperature-ignored": {"temperature": 1},
            "top-k-ignored": {"top_k": 0},
            "top-p-ignored": {"top_p": 1},
        }
        settings = replace(row.sampling, **ignored.get(self.flaw, {}))
        scores = logits[None] / settings.temperature
        if settings.top_k:
            scores = transformers.TopKLogitsWarper(settings.top_k)(None, scores)
        if settings.top_p < 1:
            scores = transformers.TopPLogitsWarper(settings.top_p)(None, scores)
        chances = scores[0].softmax(-1)
        if self.flaw == "rng-stuck":
            ranked = chances.sort(descending=True)
            return int(ranked.indices[torch.searchsorted(ranked.values.cumsum(0), 0.55)])
        if self.flaw == "rng-reseeded":
            self.start(row)
        return int(torch.multinomial(chances, 1, generator=self.generators[row.slot]))


class Cached(logitdiff.Engine):
    """One cache for each slot. Each subclass has a fault of today's servers."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def prepare(self, shape: logitdiff.Shape) -> None:
        self.caches: dict[int, Any] = {}
        self.tokens: dict[int, list[int]] = {}
        self.steps: dict[int, int] = {}
        self.best: dict[int, list[int]] = {}

    def prefill(self, rows: list[logitdiff.Admission]) -> list[Any]:
        self.steps |= {row.slot: 0 for row in rows}
        return [self.begin(row.slot, row.prompt) for row in rows]

    def decode(self, rows: list[logitdiff.Feed]) -> list[Any]:
        for row in rows:
            self.steps[row.slot] += 1
            self.before_step(row.slot, row.token)
        return [self.extend(row.slot, [row.token]) for row in rows]

    def release(self, slots: list[int]) -> None:
        pass

    def begin(self, slot: int, prompt: list[int]) -> Any:
        self.caches[slot], self.tokens[slot] = transformers.DynamicCache(), []
        return self.extend(slot, prompt)

    def before_step(self, slot: int, token: int) -> None:
        pass

    def extend(self, slot: int, tokens: list[int], **more: Any) -> Any:
        self.tokens[slot] += tokens
        result = self.model(torch.tensor([tokens]), past_key_values=self.caches[slot], **more)
        self.best[slot] = result.logits[0, -1].topk(3).indices.tolist()
        return result.logits[0, -1]


class WindowIgnoredInPrefill(Cached):
    def begin(self, slot: int, prompt: list[int]) -> Any:
        window, self.model.config.sliding_window = self.model.config.sliding_window, None
        logits = super().begin(slot, prompt)
        self.model.config.sliding_window = window
        return logits


class PadOverLastKey(Cached):
    def begin(self, slot: int, prompt: list[int]) -> Any:
        logits = super().begin(slot, prompt)
        if pads := -len(prompt) % 16:
            self.extend(slot, [0] * pads)
            for layer in self.caches[slot].layers:
                layer.keys[:, :, len(prompt) - 1] = layer.keys[:, :, -1]
            self.caches[slot].crop(-pads)
        return logits


class StaleInLaterLayers(Cached):
    def begin(self, slot: int, prompt: list[int]) -> Any:
        old, logits = self.caches.get(slot), super().begin(slot, prompt)
        for was, now in zip(
            old.layers[1:] if old else [], self.caches[slot].layers[1:], strict=False
        ):
            kept = min(was.keys.shape[2], len(prompt))
            now.keys[:, :, :kept] = was.keys[:, :, :kept]
            now.values[:, :, :kept] = was.values[:, :, :kept]
        return logits


class RepeatedAfterPreemption(Cached):
    def before_step(self, slot: int, token: int) -> None:
        if slot % 2 and self.steps[slot] == 6:
            self.begin(slot, [*self.tokens[slot], token])


class DraftKept(Cached):
    def before_step(self, slot: int, token: int) -> None:
        if self.steps[slot] == 3 + slot:
            self.extend(slot, [next(id for id in self.best[slot][1:] if id != token)])


class ChunksAlone(Cached):
    def begin(self, slot: int, prompt: list[int]) -> Any:
        self.caches[slot], self.tokens[slot] = transformers.DynamicCache(), []
        chunk = torch.arange(len(prompt)) // 16
        hidden = ~(chunk[:, None] == chunk[None]).tril()
        mask = torch.zeros(hidden.shape, dtype=torch.bfloat16).masked_fill(hidden, -1e9)
        return self.extend(slot, prompt, attention_mask=mask[None, None])


class PositionInOneLayer(Cached):
    """Decode steps rotate by the next position, in the last layer only."""

    def extend(self, slot: int, tokens: list[int], **more: Any) -> Any:
        def shift(_: Any, args: Any, given: dict[str, Any]) -> Any:
            position = torch.tensor([[len(self.tokens[slot])]])
            turn = self.model.model.rotary_emb(given["hidden_states"], position)
            return args, {**given, "position_embeddings": turn} if self.steps[slot] else given

        attention = self.model.model.layers[-1].self_attn
        with attention.register_forward_pre_hook(shift, with_kwargs=True):
            return super().extend(slot, tokens, **more)
