"""Runs the reference and its twin a few layers at a time, with the device's values grafted in.

Stage `n` is layer `n`. Stage 0 also holds what comes before the layers, and one last stage what
follows them. A *point* is a tensor that enters or leaves a module.
"""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Iterable, Mapping

import torch
from torch.utils._pytree import tree_map

from ...taps import inputs_of, numbered, outputs_of
from ..routers import Routers
from .shown import Cut

# An f32 twin is the reference itself, so the order of sums needs a floor. It grows along the row,
# as the rounding of rotary angles does.
SUMMATION_FLOOR = 1e-5
FLOOR_DOUBLES_AT = 128
# What rounding a value once costs, as a share of the dtype's epsilon.
ROUNDING_FLOOR = 0.1
# A router may choose otherwise where two logits lie within so many epsilons of their size.
NEAR_TIE = 3
# A single position is noisier than the mean of all, and is held to so many times their limit.
SINGLE_POSITION = 3
LOGITS = ":logits"


@dataclass(eq=False)
class Point:
    name: str
    module: str
    is_input: bool
    stage: int
    exact: torch.Tensor
    """[positions, width], before any graft at this point."""
    is_float: bool
    steady: torch.Tensor
    """The positions that no router's near-tie has reached."""
    same_as: str | None = None
    """The earlier point that holds the same values."""
    noise: torch.Tensor = field(init=False)
    is_logits: bool = False

    @property
    def maker(self) -> str:
        """The module whose code computed it."""
        return self.module.rpartition(".")[0] if self.is_input else self.module

    def distance(self, values: torch.Tensor, positions: Any = slice(None)) -> torch.Tensor:
        """For each position, the root mean square of relative errors.

        Trained models keep a few values that are hundreds of times the rest, and in absolute terms
        their rounding would drown all else.
        """
        exact = self.exact[positions]
        errors = values - exact
        # Log-probabilities serve as logits.
        errors = errors - errors.mean(1, keepdim=True) if self.is_logits else errors
        sizes = exact.abs()
        typical = sizes.mean(1, keepdim=True)
        typical = typical + 1e-3 * typical.median() + 1e-30
        return (errors / (sizes + typical)).square().mean(1).sqrt().nan_to_num(torch.inf, torch.inf)

    def ratios(self, cut: Cut) -> torch.Tensor:
        at = cut.shown.positions
        return (self.distance(cut.values(), at) / self.noise[at])[self.steady[at]]

    def ratio(self, cut: Cut) -> float:
        """The device's error, as a multiple of the twin's."""
        ratios = self.ratios(cut)
        if not len(ratios):
            return torch.inf
        return float(max(ratios.square().mean().sqrt(), ratios.max() / SINGLE_POSITION))


@dataclass
class View:
    points: dict[str, Point]
    """In running order."""
    results: list[dict[int, Any]]
    """What each layer returned, in the reference and in the twin."""

    def origin(self, point: Point) -> Point:
        return self.points[point.same_as] if point.same_as else point

    def inputs(self, module: str) -> list[Point]:
        points = self.points.values()
        return [self.origin(it) for it in points if it.is_input and it.module == module]


class _Stop(Exception):
    pass


class Stages:
    def __init__(self, exact: Any, twin: Any, tokens: list[int], undo: ExitStack) -> None:
        self.sides = [_Side(model, tokens, undo) for model in dict.fromkeys([exact, twin])]
        self.layers, self.count = self.sides[0].names, len(self.sides[0].names) + 1
        self.weightless = {
            name for name, it in exact.named_modules() if not any(True for _ in it.parameters())
        }
        self.epsilon = torch.finfo(twin.dtype).eps
        summation = SUMMATION_FLOOR * (1 + torch.arange(len(tokens)) / FLOOR_DOUBLES_AT)
        self.floor = summation.clamp(min=ROUNDING_FLOOR * self.epsilon)
        self.steady = torch.ones(len(tokens), dtype=torch.bool)

    def view(self, first: int, last: int, grafts: Mapping[str, Cut]) -> View:
        """Stages before `first` must have been committed."""
        passes = [side.run(first, last, grafts) for side in self.sides]
        steady = [self.steady]
        for last_chosen, first_rejected, spread, _ in (
            it.T for it in self.sides[0].routers.choices
        ):
            gap = NEAR_TIE * self.epsilon * (last_chosen.abs() + spread)
            steady.append(steady[-1] & (last_chosen - first_rejected > gap))
        points: dict[str, Point] = {}
        held: list[tuple[str, torch.Tensor]] = []
        for name, (module, is_input, stage, routers, values, grafted) in passes[0].items():
            is_float = values.is_floating_point()
            point = Point(name, module, is_input, stage, values.float(), is_float, steady[routers])
            point.is_logits = not is_input and module in ("", self.sides[0].head)
            if name not in grafts:
                point.same_as = next(
                    (key for key, it in held[::-1] if torch.equal(it, values)), None
                )
            if point.same_as:
                point.noise = points[point.same_as].noise
            else:
                held.append((name, grafted))
                point.noise = self._noise(point, passes[-1].get(name, passes[0][name])[4])
            points[name] = point
        return View(points, [side.results for side in self.sides])

    def _noise(self, point: Point, twin: torch.Tensor) -> torch.Tensor:
        """A twin that overflowed says nothing, and must not excuse the device."""
        if twin.shape != point.exact.shape or not point.is_float or not point.steady.any():
            return self.floor
        noise = point.distance(twin.float()).nan_to_num(posinf=self.epsilon)
        return noise.clamp(min=noise[point.steady].median()).hypot(self.floor)

    def commit(self, stage: int, view: View, is_grafted: bool) -> None:
        """`is_grafted` says that the device's own values leave the stage."""
        for side, results in zip(self.sides, view.results):
            side.committed[stage] = results.get(stage)
        own = [point.steady for point in view.points.values() if point.stage == stage]
        self.steady = torch.ones_like(self.steady) if is_grafted or not own else own[-1]


