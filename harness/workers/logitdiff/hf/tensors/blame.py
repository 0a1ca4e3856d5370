"""From wrong points to the innermost modules whose input is known to be right."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from ...taps import INPUT
from ..blocks import NORMS_BEFORE_MLP
from .search import LIMIT, Search, Stage
from .shown import Cut, Trace, short
from .stages import LOGITS, Point, computes

# Without the usual norm, a layer's MLP block begins at the first part that has such a name.
MLP = re.compile(r"mlp|ffn|feed_?forward|moe|fc1|ff_")


@dataclass
class Wrong:
    module: str | None
    """None where too little was shown to say which module it is."""
    device_module: str
    stage: int
    layer: int | None
    block: str
    ratio: float
    error: float
    """Relative to the values."""
    is_fused: bool = False
    unseen: tuple[str, ...] = ()
    """The module's parts that may hold the fault. With none, it lies in the module's own code."""


class Blame:
    def __init__(self, model: Any, layers: list[str], trace: Trace) -> None:
        self.modules, self.layers, self.trace = dict(model.named_modules()), layers, trace
        self.device_names = {name for shown in trace.tensors for name in shown.names}

    def of(self, stage: Stage) -> list[Wrong]:
        right = _right_points(stage)
        found: dict[str | None, Wrong] = {}
        for point in stage.wrong:
            module = self._culprit(stage, point.maker, right)
            wrong = self._wrong(stage, point, stage.cuts[point.name], module)
            wrong.unseen = self._unseen(stage, point, module or "", right)
            if not self._was_given_other_tokens(point, stage.cuts[point.name]):
                found.setdefault(module, wrong)
            else:
                found.setdefault(None, wrong).module = None
        return list(found.values())

    def of_head(self, stage: Stage, search: Search) -> list[Wrong]:
        """Nothing follows the head that a graft could heal, so it must be shown wrong outright."""
        points = [it for it in stage.view.points.values() if it.is_logits]
        if len(points) < 2 or any(it.name in stage.cuts for it in points):
            return []
        head, logits = points[0], points[-1]
        if not all(it.name in stage.cuts for it in stage.view.inputs(head.module)):
            return []
        # What the device hands back may have been through more than its head.
        cuts = [it for it in search.logits_like(head) if it.shown.names != [LOGITS]]
        cuts = [
            it for it in cuts if it.shown.order > max(c.shown.order for c in stage.cuts.values())
        ]
        if not logits.same_as:
            cuts = [it for it in cuts if short(head.name) in map(short, it.shown.names)]
        is_wrong = cuts and (head.ratios(cuts[0]) > LIMIT).float().mean() > 0.5
        return [self._wrong(stage, head, cuts[0], head.module)] if is_wrong else []

    def of_overflow(self, stage: Stage, points: list[Point], device_name: str) -> list[Wrong]:
        """`points` are what the device's first tensor with NaN holds. All before it were finite."""
        if not points:
            return []
        right = _right_points(stage)
        maker = points[0].maker if len(points) == 1 else points[0].maker.rpartition(".")[0]
        # An engine with the reference's names shows each module's input, so none is left unseen.
        is_shown = short(maker + INPUT) in self.trace.by_name
        module = maker if is_shown else self._culprit(stage, maker, right)
        layer = self._layer(points[0])
        block = self._block(stage, points[0], layer)
        return [Wrong(module, device_name, stage.index, layer, block, torch.inf, torch.inf)]

    def _layer(self, point: Point) -> int | None:
        return next((n for n, it in enumerate(self.layers) if _within(point.maker, it)), None)

    def _culprit(self, stage: Stage, module: str, right: set[str]) -> str | None:
        while module and not self.layers[0].startswith(module + "."):
            if all(it.name in right for it in stage.view.inputs(module) if it.is_float):
                return module
            module = module.rpartition(".")[0]
        return None

    def _wrong(self, stage: Stage, point: Point, cut: Cut, module: str | None) -> Wrong:
        layer, at = self._layer(point), cut.shown.positions
        error = float(point.distance(cut.values(), at)[point.steady[at]].square().mean().sqrt())
        block = self._block(stage, point, layer)
        name, ratio = self._device_name(point, cut, module), point.ratio(cut)
        return Wrong(module, name, stage.index, layer, block, ratio, error, cut.is_part)

    def _device_name(self, point: Point, cut: Cut, module: str | None) -> str:
        names = cut.shown.names
        name = next((it for it in names if short(it) == short(point.name)), names[0])
        path = re.split("[:#]", name)[0]
        levels = point.module.count(".") - (module or point.module).count(".")
        levels = max(levels, int(INPUT in name))
        outer = path.rsplit(".", levels)[0]
        return outer if outer in self.device_names else path if INPUT not in name else name

    def _block(self, stage: Stage, point: Point, layer: int | None) -> str:
        if layer is None:
            return "attention"
        parts = _parts(stage, self.layers[layer])
        named = [next((it for it in NORMS_BEFORE_MLP if it in parts), None)]
        named += [it for it in parts if MLP.search(it)]
        first = min((parts.index(it) for it in named if it), default=len(parts))
        # What enters a part was made before it.
        done = _parts(stage, self.layers[layer], until=point)
        return "mlp" if len(done) > first else "attention"

    def _unseen(self, stage: Stage, point: Point, module: str, right: set[str]) -> tuple[str, ...]:
        done = _parts(stage, module, until=point)
        outputs = {it.module: it for it in stage.view.points.values() if not it.is_input}
        parts = ((part, outputs.get(f"{module}.{part}")) for part in done)
        origins = ((part, stage.view.origin(it)) for part, it in parts if it)
        unseen = [part for part, it in origins if it is point or it.name not in right]
        # An expert sees only some tokens, so its tensors are never compared.
        for part, child in self.modules[module].named_children() if module else ():
            unseen += [part] if f"{module}.{part}" not in outputs and computes(child) else []
        return tuple(unseen)

    def _was_given_other_tokens(self, point: Point, cut: Cut) -> bool:
        """A sound embedding gives rows of its table, whatever it is fed."""
        module = self.modules.get(point.module)
        if point.is_input or not isinstance(module, torch.nn.Embedding):
            return False
        table, values = module.weight.float().cpu(), cut.values()
        # A large model holds its weights only during a call, and then nothing can be said.
        if table.isnan().all():
            return True
        cosines = torch.nn.functional.normalize(values) @ torch.nn.functional.normalize(table).T
        own = torch.cosine_similarity(values, point.exact[cut.shown.positions])
        return bool(((cosines.amax(1) > 0.999) & (own < 0.99)).any())


def _within(name: str, module: str) -> bool:
    return name == module or name.startswith(module + ".")


def _parts(stage: Stage, module: str, until: Point | None = None) -> list[str]:
    """The module's children in running order, up to those that have had a hand in `until`."""
    parts: dict[str, None] = {}
    for point in stage.view.points.values():
        if not point.is_input and point.module.startswith(module + "."):
            parts[point.module[len(module) + 1 :].partition(".")[0]] = None
        if point is until:
            break
    if until and until.maker.startswith(module + "."):
        parts[until.maker[len(module) + 1 :].partition(".")[0]] = None
    return list(parts)


def _right_points(stage: Stage) -> set[str]:
    """Those that hold the device's own values, and the inputs of modules whose output is right."""
    wrong, known = {point.name for point in stage.wrong}, set(stage.cuts)
    for point in reversed(stage.view.points.values()):
        is_right = point.name in known and point.name not in wrong
        if is_right and not point.is_input:
            known.update(it.name for it in stage.view.inputs(point.module))
    return known
