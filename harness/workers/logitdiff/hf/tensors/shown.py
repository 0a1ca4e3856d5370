"""The tensors that a device showed for one row, and the search for values among them."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Iterable, Iterator, NamedTuple

import torch

from ...taps import PARAMETER

# Each search looks for so many columns, at so many positions.
PROBES = 6
PROBED_POSITIONS = 24
# Over fewer positions, some column is near any other by chance.
FEWEST_POSITIONS = 3
# A column's distance, as a share of its size, below which it is worth a full comparison.
NEAR = 0.1
COLUMNS_AT_ONCE = 1024


class Stretch(NamedTuple):
    """Tensors of [positions, width] that end before position `end`. Shards repeat a name."""

    end: int
    tensors: list[tuple[str, torch.Tensor]]


@dataclass(eq=False)
class Shown:
    names: list[str]
    values: torch.Tensor
    positions: torch.Tensor
    order: int

    @property
    def width(self) -> int:
        return self.values.shape[1]


class Cut(NamedTuple):
    """Some columns of a tensor, in their own order."""

    shown: Shown
    columns: torch.Tensor

    @property
    def is_part(self) -> bool:
        return self.shown.width > len(self.columns)

    def values(self) -> torch.Tensor:
        return self.shown.values[:, self.columns].float()


def short(name: str) -> str:
    """Without the prefixes in which engines that share transformers' names still differ."""
    found = re.search(r"[^.]*\.\d+([.:#].*)?$|[^.]*$", name)
    return found[0] if found else name


def template(name: str) -> str:
    return re.sub(r"\d+", "*", name, count=1)


class Trace:
    def __init__(self, tokens: list[int], stretches: Iterable[Stretch]) -> None:
        self.parameters: dict[str, torch.Tensor] = {}
        parts: dict[tuple[str, int], dict[int, torch.Tensor]] = {}
        for end, tensors in stretches:
            for name, values in _joined(tensors):
                if name.endswith(PARAMETER):
                    self.parameters[name[: -len(PARAMETER)]] = values.float()
                elif 0 <= (start := end - len(values)) < len(tokens):
                    own = values[: len(tokens) - start]
                    parts.setdefault((name, values.shape[1]), {})[start] = own
        distinct: dict[tuple[int, ...], Shown] = {}
        for (name, width), own in parts.items():
            values = torch.cat(list(own.values()))
            positions = [at for start, it in own.items() for at in range(start, start + len(it))]
            key = width, hash(values.view(torch.uint8).numpy().tobytes()), *positions
            fresh = Shown([], values, torch.tensor(positions), len(distinct))
            distinct.setdefault(key, fresh).names.append(name)
        self.tensors = list(distinct.values())
        self.tokens = tokens[: max((int(it.positions.max()) + 1 for it in self.tensors), default=0)]
        self.by_name = {short(name): it for it in self.tensors for name in it.names}
        usual = Counter(len(it.positions) for it in self.tensors).most_common(1)
        self.is_whole = bool(usual) and usual[0][0] >= len(self.tokens)


def _joined(tensors: list[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Shards lie side by side, and a tensor that every rank holds is kept once."""
    shards: dict[str, list[torch.Tensor]] = {}
    for name, values in tensors:
        own = shards.setdefault(name, [])
        if not own or (len(values) == len(own[0]) and not torch.equal(values, own[0])):
            own.append(values)
    return ((name, torch.cat(own, 1) if own[1:] else own[0]) for name, own in shards.items())


class Index:
    """Every column of the tensors that cover the same positions."""

    def __init__(self, tensors: list[Shown]) -> None:
        self.tensors, count = tensors, len(tensors[0].positions)
        # Trained models hold huge values at the first position, which would drown the others.
        first = int(count > 2 * FEWEST_POSITIONS)
        self.rows = torch.linspace(first, count - 1, min(count - first, PROBED_POSITIONS)).long()
        self.positions = tensors[0].positions[self.rows]
        self.columns = torch.cat([it.values[self.rows].float() for it in tensors], 1)
        self.columns.nan_to_num_(0, 0, 0)
        self.squares = self.columns.square().sum(0)
        self.ends = torch.tensor([it.width for it in tensors]).cumsum(0)
        self.layouts: list[torch.Tensor] = []
        """The arrangements with gaps that were found so far, which later layers repeat."""

    @classmethod
    def of(cls, tensors: Iterable[Shown]) -> list[Index]:
        """The one that covers most positions comes first."""
        groups: dict[tuple[int, ...], list[Shown]] = {}
        for shown in tensors:
            groups.setdefault(tuple(shown.positions.tolist()), []).append(shown)
        keys = sorted(groups, key=len, reverse=True)
        return [cls(groups[key]) for key in keys if len(key) >= FEWEST_POSITIONS]

    def cuts(self, wanted: list[torch.Tensor]) -> list[Iterator[Cut]]:
        """For each tensor of [positions, width], the places where the device may hold it."""
        samples = [values[self.positions].nan_to_num(0, 0, 0) for values in wanted]
        probes = [_probes(sample) for sample in samples]
        probed = torch.cat([sample[:, own] for sample, own in zip(samples, probes)], 1)
        nearest = _nearest(probed, self.columns, self.squares)
        is_near = (self.columns[:, nearest] - probed).norm(dim=0) <= NEAR * probed.norm(dim=0)
        hits = torch.where(is_near, nearest, -1).split([len(own) for own in probes])
        return [self._cuts(*each) for each in zip(samples, probes, hits)]

    def _cuts(
        self, sample: torch.Tensor, probes: torch.Tensor, hits: torch.Tensor
    ) -> Iterator[Cut]:
        width, owners = sample.shape[1], torch.bucketize(hits, self.ends, right=True)
        for owner, votes in Counter(owners[hits >= 0].tolist()).most_common(2):
            shown, end = self.tensors[owner], int(self.ends[owner])
            start, is_own = end - shown.width, (owners == owner) & (hits >= 0)
            for offset in set((hits - start - probes)[is_own].tolist()):
                if 0 <= offset <= shown.width - width:
                    yield Cut(shown, torch.arange(offset, offset + width))
            if shown.width <= width or 2 * votes < len(probes):
                continue
            for layout in self.layouts:
                if len(layout) == width and layout[-1] < shown.width:
                    yield Cut(shown, layout)
            own = self.columns[:, start:end], self.squares[start:end]
            layout = torch.cat([_nearest(it, *own) for it in sample.split(COLUMNS_AT_ONCE, 1)])
            # Reordered columns may be the fault itself, so they are no match.
            sizes = sample.norm(dim=0)
            if (layout[sizes > sizes.median() / 10].diff() > 0).all():
                self.layouts += (
                    [] if any(torch.equal(layout, it) for it in self.layouts) else [layout]
                )
                yield Cut(shown, layout)


def _probes(sample: torch.Tensor) -> torch.Tensor:
    """Columns from all over the tensor, none of them faint."""
    sizes = sample.norm(dim=0)
    strong = (sizes >= sizes.median()).nonzero()[:, 0]
    return strong[torch.linspace(0, len(strong) - 1, min(PROBES, len(strong))).long()]


def _nearest(wanted: torch.Tensor, columns: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    """The product cancels badly in f32, so the best few are measured directly."""
    rough = torch.addmm(squares, wanted.T, columns, alpha=-2)
    best = rough.topk(min(4, columns.shape[1]), largest=False, sorted=False).indices.sort().values
    distances = (columns[:, best] - wanted[:, :, None]).square().sum(0)
    return best.gather(1, distances.argmin(1, keepdim=True))[:, 0]
