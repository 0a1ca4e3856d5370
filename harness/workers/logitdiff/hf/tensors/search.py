"""Follows the device through the reference, a stage at a time.

Wherever the device holds a point's values, they are grafted into the reference, so that each module
reads the device's own input. A point with no match is either wrong or not shown. It is called wrong
only if grafting some tensor of the device there makes a later point match that did not.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Iterable, Iterator

import torch

from ...taps import INPUT
from .shown import Cut, Index, Shown, Trace, short, template
from .stages import Point, Stages, View

# A module is wrong above so many times the twin's error.
LIMIT = 3.0
# A graft must shrink a later point's error by this factor, besides bringing it under the limit.
HEALING = 1.5
# The cosine from which a tensor is tried for a point even though the layer's output is right.
ALIKE = 0.9
# The tensors that are tried for a point for being most like it, and for being computed next.
MOST_ALIKE = 2
NEXT_IN_ORDER = 5
MOST_ROUNDS = 6
# A model that mixes kinds of layer has used each kind within so many.
LAYER_PATTERN = 8


@dataclass
class Stage:
    """What was found in one stage."""

    index: int
    view: View
    cuts: dict[str, Cut]
    """The device's values of each point that it was seen to hold, right or wrong."""
    wrong: list[Point]
    is_followed: bool
    """With those values in place, the reference goes on as the device does."""