class _Side:
    def __init__(self, model: Any, tokens: list[int], undo: ExitStack) -> None:
        self.model, self.ids = model, torch.tensor([tokens], device=model.device)
        self.config = getattr(model.config, "text_config", None) or model.config
        modules = dict(model.named_modules())
        lists = (name for name, it in modules.items() if isinstance(it, torch.nn.ModuleList))
        path = max(lists, key=lambda name: sum(it.numel() for it in modules[name].parameters()))
        self.names = [f"{path}.{index}" for index in range(len(modules[path]))]
        self.head = next(
            (k for k, it in modules.items() if it is model.get_output_embeddings()), ""
        )
        self.committed: dict[int, Any] = {}
        for name, module in modules.items():
            if name and computes(module):
                before, after = partial(self._before, name), partial(self._after, name)
                undo.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
                undo.callback(module.register_forward_hook(after).remove)
        # This is outside every hook, so a layer that is skipped converts no weights either.
        for index, layer in enumerate(modules[path]):
            layer._call_impl = partial(self._layer, index, layer._call_impl)
            undo.callback(delattr, layer, "_call_impl")

    def run(self, first: int, last: int, grafts: Mapping[str, Cut]) -> dict[str, tuple[Any, ...]]:
        self.first, self.last, self.grafts, self.stage = first, last, grafts, 0
        self.records: dict[str, tuple[Any, ...]] = {}
        self.results: dict[int, Any] = {}
        self.seen: Counter[str] = Counter()
        self.routers = Routers(self.ids.shape[1], self.config)
        with ExitStack() as self.restore, suppress(_Stop), self.routers:
            mask = torch.ones_like(self.ids)
            result = self.model(input_ids=self.ids, attention_mask=mask, use_cache=False)
            self._note("", False, [(LOGITS, result.logits)])
        return self.records

    def _layer(self, index: int, call: Any, *args: Any, **kwargs: Any) -> Any:
        self.stage = index
        if index > self.last:
            raise _Stop
        if index < self.first:
            result = _copy(self.committed[index])
        else:
            result = call(*args, **kwargs)
            self.results[index] = _copy(result)
        self.stage = index + 1
        if self.stage > self.last:
            raise _Stop
        return result

    def _before(self, module: str, _: Any, args: Any, kwargs: Any) -> None:
        self._note(module, True, inputs_of(module, args, kwargs))

    def _after(self, module: str, _: Any, __: Any, result: Any) -> None:
        self._note(module, False, outputs_of(module, result))

    def _note(self, module: str, is_input: bool, tensors: Iterable[tuple[str, Any]]) -> None:
        for name, tensor in tensors:
            name, own = numbered(name, self.seen), _by_position(tensor, self.ids.shape[1])
            if own is None or (self.stage < self.first and name not in self.grafts):
                continue
            grafted = values = own.to("cpu", copy=True).flatten(1)
            cut = self.grafts.get(name)
            if cut is not None and len(cut.columns) == values.shape[1]:
                grafted = values.index_put((cut.shown.positions,), cut.values().to(values.dtype))
                # In place, since the caller may hold the tensor too, as with the residual stream.
                own.copy_(grafted.view(own.shape))
                self.restore.callback(own.copy_, values.view(own.shape))
            if self.stage >= self.first:
                routers = len(self.routers.choices)
                self.records[name] = module, is_input, self.stage, routers, values, grafted


def computes(module: Any) -> bool:
    return not isinstance(module, (torch.nn.Dropout, torch.nn.Identity))


def _by_position(tensor: torch.Tensor, length: int) -> torch.Tensor | None:
    """A view whose first dimension is the position."""
    own = tensor[0] if tensor.dim() > 2 and len(tensor) == 1 else tensor
    if own.dim() == 3 and len(own) != length:
        own = own.transpose(0, 1)
    return own if len(own) == length and 0 not in own.stride()[:1] else None


def _copy(result: Any) -> Any:
    return tree_map(lambda it: it.clone() if isinstance(it, torch.Tensor) else it, result)
