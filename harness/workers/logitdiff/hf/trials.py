"""Finds out, on a few short rows, which ways of serving a model and a release can follow."""

from __future__ import annotations

import traceback
from typing import Any, Callable

import torch

from ..engine import Admission, Feed, Sampling, Serving
from .generation import Generation
from .stepping import Stepping

STEPS = 4
GREEDY = Sampling(0, 0, 1, 0)
# How far two healthy kernels may differ at a typical step, as a share of the logits' spread.
TOLERANCES = {torch.bfloat16: 0.06, torch.float16: 0.01}
F32_TOLERANCE = 1e-3


def works(trial: Callable[[], Any]) -> bool:
    try:
        return trial() is not False
    except Exception:
        traceback.print_exc()
        return False


def chunks(generation: Generation) -> None:
    _logits(generation, _row(0, 9, Serving(chunk=4)))


def second_turn(generation: Generation) -> None:
    for length in (5, 5 + STEPS + 3):
        _logits(generation, _row(0, length, Serving(prompt_cache=True)))
    generation.kept = None


def own_loop(generation: Generation, stepping: Stepping) -> bool:
    """Whether rows that join and leave in our loop get what `generate` gives each alone."""
    rows = [_row(0, 6), _row(1, 37), _row(0, 11)]
    logits: list[list[torch.Tensor]] = [[], [], []]

    def note(live: list[int], outputs: list[Any]) -> None:
        for index, output in zip(live, outputs):
            logits[index].append(output.logits)

    def step(*live: int) -> None:
        fed = [(rows[it].slot, rows[it].forced_tokens[len(logits[it]) - 1]) for it in live]
        note(list(live), stepping.decode([Feed(slot, token, 0) for slot, token in fed]))

    note([0, 1], stepping.prefill(rows[:2]))
    step(0, 1)
    stepping.release([0])
    note([2], stepping.prefill(rows[2:]))
    step(2, 1)
    step(2, 1)
    stepping.release([1])
    step(2)
    tolerance = TOLERANCES.get(generation.model.dtype, F32_TOLERANCE)
    for row, ours in zip(rows[1:], logits[1:]):
        theirs = _logits(generation, row)
        errors = (torch.stack(ours).float() - theirs).std(-1) / theirs.std(-1)
        # One step of four may have met a near-tie between experts.
        if not errors.sort().values[-2] <= tolerance:
            return False
    return True


def _row(slot: int, length: int, serving: Serving | None = None) -> Admission:
    tokens = [20 + 7 * (slot + position) % 80 for position in range(length + STEPS)]
    return Admission(
        slot, tokens[:length], STEPS, GREEDY, True, tokens[length:], serving or Serving()
    )


def _logits(generation: Generation, row: Admission) -> torch.Tensor:
    logits: list[torch.Tensor] = []

    def turn(outputs: Any) -> list[Feed] | None:
        logits.append(outputs[0].logits.float())
        step = len(logits)
        return [Feed(row.slot, row.forced_tokens[step - 1], 0)] if step < STEPS else None

    generation.run([row], turn)
    return torch.stack(logits)