class Search:
    def __init__(self, stages: Stages, trace: Trace, vocabulary: int) -> None:
        self.stages, self.trace = stages, trace
        self.inner = [it for it in trace.tensors if it.width < vocabulary]
        self.wide = [it for it in trace.tensors if it.width >= vocabulary]
        # A small model's vocabulary may be narrower than its MLP.
        self.inner += [it for it in self.wide if it.width <= 8 * _widest(self.inner)]
        self.inner.sort(key=lambda it: it.order)
        self.indexes = Index.of(self.inner)
        self.grafts: dict[str, Cut] = {}
        self.confirmed: set[str] = set()
        self.refused: set[str] = set()
        """Points that matched only under the noise of earlier ones."""
        self.remembered: set[tuple[str, str]] = set()
        """The names, without their layers, of each wrong point and its tensor."""

    def begins_alike(self) -> bool:
        """Whether the tensors are those of these tokens, at these positions."""
        return bool(self._matches(self.stages.view(0, 0, {}).points.values()))

    def run(self, heartbeat: Callable[[], None]) -> Iterator[Stage]:
        self._heal_shared()
        is_anchored = True
        for index in range(self.stages.count):
            heartbeat()
            view, is_followed = self._settle(index)
            while (is_anchored or is_followed) and self._heal(index, view, is_followed):
                heartbeat()
                view, is_followed = self._settle(index)
            own = [point for point in view.points.values() if point.stage == index]
            cuts = {it.name: self.grafts[it.name] for it in own if it.name in self.grafts}
            wrong = [it for it in own if it.name in cuts and it.ratio(cuts[it.name]) > LIMIT]
            wrong = [it for it in wrong if it.name in self.confirmed]
            self.stages.commit(index, view, view.origin(own[-1]).name in cuts)
            is_anchored = is_followed
            yield Stage(index, view, cuts, wrong, is_followed)

    def _heal_shared(self) -> None:
        """What precedes the layers, such as rotary angles, may first be read by a later one."""
        trials: dict[str, dict[str, Cut]] = {}
        for point in self.stages.view(0, 0, {}).points.values():
            if point.module == self.stages.layers[0]:
                break
            for cut in self._namesake(point) if not point.same_as else ():
                if LIMIT < point.ratio(cut) < torch.inf:
                    trials.setdefault(point.module, {})[point.name] = cut
        last = min(LAYER_PATTERN, self.stages.count - 1)
        for trial in trials.values():
            before, after = (self.stages.view(0, last, {**self.grafts, **it}) for it in ({}, trial))
            if self._heals(before, after, trial):
                self.grafts.update(trial)
                self.confirmed.update(trial)

    def _settle(self, index: int) -> tuple[View, bool]:
        """Grafts every match in the stage, and says whether what leaves the stage is right."""
        for rounds_left in reversed(range(MOST_ROUNDS)):
            view = self.stages.view(index, index, self.grafts)
            points = list(view.points.values())
            unconfirmed = (it for it in points if it.name not in self.confirmed)
            stale = {it.name for it in unconfirmed if self._ratio(it, self.grafts) > LIMIT}
            stale &= set(self.grafts)
            found = self._matches(it for it in points if it.name not in self.refused)
            if not (found or stale) or not rounds_left:
                break
            self.refused |= stale
            self.grafts = {k: it for k, it in {**self.grafts, **found}.items() if k not in stale}
        if index + 1 == self.stages.count:
            return view, any(it.is_logits and it.name in self.grafts for it in points)
        if view.origin(points[-1]).name in self.grafts:
            return view, True
        view = self.stages.view(index, index + 1, self.grafts)
        return view, bool(self._matches(it for it in view.points.values() if it.stage > index))

    def _ratio(self, point: Point, cuts: dict[str, Cut]) -> float:
        return point.ratio(cuts[point.name]) if point.name in cuts else torch.inf

    def _matches(self, points: Iterable[Point], grafts: Iterable[str] = ()) -> dict[str, Cut]:
        """For points that have no graft yet."""
        taken, found = {*self.grafts, *grafts}, {}
        wanted = [it for it in points if it.is_float and not it.same_as and it.name not in taken]

        def note(point: Point, cuts: Iterable[Cut]) -> None:
            if cut := next((it for it in cuts if point.ratio(it) <= LIMIT), None):
                found[point.name] = cut

        for point in wanted:
            note(point, self.logits_like(point) if point.is_logits else self._namesake(point))
        for index in self.indexes:
            if left := [it for it in wanted if it.name not in found and not it.is_logits]:
                for point, cuts in zip(left, index.cuts([it.exact for it in left])):
                    note(point, cuts)
        return found

    def logits_like(self, point: Point) -> list[Cut]:
        columns = torch.arange(point.exact.shape[1])
        return [Cut(shown, columns) for shown in self.wide if shown.width >= len(columns)]

    def _namesake(self, point: Point) -> list[Cut]:
        """A shared name is only the first guess: engines use one name for different values."""
        shown, width = self.trace.by_name.get(short(point.name)), point.exact.shape[1]
        return [Cut(shown, torch.arange(width))] if shown and shown.width == width else []

    def _heal(self, index: int, view: View, is_followed: bool) -> bool:
        """Confirms the earliest wrong point that can be."""
        last = max(point.stage for point in view.points.values())
        for trial in self._trials(index, view, is_followed):
            after = self.stages.view(index, last, {**self.grafts, **trial})
            if self._heals(view, after, trial):
                self.grafts.update(trial)
                self.confirmed.update(trial)
                self.refused.clear()
                for name, cut in trial.items():
                    self.remembered.add((template(name), template(cut.shown.names[0])))
                return True
        return False

    def _heals(self, before: View, after: View, trial: dict[str, Cut]) -> bool:
        names = list(after.points)
        start = min((names.index(name) for name in trial if name in names), default=len(names))
        later = [
            after.points[it] for it in names[start:] if it in before.points and it not in trial
        ]
        for point in later:
            was_right = self._ratio(before.points[point.name], self.grafts) <= LIMIT
            if was_right and self._ratio(point, self.grafts) > LIMIT:
                return False
        known = {**self._matches(later, trial), **self.grafts}
        for point in (it for it in later if it.name in known):
            cut = known[point.name]
            # A point that merely passes the graft on proves nothing. Nor does an activation
            # function, which turns any layer's input into that layer's output.
            if point.module in self.stages.weightless and not point.is_input:
                continue
            if not any(_overlap(cut, it) for it in trial.values()):
                now, then = point.ratio(cut), before.points[point.name].ratio(cut)
                if now <= LIMIT < then and HEALING * now < then:
                    return True
        return False

    def _trials(self, index: int, view: View, is_followed: bool) -> Iterator[dict[str, Cut]]:
        """Earlier points first, after what healed another layer and the rest of a fused tensor."""
        points, cursors, cursor = [], {}, 0
        for point in (it for it in view.points.values() if it.stage == index and not it.is_logits):
            origin = view.origin(point).name
            if point.name in self.grafts:
                cursor = self.grafts[point.name].shown.order
            elif origin == point.name or origin in self.grafts:
                points.append(point)
                cursors[point.name] = cursor
        # A graft can heal only what follows it and has no match yet.
        places = {name: place for place, name in enumerate(view.points)}
        own = (it for it in view.points.values() if it.is_float and not it.same_as)
        end = max(
            (places[it.name] for it in own if self._ratio(it, self.grafts) > LIMIT), default=0
        )
        points = [it for it in points if places[it.name] < end]
        candidates = {it.name: self._candidates(it, cursors[it.name], is_followed) for it in points}
        siblings: dict[str, list[Point]] = {}
        by_input: dict[str, set[Shown]] = {}
        fused: dict[str, set[Shown]] = {}
        for point in view.points.values():
            if not (point.is_input or point.same_as) and (inputs := view.inputs(point.module)):
                fused[point.name] = by_input.setdefault(inputs[0].name, set())
                if point.name in self.grafts:
                    fused[point.name].add(self.grafts[point.name].shown)
                elif point in points:
                    siblings.setdefault(point.module, []).append(point)
                    siblings.setdefault(inputs[0].name + INPUT, []).append(point)
        for point in points:
            for cut in candidates[point.name]:
                names = template(point.name), template(cut.shown.names[0])
                is_rest = cut.shown in fused.get(point.name, ()) and cut.is_part
                if is_rest or names in self.remembered:
                    yield {point.name: cut}
        for point in points:
            yield from ({point.name: cut} for cut in candidates[point.name] if point.is_float)
            for group in siblings.values():
                if len(group) > 1 and group[-1] is point and not is_followed:
                    yield from self._together(group, cursors[group[0].name])

    def _together(self, group: list[Point], cursor: int) -> Iterator[dict[str, Cut]]:
        """Outputs that are wrong alike, as queries and keys often are, heal only together."""
        trial: dict[str, Cut] = {}
        for point in group:
            free = self._free([*self.grafts.values(), *trial.values()])
            unclaimed = (cut for it in self._after(cursor) for cut in _fits(point, it, free(it)))
            if cut := next(iter(self._namesake(point)), None) or next(unclaimed, None):
                trial[point.name] = cut
        if len(trial) > 1:
            yield trial

    def _after(self, cursor: int) -> list[Shown]:
        return [it for it in self.inner if it.order >= cursor]

    def _free(self, cuts: Iterable[Cut]) -> Callable[[Shown], torch.Tensor]:
        claims: dict[Shown, list[torch.Tensor]] = {}
        for cut in cuts:
            claims.setdefault(cut.shown, []).append(cut.columns)

        def free(shown: Shown) -> torch.Tensor:
            is_free = torch.ones(shown.width, dtype=torch.bool)
            is_free[torch.cat(claims.get(shown, [torch.arange(0)]))] = False
            return is_free.nonzero()[:, 0]

        return free

    def _candidates(self, point: Point, cursor: int, is_followed: bool) -> list[Cut]:
        """Tensors that may be the device's own, wrong values of `point`."""
        free, width = self._free(self.grafts.values()), point.exact.shape[1]
        # The running order is lost in some dumps, so tensors before the cursor count too.
        reach = 2 * len(self.inner) // self.stages.count + NEXT_IN_ORDER
        near = [it for it in self.inner if abs(it.order - cursor) <= reach]
        # Between a module and its caller, the output is the module's only if it was shown as one.
        if point.same_as and not point.is_input:
            near = [it for it in near if INPUT not in it.names[0]]
        unclaimed = [cut for it in near for cut in _fits(point, it, free(it))]
        scored = sorted(((_cosine(point, it), n) for n, it in enumerate(unclaimed)), reverse=True)
        floor = ALIKE if is_followed else -1.0
        count = 1 if is_followed or point.same_as else MOST_ALIKE
        cuts = self._namesake(point) + [unclaimed[n] for it, n in scored[:count] if it >= floor]
        if not is_followed:
            count = 2 if point.same_as else NEXT_IN_ORDER
            cuts += [it for it in unclaimed if it.shown.order >= cursor][:count]
            # A module that does nothing gives back a tensor that is claimed already.
            same = [it for it in near if it.width == width and cursor - 2 <= it.order <= cursor]
            cuts += [Cut(it, torch.arange(width)) for it in same if not len(free(it))]
        distinct = {(it.shown, int(it.columns[0]), int(it.columns[-1])): it for it in cuts}
        finite = (it for it in distinct.values() if it.values().isfinite().all())
        return [it for it in finite if point.ratio(it) > LIMIT]


def _widest(tensors: list[Shown]) -> int:
    return max((it.width for it in tensors), default=1 << 30)


def _fits(point: Point, shown: Shown, free: torch.Tensor) -> list[Cut]:
    """What the right parts of a fused tensor leave over, from either end and without padding."""
    width = point.exact.shape[1]
    if len(free) <= width:
        return [Cut(shown, free)] if len(free) == width else []
    filled = free[(shown.values[:, free] != 0).any(0)]
    if len(filled) == width:
        return [Cut(shown, filled)]
    # A tensor of which nothing matched is fused only if the point fills a fair part of it.
    return [Cut(shown, free[:width]), Cut(shown, free[-width:])] if len(free) <= 12 * width else []


def _cosine(point: Point, cut: Cut) -> float:
    cosines = torch.cosine_similarity(point.exact[cut.shown.positions], cut.values(), dim=1)
    return float(cosines.nan_to_num().mean())


def _overlap(one: Cut, other: Cut) -> bool:
    return one.shown is other.shown and bool(torch.isin(one.columns, other.columns).any())
