"""Gives each row that asked for tensors its own part of what the engine recorded."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, NamedTuple, Sequence

from .arrays import Floats
from .engine import Admission, Feed, Output
from .taps import Named, Recorder, parameters_of


class Showing:
    """Follows a session's calls, and records while some live row still wants tensors."""

    def __init__(self, module: Any, batch: int) -> None:
        self.module, self.batch = module, batch
        self.wanted: dict[int, int] = {}
        """By slot, the outputs that should yet carry tensors."""
        self.call: dict[int, int] = {}
        """By slot, the tokens that the present call adds."""
        self.recorder: Recorder | None = None
        self.new: set[int] = set()

    def admit(self, rows: Sequence[Admission]) -> None:
        self.new = {row.slot for row in rows if row.tensor_steps}
        self.wanted.update((row.slot, row.tensor_steps) for row in rows if row.tensor_steps)
        self.call = {row.slot: len(row.prompt) for row in rows}
        if self.wanted and not self.recorder:
            self.recorder = Recorder(self.module)

    def step(self, feeds: Sequence[Feed]) -> None:
        self.new, self.call = set(), {feed.slot: 1 for feed in feeds}

    def release(self, slots: Sequence[int]) -> None:
        self.wanted = {slot: left for slot, left in self.wanted.items() if slot not in slots}
        if self.recorder and not self.wanted:
            self.recorder.close()
            self.recorder = None

    def attach(self, outputs: Sequence[Output]) -> None:
        """An engine that gives `Output.tensors` itself keeps those."""
        passes = self.recorder.take() if self.recorder else []
        layouts = _layouts(passes, self.call, self.batch) if passes else []
        for slot, output in zip(self.call, outputs):
            if slot not in self.wanted:
                output.tensors = None
                continue
            self.wanted[slot] -= 1
            if output.tensors is None:
                output.tensors = part_of(slot, passes, layouts)
                if slot in self.new and self.module is not None:
                    output.tensors += parameters_of(self.module)
        self.release([slot for slot, left in self.wanted.items() if left == 0])


class Layout(NamedTuple):
    """Whose tokens a forward pass holds."""

    tokens: int
    places: dict[Any, slice]
    """For each row of the pass in order, its tokens, with any padding."""


def _layouts(passes: list[Named], call: dict[int, int], batch: int) -> list[Layout]:
    """Told from each pass's first tensor. A wrong guess matches no values, and names no module."""
    leads = [shape[:-1][:2] for shape in (records[0][1].shape for records in passes)]
    sizes, total = [math.prod(lead) for lead in leads], sum(call.values())
    rows = leads[0][0] if leads[0] else 1
    is_flat_decode = len(leads[0]) == 1 and total == len(call) and len(passes) == 1
    if rows > 1 and rows in (len(call), batch) and (len(leads[0]) == 2 or is_flat_decode):
        slots = list(call) if rows == len(call) else range(batch)
        return [end_to_end({slot: size // rows for slot in slots}) for size in sizes]
    if len(passes) == len(call):
        return [end_to_end({slot: size}) for slot, size in zip(call, sizes)]
    layouts, whole = [], end_to_end(call).places
    for size, end in zip(sizes, accumulate(sizes)):
        start = end - size
        inside = {slot: it for slot, it in whole.items() if it.start < end and start < it.stop}
        cut = {s: slice(max(it.start - start, 0), it.stop - start) for s, it in inside.items()}
        layouts.append(Layout(size, cut))
    return layouts


def end_to_end(counts: dict[Any, int]) -> Layout:
    ends = zip(counts, accumulate(counts.values()))
    return Layout(sum(counts.values()), {row: slice(end - counts[row], end) for row, end in ends})


def part_of(row: Any, passes: Sequence[Named], layouts: Sequence[Layout]) -> Named:
    """One row's positions of each tensor, joined over the passes."""
    import numpy

    parts: dict[tuple[str, str, int], list[Any]] = {}
    for records, layout in zip(passes, layouts):
        for name, (dtype, shape, data) in records if row in layout.places else ():
            values = numpy.frombuffer(data, "<u4" if dtype == "f32" else "<u2").reshape(shape)
            if (by_token := _by_token(values, layout.tokens)) is not None:
                key = name, dtype, by_token.shape[1]
                parts.setdefault(key, []).append(by_token[layout.places[row]])
            # Only each row's newest position reaches the head.
            elif values.size == len(layout.places) * shape[-1]:
                newest = values.reshape(-1, 1, shape[-1])[list(layout.places).index(row)]
                parts[name, dtype, shape[-1]] = [newest]
    joined = ((name, dtype, numpy.concatenate(it)) for (name, dtype, _), it in parts.items())
    return [(name, Floats(dtype, it.shape, it.tobytes())) for name, dtype, it in joined if it.size]


def _by_token(values: Any, tokens: int) -> Any:
    """As [tokens, width], also where heads come before tokens."""
    for own in [values, *([values.swapaxes(-2, -3)] if values.ndim > 2 else [])]:
        if tokens in (math.prod(own.shape[:axes]) for axes in range(own.ndim)):
            return own.reshape(tokens, -1)
    return None
