"""Answers the harness's request to compare a device's tensors."""

from __future__ import annotations

import json
import re
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, Iterator

import numpy
import torch

from ...engine import Failure, Reporter, Setup
from ...taps import INPUT, PARAMETER
from ..loading import DTYPES
from ..scoring import trained_length
from ..sides import Sides
from . import dumps
from .answer import Answer, Walk
from .blame import Blame, Wrong
from .parameters import Parameters
from .search import Search, Stage
from .shown import FEWEST_POSITIONS, Stretch, Trace, short
from .stages import LOGITS, Stages

# A dump may hold a prompt in many slots, of which few are wrong.
MOST_ROWS = 8
# So many of a dump's first tensors tell whether it holds a given row.
FIRST_TENSORS = 16


class Comparison:
    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        sides, self.reporter, self.vocabulary = Sides(setup), reporter, setup.vocabulary
        self.exact, self.twin = sides["f32"], sides[setup.dtype]
        self.has_fixed_rope = setup.options.get("long_rope") in ("short", "long")
        self.stored = sides[sides.stored_dtype or "f32"].state_dict()

    @torch.no_grad()
    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """From the first row that places the fault, or else the one that says most."""
        rows = self._dumped(request) if "dump" in request else self._spooled(request)
        answers, longest = [], self._longest_row()
        problem = (
            f"no tensors in {request.get('dump')} are those of this finding's prompts",
            "dump the same model on the run's own prompts, from its first layer on",
        )
        for tokens, stretches in islice(rows, MOST_ROWS):
            if min(stretches[-1].end, len(tokens)) > longest:
                problem = (
                    f"past {longest} tokens this model's RoPE depends on how a row was run",
                    "run `logitdiff shrink` first, or use shorter rows",
                )
                continue
            answers.append(self._answer(tokens, stretches))
            if answers[-1]["location"] or answers[-1]["outcome"] == "spread":
                return answers[-1]
        if not answers:
            raise Failure("missing", *problem)
        return max(answers, key=lambda it: (len(it["modules"]), it["outcome"] != "not-reproduced"))

    def _longest_row(self) -> float:
        config = getattr(self.exact.config, "text_config", None) or self.exact.config
        rope = str(getattr(config, "rope_scaling", None))
        grows = any(f"'{name}'" in rope for name in ("longrope", "su", "dynamic"))
        return trained_length(config) if grows and not self.has_fixed_rope else torch.inf

    def _spooled(self, request: dict[str, Any]) -> Iterator[tuple[list[int], list[Stretch]]]:
        data = torch.from_numpy(numpy.memmap(request["values"], mode="c"))

        def read(offset: int, entry: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
            dtype = DTYPES[entry["dtype"]]
            own = data[offset : offset + entry["count"] * torch.finfo(dtype).bits // 8].clone()
            values = own.view(dtype).view(-1, entry["width"])
            return [(name, values) for name in [entry["name"], *entry["aliases"]]]

        for row in json.loads(Path(request["index"]).read_bytes()):
            steps = [[it for entry in step for it in read(*entry)] for step in row["steps"]]
            ways = dumps.unpadded(steps, row["prompt_length"])
            fitting = (it for it in ways if len(ways) > 1 and self._holds(row["tokens"], it))
            yield row["tokens"], next(fitting, ways[0])

    def _dumped(self, request: dict[str, Any]) -> Iterator[tuple[list[int], list[Stretch]]]:
        rows = {(tuple(it["tokens"]), it["prompt_length"]): None for it in request["rows"]}
        for sequence in dumps.read(Path(request["dump"])):
            # The dump's request may have gone on with other tokens than the run's.
            tried = [(it, length, len(it)) for it, length in rows]
            tried += dict.fromkeys((it[:length], length, length) for it, length in rows)
            ways = ((list(it[:end]), way) for it, length, end in tried for way in sequence(length))
            yield from islice((way for way in ways if self._holds(*way)), 1)

    def _holds(self, tokens: list[int], stretches: list[Stretch]) -> bool:
        self.reporter.heartbeat()
        names = set(list(dict.fromkeys(name for name, _ in stretches[0].tensors))[:FIRST_TENSORS])
        first = [Stretch(end, [it for it in own if it[0] in names]) for end, own in stretches]
        trace = Trace(tokens, first)
        with ExitStack() as undo:
            return bool(trace.tokens) and self._search(trace, undo).begins_alike()

    def _search(self, trace: Trace, undo: ExitStack) -> Search:
        return Search(Stages(self.exact, self.twin, trace.tokens, undo), trace, self.vocabulary)

    def _answer(self, tokens: list[int], stretches: list[Stretch]) -> dict[str, Any]:
        overflow = _first_overflow(stretches)
        finite = Trace(tokens[: overflow[0]], stretches) if overflow else None
        is_finite_enough = finite and len(finite.tokens) >= FEWEST_POSITIONS
        trace = finite if finite and is_finite_enough else Trace(tokens, stretches)
        with ExitStack() as undo:
            search = self._search(trace, undo)
            layers = search.stages.layers
            walk = Walk(layers, has_logits=bool(search.wide), is_whole=trace.is_whole)
            blame, makers = Blame(self.exact, layers, trace), []
            for stage in search.run(self.reporter.heartbeat):
                walk.wrong += blame.of(stage)
                if stage.index == len(layers):
                    walk.wrong += blame.of_head(stage, search)
                own = [it for it in stage.view.points.values() if it.stage == stage.index]
                walk.order += dict.fromkeys(it.module for it in own if not it.is_input)
                if stage.is_followed:
                    walk.lost_at = None
                elif walk.lost_at is None:
                    walk.lost_at = stage.index
                makers += _overflowing(stage, blame, overflow[1]) if overflow else []
        if overflow and not walk.wrong:
            unknown = Wrong(None, overflow[1], 0, None, "attention", torch.inf, torch.inf)
            walk.wrong = makers[:1] or [unknown]
        return Answer(self.exact, walk, Parameters(self.stored, trace.parameters)).as_json()


def _first_overflow(stretches: list[Stretch]) -> tuple[int, str] | None:
    """In the first step whose logits are not finite: its start, and its first such tensor."""
    start = 0
    for end, tensors in stretches:
        if any(name == LOGITS and it.isnan().any() for name, it in tensors):
            own = (name for name, it in tensors if not it.isfinite().all())
            return start, next(name for name in own if not name.endswith(PARAMETER))
        start = end
    return None


def _overflowing(stage: Stage, blame: Blame, name: str) -> list[Wrong]:
    """NaN matches nothing, so its maker is known by name, or from the positions before it."""
    points = [it for it in stage.view.points.values() if it.stage == stage.index]
    held = [
        it for it in points if it.name in stage.cuts and name in stage.cuts[it.name].shown.names
    ]
    held = held or [it for it in points if short(it.name) == short(name)]
    return blame.of_overflow(stage, held, re.split("[:#]", name)[0] if INPUT not in name else name)
