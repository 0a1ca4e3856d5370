"""Engines over transformers whose faults each need one trigger, as publicly reported ones did."""

from typing import Any

import logitdiff
import torch
import transformers
from served import Cached


class Resuming(Cached):
    """Sound. It keeps each slot's last row, and resumes from the one that shares most."""

    least_shared = 4

    def begin(self, slot: int, prompt: list[int]) -> Any:
        def shared(old: list[int]) -> int:
            pairs = zip(old, prompt[:-1], strict=False)
            return next((at for at, (a, b) in enumerate([*pairs, (0, 1)]) if a != b))

        source = max(self.released, key=lambda it: shared(self.released[it][0]), default=slot)
        old, layers = self.released.get(source, ([], []))
        if (count := shared(old)) < self.least_shared:
            return super().begin(slot, prompt)
        self.caches[slot], self.tokens[slot] = transformers.DynamicCache(), prompt[:count]
        for index, (keys, values) in enumerate(layers):
            kept = self.kept(index, count, len(old))
            self.caches[slot].update(keys[:, :, kept], values[:, :, kept], index)
        return self.extend(slot, prompt[count:])

    def kept(self, layer: int, shared: int, cached: int) -> list[int]:
        return list(range(shared))

    def prepare(self, shape: logitdiff.Shape) -> None:
        super().prepare(shape)
        self.released: dict[int, tuple[list[int], list[Any]]] = {}

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            layers = [(it.keys, it.values) for it in self.caches[slot].layers]
            self.released[slot] = self.tokens[slot], layers

    def extend(self, slot: int, tokens: list[int], **more: Any) -> Any:
        """Each layer gets a mask for its own cache, since their lengths may differ."""

        def mask(attention: Any, args: Any, given: dict[str, Any]) -> Any:
            cached = self.caches[slot].get_seq_length(attention.layer_idx)
            visible = torch.ones(len(tokens), cached + len(tokens), dtype=torch.bool).tril(cached)
            return args, {**given, "attention_mask": visible[None, None]}

        parts = [layer.self_attn for layer in self.model.model.layers]
        hooks = [part.register_forward_pre_hook(mask, with_kwargs=True) for part in parts]
        logits = super().extend(slot, tokens, **more)
        for hook in hooks:
            hook.remove()
        return logits


class CutInFirstLayerOnly(Resuming):
    def kept(self, layer: int, shared: int, cached: int) -> list[int]:
        return list(range(cached if layer else shared))


class SecondTurnLosesAKey(Resuming):
    """Where a prompt goes on from a whole row, the row's last entry repeats the one before."""

    def kept(self, layer: int, shared: int, cached: int) -> list[int]:
        return [*range(shared - 1), shared - 1 - (shared == cached)]


class TakenForPadding(Cached):
    def __init__(self, model: Any, token: int) -> None:
        super().__init__(model)
        self.token = token

    def begin(self, slot: int, prompt: list[int]) -> Any:
        return super().begin(slot, [id for id in prompt[:-1] if id != self.token] + prompt[-1:])


class TakenForDecoding(Cached):
    """A piece of a prompt as wide as a step with drafts is run as one, on an empty cache."""

    def __init__(self, model: Any, width: int, chunk: int | None = None) -> None:
        super().__init__(model)
        self.width, self.chunk = width, chunk

    def describe(self) -> logitdiff.Description:
        return logitdiff.Description(facts={"chunk_size": str(self.chunk)} if self.chunk else {})

    def begin(self, slot: int, prompt: list[int]) -> Any:
        last = len(prompt) % (self.chunk or 1 << 30)
        if last != self.width or (self.chunk and len(prompt) < self.chunk):
            return super().begin(slot, prompt)
        self.caches[slot], self.tokens[slot] = transformers.DynamicCache(), []
        visible = torch.ones(len(prompt), len(prompt), dtype=torch.bool).tril()
        visible[-last:] = torch.eye(len(prompt), dtype=torch.bool)[-last:]
        return self.extend(slot, prompt, attention_mask=visible[None, None])


class BroadcastOverHeads(Cached):
    """A scale for each row lacks an axis, and so lands on the KV heads where their counts agree."""

    def prepare(self, shape: logitdiff.Shape) -> None:
        super().prepare(shape)
        self.batch = shape.batch

    def begin(self, slot: int, prompt: list[int]) -> Any:
        logits, scales = super().begin(slot, prompt), 1 + torch.arange(self.batch) / 2
        for layer in self.caches[slot].layers:
            if layer.values.shape[1] == self.batch:
                layer.values = (layer.values * scales[:, None, None] / scales[slot]).bfloat16()
        return logits


class RoundedLastIndex(Cached):
    """The index of each row's last token in the flattened, padded prefill is rounded to bf16."""

    def prefill(self, rows: list[logitdiff.Admission]) -> list[Any]:
        super().prefill(rows)
        width = max(32, 1 << (max(len(it.prompt) for it in rows) - 1).bit_length())
        ids = torch.tensor([[*it.prompt, *[0] * (width - len(it.prompt))] for it in rows])
        flat = self.model(ids).logits.flatten(0, 1)
        last = torch.tensor([at * width + len(it.prompt) - 1 for at, it in enumerate(rows)])
        return list(flat[last.bfloat16().long().clamp(max=len(flat) - 1)])
