"""Arranges rows so that few passes of the model score them all.

Rows are padded on the right and have no mask: in a causal model, nothing sees what follows it.
For the same reason, a row that begins another is read from that one's pass.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, NamedTuple

# A product gains little from more tokens than this.
MOST_TOKENS = 2048
# Fewer padding tokens than this cost less than another pass does.
CHEAP_PADDING = 256


class Span(NamedTuple):
    """Asks for the logits of the last `steps` positions, as steps from `first` on of the reply."""

    tokens: tuple[int, ...]
    steps: int
    first: int


@dataclass
class Pack:
    rows: list[tuple[int, ...]] = field(default_factory=list)
    """The longest comes first."""
    spans: list[tuple[int, Span]] = field(default_factory=list)
    """Each with the index of the row that holds it."""

    @property
    def width(self) -> int:
        return len(self.rows[0])

    def places(self) -> tuple[list[int], list[int]]:
        """For each step: its index in the flattened pack, and in the reply."""
        pairs = [
            (row * self.width + len(span.tokens) - span.steps + step, span.first + step)
            for row, span in self.spans
            for step in range(span.steps)
        ]
        return [place for place, _ in pairs], [step for _, step in pairs]


def alone(span: Span) -> Pack:
    return Pack([span.tokens], [(0, span)])


def packs(spans: list[Span], fits: Callable[[int, int], bool]) -> list[Pack]:
    """`fits` says whether memory holds so many rows of such a width."""
    holders: list[list[Span]] = []
    for span in sorted(spans, reverse=True):
        if holders and holders[-1][0].tokens[: len(span.tokens)] == span.tokens:
            holders[-1].append(span)
        else:
            holders.append([span])
    packed: list[Pack] = []
    for held in sorted(holders, key=lambda it: -len(it[0].tokens)):
        if not packed or not _has_room(packed[-1], len(held[0].tokens), fits):
            packed.append(Pack())
        packed[-1].spans += [(len(packed[-1].rows), span) for span in held]
        packed[-1].rows.append(held[0].tokens)
    return packed


def _has_room(pack: Pack, length: int, fits: Callable[[int, int], bool]) -> bool:
    count = len(pack.rows) + 1
    padding = count * pack.width - sum(map(len, pack.rows)) - length
    is_cheap = count * pack.width <= MOST_TOKENS and padding <= CHEAP_PADDING
    return is_cheap and fits(count, pack.width)
