"""Finds in the checkpoint the values that a wrong module's parameters hold on the device."""

from __future__ import annotations

from collections import Counter
from typing import Iterable, Mapping

import torch

from ...taps import PIECES, pieces
from .blame import Wrong
from .shown import short, template

# As a share of a piece's size. Rounding to bf16 costs half of it.
TOLERANCE = 2**-8


class Parameters:
    def __init__(self, stored: Mapping[str, torch.Tensor], shown: dict[str, torch.Tensor]) -> None:
        self.shown = shown
        self.stored = {name: it for name, it in stored.items() if it.is_floating_point()}

    def explain(self, wrong: Wrong) -> tuple[str | None, str] | None:
        """The checkpoint's tensor that the device should hold, and what it holds instead."""
        own = [name for name in self.stored if name.startswith(f"{wrong.module}.")]
        parent = str(wrong.module).rpartition(".")[0] + "."
        fused = [name for name in self.stored if wrong.is_fused and name.startswith(parent)]
        for name, values in self.shown.items():
            if name.startswith(wrong.device_module + "."):
                namesakes = [it for it in own if short(it) == short(name)]
                is_vector, is_bias = len(values) == PIECES, name.endswith(("bias", "beta", ".b"))
                alike = [it for it in own if (self.stored[it].dim() == 1) == is_vector]
                alike = namesakes or [it for it in alike if it.endswith("bias") == is_bias]
                if what := self._describe(name, [*(namesakes or own), *fused]):
                    return alike[0] if len(alike) == 1 else None, f"`{name}` {what}."
        return None

    def _describe(self, name: str, expected: list[str]) -> str | None:
        values = self.shown[name]
        found = self._find(values, expected)
        # The same parameter of other layers shows how this engine stores it.
        peers = [it for it in self.shown if it != name and template(it) == template(name)][:2]
        usual = [self._find(self.shown[it], self.stored) for it in peers]
        usual = [it for it in usual if all(it)]
        if all(found):
            ways = {it[0][1] for it in usual if it[0]}
            is_turned = found[0] and ways and found[0][1] not in ways
            return "is transposed" if is_turned else None
        strange = values[[not it for it in found]]
        if (values == values[0, 0]).all():
            return f"is {float(values[0, 0]):g} throughout"
        for offset in (1, -1) if len(values) == PIECES else ():
            if all(shifted := self._find(values - offset, expected, values.norm(dim=1))):
                return (
                    f"holds `{shifted[0] and shifted[0][0]}` {'plus' if offset > 0 else 'minus'} 1"
                )
        strange = strange[strange.std(1) > 0]
        others = Counter(it[0] for it in self._find(strange, self.stored) if it).most_common(1)
        if others and 2 * others[0][1] > len(strange):
            return f"holds {'part of ' if any(found) else ''}`{others[0][0]}`"
        return "holds values that are not in the checkpoint" if usual else None

    def _find(
        self, values: torch.Tensor, names: Iterable[str], sizes: torch.Tensor | None = None
    ) -> list[tuple[str, int] | None]:
        """For each piece, the tensor that has it, and whether in a row (0) or a column (1)."""
        best = TOLERANCE * (values.norm(dim=1) if sizes is None else sizes) + 1e-30
        found: list[tuple[str, int] | None] = [None] * len(values)
        for name in names if len(values) else ():
            for way, table in enumerate(pieces(self.stored[name])):
                table = table.float().cpu()
                nearest = table[torch.cdist(values, table).argmin(1)]
                distances = (values - nearest).norm(dim=1)
                for index in (distances < best).nonzero()[:, 0].tolist():
                    found[index], best[index] = (name, way), distances[index]
        return found
