"""Answers the harness's requests with an engine."""

from __future__ import annotations

import json
import re
import sys
import time
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any, Iterable, Iterator

from .adapt import MakeLoader
from .engine import (
    Admission,
    Description,
    Engine,
    Failure,
    Feed,
    Loader,
    Output,
    Sampling,
    Serving,
    Setup,
    Shape,
)
from .showing import Showing
from .taps import Recorder
from .wire import PROTOCOL, Channel

SECONDS_BETWEEN_HEARTBEATS = 0.5
OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|can(no|')t allocate memory|not enough memory|bad_alloc"
    r"|failed to allocate|resource_exhausted|nrt_resource|ncc_eoom",
    re.IGNORECASE,
)


class Server:
    """Sessions, each from a `start` on. It is also its loader's `Reporter`."""

    loader: Loader
    engine: Engine

    def __init__(self, channel: Channel, make_loader: MakeLoader) -> None:
        self.channel = channel
        self.make_loader = make_loader
        self.lengths: dict[int, int] = {}
        """The tokens in each live slot."""
        self.unanswered: list[dict[str, Any]] = []
        """The request that ended a library's own loop."""
        self.showing = Showing(None, 1)
        self.current_phase = "run"
        self.phase_message = ""
        self.last_heartbeat = time.monotonic()

    @contextmanager
    def phase(self, name: str, message: str) -> Iterator[None]:
        outer = self.current_phase, self.phase_message
        self._enter(name, message)
        # An exception leaves the phase set, so that the failure is put down to it.
        yield
        self._enter(*outer)

    def _enter(self, name: str, message: str) -> None:
        self.current_phase, self.phase_message = name, message
        self.channel.send("phase", phase=name, message=message)

    def heartbeat(self) -> None:
        if time.monotonic() - self.last_heartbeat > SECONDS_BETWEEN_HEARTBEATS:
            self.last_heartbeat = time.monotonic()
            self.channel.send("phase", phase=self.current_phase)

    def note(self, message: str) -> None:
        self.channel.send("note", message=message)

    def describe(self, description: Description) -> None:
        self.channel.send(
            "description",
            versions={key: str(value) for key, value in description.versions.items()},
            facts={key: str(value) for key, value in description.facts.items()},
            details=description.details,
            not_checked=description.not_checked,
            **({"numerics": description.numerics} if description.numerics else {}),
        )

    def serve(self, lines: Iterable[bytes]) -> None:
        """Until the harness closes the session."""
        self.requests = map(json.loads, lines)
        for request in self.requests:
            self._answer(request)
            while self.unanswered:
                self._answer(request := self.unanswered.pop())
            if request["type"] == "close":
                return

    def _answer(self, request: dict[str, Any]) -> None:
        kind = request["type"]
        self.current_phase, self.phase_message = "run", ""
        if kind == "start":
            self._enter("run", "")
            self.lengths.clear()
            self.loader = self.make_loader(_build(Setup, request), self)
            self.describe(self.loader.describe())
            self.channel.send("started", protocol=PROTOCOL)
            self.loader.warm_up()
        elif kind == "open":
            self._open(_build(Shape, request))
        elif kind == "admit":
            self._prefill(request["rows"])
        elif kind == "step":
            feeds = self._feeds(request)
            self._send("decode", self.engine.decode(feeds), len(feeds))
        elif kind == "score" and hasattr(self.engine, "score"):
            self.channel.send_scores(*self.engine.score(request))
        elif kind == "release":
            self.channel.send("released", texts=self.release(request["slots"]))
        elif kind == "unload":
            vars(self).pop("engine", None)
            self.showing = Showing(None, 1)
            self.loader.unload()
            self.channel.send("released")
        elif kind != "close":
            raise Failure("protocol", f"unknown request {kind!r}")

    def fail(self, error: Exception) -> None:
        """Replies with `error`, which ends the session."""
        failure = _classify(error, self.current_phase)
        self.channel.send("failure", kind=failure.kind, message=str(failure), remedy=failure.remedy)

    def release(self, slots: list[int]) -> list[str | None] | None:
        self.showing.release(slots)
        for slot in slots:
            del self.lengths[slot]
        texts = self.engine.release(slots)
        # A one-line `release` may well return something else, such as the caches that it popped.
        if isinstance(texts, (list, tuple)) and any(isinstance(text, str) for text in texts):
            return list(texts)
        return None

    def _open(self, shape: Shape) -> None:
        self.engine = self.loader.load(shape)
        with self.phase("load", ""):
            self.engine.prepare(shape)
        self.describe(self.engine.describe())
        module, claims = getattr(self.engine, "module", None), asdict(self.engine.capabilities())
        self.showing = Showing(module, shape.batch)
        Recorder.was_tapped = self.has_declared_taps = False
        # Whether the engine calls `tap` shows only once it runs.
        claims["tensors"] |= module is not None or shape.hidden_states
        self.channel.send("opened", capabilities=claims)

    def _prefill(self, requested: list[dict[str, Any]]) -> None:
        rows = [_build(Admission, row) for row in requested]
        self.lengths.update((row.slot, len(row.prompt)) for row in rows)
        self.showing.admit(rows)

        def turn(outputs: Iterable[Any]) -> list[Feed] | None:
            self._send("run_whole", outputs, len(rows))
            request = next(self.requests, {"type": "close"})
            if request["type"] == "step":
                return self._feeds(request)
            self.unanswered.append(request)
            return None

        if not self.engine.run_whole(rows, turn):
            self._send("prefill", self.engine.prefill(rows), len(rows))

    def _send(self, method: str, given: Any, rows: int) -> None:
        outputs = _outputs(method, given, rows)
        self.showing.attach(outputs)
        if Recorder.was_tapped and not self.has_declared_taps:
            self.has_declared_taps = True
            self.channel.send("description", shows=["tensors"])
        self.channel.send_outputs(outputs)

    def _feeds(self, request: dict[str, Any]) -> list[Feed]:
        feeds = [Feed(it["slot"], it["token"], self.lengths[it["slot"]]) for it in request["feeds"]]
        self.lengths.update((feed.slot, feed.position + 1) for feed in feeds)
        self.showing.step(feeds)
        return feeds


def _outputs(method: str, given: Any, rows: int) -> list[Output]:
    entries = [] if given is None else list(given)
    if len(entries) != rows:
        raise Failure(
            "protocol",
            f"the engine's `{method}` was given {rows} rows, and returned {len(entries)}",
            "return one entry of logits for each row, in the order given, and none for idle slots",
        )
    return [entry if isinstance(entry, Output) else Output(entry) for entry in entries]


def _classify(error: Exception, phase: str) -> Failure:
    if isinstance(error, Failure):
        return error
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(message):
        return Failure("out-of-memory", message)
    if isinstance(error, ImportError):
        return Failure("missing", message, f"install it for {sys.executable}")
    return Failure("compile" if phase == "compile" else "crash", message)


def _build(cls: Any, values: dict[str, Any]) -> Any:
    """Ignores unknown keys, which a later harness may add."""
    known = {field.name: values[field.name] for field in fields(cls) if field.name in values}
    inner = {"sampling": Sampling, "serving": Serving}
    return cls(**{key: _build(inner[key], it) if key in inner else it for key, it in known.items()})
