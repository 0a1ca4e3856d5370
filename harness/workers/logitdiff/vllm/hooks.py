"""Hooks on the model of every rank, for the rows that ask for tensors."""

from __future__ import annotations

from collections import deque
from typing import Any

from ..showing import Layout, end_to_end, part_of
from ..taps import Named, Recorder, parameters_of


class Hooks:
    def __init__(self, engine: Any, scheduler: Any) -> None:
        self.engine = engine
        self.parameters: Named = []
        self.wanted: dict[str, list[tuple[list[Named], Layout]]] = {}
        """By request, each rank's pass of the steps since its last output."""
        self.awaited: deque[Any] = deque()
        """The steps that were scheduled under the hooks. With async scheduling, several run."""
        self.passes: deque[list[Named]] = deque()
        schedule = scheduler.schedule

        def noting(*arguments: Any, **named: Any) -> Any:
            scheduled = schedule(*arguments, **named)
            if self.wanted and scheduled.total_num_scheduled_tokens:
                self.awaited.append(scheduled)
            return scheduled

        scheduler.schedule = noting

    def follow(self, request: str) -> None:
        if not self.wanted:
            self.parameters = self.engine.collective_rpc(_attach)[0]
        self.wanted[request] = []

    def leave(self, request: str) -> None:
        if self.wanted.pop(request, None) is not None and not self.wanted:
            self.engine.collective_rpc(_detach)
            self.awaited.clear()
            self.passes.clear()

    def note_step(self, scheduled: Any, requests: list[str]) -> None:
        """`requests` are in the order in which their tokens lie in the batch."""
        if not self.awaited or self.awaited[0] is not scheduled:
            return
        self.awaited.popleft()
        self.passes.extend(map(list, zip(*self.engine.collective_rpc(_take))))
        ranks = self.passes.popleft() if self.passes else []
        layout = end_to_end({name: scheduled.num_scheduled_tokens[name] for name in requests})
        for name in self.wanted.keys() & layout.places.keys() if ranks else ():
            self.wanted[name].append((ranks, layout))

    def take(self, request: str, _length: int, is_first: bool) -> Named:
        """Each rank gives its own shard under the same name."""
        steps, self.wanted[request] = self.wanted[request], []
        layouts, by_rank = [it for _, it in steps], zip(*(ranks for ranks, _ in steps))
        tensors = [it for passes in by_rank for it in part_of(request, passes, layouts)]
        return tensors + (self.parameters if is_first and tensors else [])


def _attach(worker: Any) -> Named:
    """Runs on each rank, as the next two do."""
    worker.logitdiff_recorder = Recorder(worker.get_model())
    return parameters_of(worker.get_model())


def _take(worker: Any) -> list[Named]:
    return worker.logitdiff_recorder.take()


def _detach(worker: Any) -> None:
    worker.logitdiff_recorder.close()
