"""The loop that answers the harness's requests with an engine."""

from __future__ import annotations

import faulthandler
import json
import os
import queue
import re
import signal
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any, Callable, Iterator, NoReturn

from .engine import (
    Admission,
    Description,
    Engine,
    Failure,
    Feed,
    Output,
    Reporter,
    Sampling,
    Session,
    Setup,
    Shape,
)
from .wire import PROTOCOL, Channel, encode

SECONDS_BETWEEN_HEARTBEATS = 0.5
OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|can(no|')t allocate memory|not enough memory|bad_alloc"
    r"|failed to allocate|resource_exhausted",
    re.IGNORECASE,
)


def serve(make_engine: Callable[[Setup, Reporter], Engine]) -> NoReturn:
    """Serves one session with an `Engine` subclass, then exits the process."""
    server = _Server(Channel(), make_engine)
    # The log then shows where a crash in C happened, or where a hang was when it was stopped.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    requests: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_read, args=(server.channel, requests), daemon=True).start()
    try:
        while server.answer(json.loads(requests.get())):
            pass
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        failure = _classify(error, server.current_phase)
        server.channel.send(
            "failure", kind=failure.kind, message=str(failure), remedy=failure.remedy
        )
        requests.get()
        sys.exit(1)
    sys.exit(0)


def _read(channel: Channel, requests: queue.Queue[bytes]) -> None:
    for line in channel.requests:
        requests.put(line)
        if json.loads(line).get("type") == "close":
            return
    # The harness is gone. Its signals do not cross ssh or a container, so stop even mid-compile.
    if os.getsid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _classify(error: Exception, phase: str) -> Failure:
    if isinstance(error, Failure):
        return error
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(message):
        return Failure("out-of-memory", message)
    if isinstance(error, ImportError):
        return Failure("missing", message, f"install it for {sys.executable}, or use --python")
    return Failure("compile" if phase == "compile" else "crash", message)


def _build(cls: Any, values: dict[str, Any]) -> Any:
    """Ignores unknown keys, which a later harness may add."""
    return cls(**{field.name: values[field.name] for field in fields(cls)})


class _Server:
    engine: Engine
    session: Session

    def __init__(self, channel: Channel, make_engine: Callable[[Setup, Reporter], Engine]) -> None:
        self.channel = channel
        self.make_engine = make_engine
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
        )

    def answer(self, request: dict[str, Any]) -> bool:
        """False once the harness has asked the worker to exit."""
        kind = request["type"]
        self.current_phase, self.phase_message = "run", ""
        if kind == "start":
            self._enter("run", "")
            self.engine = self.make_engine(_build(Setup, request), self)
            self.describe(self.engine.describe())
            self.channel.send("started", protocol=PROTOCOL)
        elif kind == "open":
            self.session = self.engine.open(_build(Shape, request))
            self.channel.send("opened", capabilities=asdict(self.session.capabilities()))
        elif kind == "admit":
            rows = [
                _build(Admission, {**row, "sampling": _build(Sampling, row["sampling"])})
                for row in request["rows"]
            ]
            self._send_outputs(self.session.admit(rows))
        elif kind == "step":
            self._send_outputs(self.session.step([_build(Feed, f) for f in request["feeds"]]))
        elif kind == "release":
            self.channel.send("released", texts=self.session.release(request["slots"]))
        elif kind != "close":
            raise Failure("protocol", f"unknown request {kind!r}")
        return kind != "close"

    def _send_outputs(self, outputs: list[Output]) -> None:
        rows, payload = [], []
        for output in outputs:
            row: dict[str, Any] = {"ended": bool(output.ended)}
            if output.token is not None:
                row["token"] = int(output.token)
            if output.ids is not None:
                row["ids"] = [int(token) for token in output.ids]
            if output.padding is not None:
                row["padding"] = {key: int(n) for key, n in asdict(output.padding).items()}
            for name in ("logits", "hidden_states"):
                if getattr(output, name) is not None:
                    row[name], data = encode(getattr(output, name))
                    payload.append(data)
            rows.append(row)
        self.channel.send("outputs", payload, rows=rows)
