"""A continuously batched engine on transformers, which can damage any one step."""

from collections.abc import Callable
from typing import Any

import logitdiff
import torch
import transformers

from .bench import Json


class SlotEngine(logitdiff.Engine):
    """Keeps no cache, so damage to one step leaves the next as it was.

    `damage` takes a step's features, and gives the size of the noise in its final hidden state.
    """

    def __init__(self, model: str, damage: Callable[[Json], float]) -> None:
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        self.damage, self.draws = damage, torch.Generator().manual_seed(0)
        self.tokens: dict[int, list[int]] = {}
        self.features: dict[int, Json] = {}

    def prepare(self, shape: logitdiff.Shape) -> None:
        self.batch = shape.batch

    def prefill(self, rows: list[logitdiff.Admission]) -> list[Any]:
        width = max(len(row.prompt) for row in rows)
        for row in rows:
            self.tokens[row.slot] = list(row.prompt)
            self.features[row.slot] = {
                "batch": self.batch,
                "slot": row.slot,
                "prompt_length": len(row.prompt),
                "padding": width - len(row.prompt),
                "pass": "forced" if row.forced else "free",
            }
        return [
            logitdiff.Output(logits, padding=logitdiff.Padding(width - len(row.prompt), 0, 0))
            for row, logits in zip(rows, self._logits([row.slot for row in rows]), strict=True)
        ]

    def decode(self, rows: list[logitdiff.Feed]) -> Any:
        for row in rows:
            self.tokens[row.slot].append(row.token)
        return self._logits([row.slot for row in rows])

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            del self.tokens[slot]

    @torch.no_grad()
    def _logits(self, slots: list[int]) -> Any:
        rows = [torch.tensor(self.tokens[slot]) for slot in slots]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        states = self.model.model(ids, use_cache=False).last_hidden_state
        hidden = states[torch.arange(len(rows)), [len(row) - 1 for row in rows]]
        for state, slot, row in zip(hidden, slots, rows, strict=True):
            step = len(row) - self.features[slot]["prompt_length"]
            now = {"step": step, "position": len(row), "live": len(self.tokens)}
            size = self.damage(self.features[slot] | now)
            state += size * state.std() * torch.randn(state.shape, generator=self.draws)
        return self.model.lm_head(hidden)
