"""`run`: checks an engine that lives in the caller's process."""

from __future__ import annotations

import array
import json
import os
import select
import shlex
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Iterator

from . import adapt, binary, relay, runs
from .capture import model_name
from .engine import Description
from .errors import EngineError, InputError
from .report import Report
from .server import Server
from .wire import Channel

SECONDS_BETWEEN_POLLS = 0.05
# The command cannot stop code in this process, and a breakpoint is no hang.
NO_TIMEOUT = 365 * 24 * 3600
# The flags of `run` that `layers` takes too and no saved run holds, besides the reference's.
LAYERS_FLAGS = ("adapter", "goldens", "max_memory", "trust_remote_code")


def run(
    engine: Any,
    scenario: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    prompts: Any = None,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    layers: bool = True,
    **flags: Any,
) -> Report:
    """Drives `engine` at every batch size of a scenario, on this thread, and judges it.

    Args:
        engine: An `Engine`, a transformers model, or a function that makes one from a `Setup`.
        scenario: A built-in scenario or a TOML file, by default `quick`.
        model: The Hub id or the folder of the weights that the engine should be running. It may
            be left out for a transformers model, or where `scenario` names it.
        prompts: A list of texts or of token ids, or a file, in place of the scenario's.
        out: The run's folder, by default a new one under logitdiff-runs.
        quiet: Prints no progress.
        layers: After a failure, runs the wrong rows again to name the module at fault, if the
            engine is a transformers model, has a `module` or calls `tap`.
        flags: Any flag of `logitdiff run`, such as `batch=[1, 4]`, `steps=16` or `dtype="f16"`.

    Raises:
        InputError: The scenario, the model or the flags cannot be used.
        EngineError: The engine broke at some batch size. `report` has the others' results.
    """
    __tracebackhide__ = True
    sessions = _Sessions(engine)
    keywords = {"timeout": NO_TIMEOUT, **_about_model(engine, model, scenario), **flags}
    worker = shlex.join([sys.executable, "-I", "-S", relay.__file__])
    with runs.folder(out, "run") as folder, sessions.ours, sessions.theirs:
        keywords["prompts"] = _prompt_file(prompts, folder)
        command = ["run", "--backend=exec", f"--command={worker}", f"--out={folder}", "--json"]
        command += [*binary.flags(keywords), "--", os.fspath(scenario or "quick")]
        inherited = sessions.theirs.fileno()
        env = {relay.VARIABLE: str(inherited), **runs.environment("run")}

        def call(arguments: list[str]) -> subprocess.CompletedProcess[str]:
            return binary.call(
                arguments, quiet=quiet, meanwhile=sessions.serve, env=env, pass_fds=[inherited]
            )

        report = Report(folder, binary.document(call(command)))
        if layers and _can_be_located(report):
            report = _located(report, keywords, call, quiet)
        runs.keep(report)
    if report.errors:
        cause = sessions.errors[0] if sessions.errors else None
        raise EngineError(str(report), report=report) from cause
    return report


def _can_be_located(report: Report) -> bool:
    """A suite has no findings of its own, and coarse rounding lies in no one module."""
    is_shown = "tensors" in report.data.get("backend", {}).get("shows", ())
    new = [it for it in report.data.get("findings", ()) if not it["known"]]
    return is_shown and not report.errors and bool(new) and new[0]["cause"] != "rounding"


def _located(report: Report, keywords: dict[str, Any], call: Any, quiet: bool) -> Report:
    """Whatever goes wrong here, the verdict stands."""
    own = {key: it for key, it in keywords.items() if key in LAYERS_FLAGS or "reference" in key}
    own.setdefault("reference_python", sys.executable)
    result = call(["layers", *binary.flags(own), "--", str(report.folder)])
    if result.returncode == 130:
        raise KeyboardInterrupt
    if result.returncode in (2, 3) and not quiet:
        print(
            "No module is named:", result.stderr.rpartition("error: ")[2], end="", file=sys.stderr
        )
    return Report(report.folder, json.loads((report.folder / "report.json").read_bytes()))


def _about_model(engine: Any, model: Any, scenario: Any) -> dict[str, Any]:
    if not adapt.is_transformers_model(engine):
        return {} if model is None and scenario else {"model": model_name(model)}
    name = model_name(engine if model is None else model)
    is_from_hub = model is None and not os.path.isdir(name)
    revision = getattr(engine.config, "_commit_hash", None) if is_from_hub else None
    return {"model": name, "revision": revision, "dtype": engine.dtype}


def _prompt_file(prompts: Any, folder: Path) -> Any:
    if prompts is None or isinstance(prompts, (str, os.PathLike)):
        return prompts
    try:
        text = json.dumps(prompts, default=lambda tensor: tensor.tolist())
    except AttributeError:
        raise InputError("prompts is not a list", "give texts, or lists of token ids") from None
    path = folder / "given-prompts.json"
    path.write_text(text)
    return path


class _Sessions:
    """Answers for each relay that the command starts."""

    def __init__(self, engine: Any) -> None:
        self.make_loader = adapt.loader_of(engine)
        self.name = getattr(engine, "__name__", type(engine).__name__)
        self.ours, self.theirs = socket.socketpair()
        self.errors: list[Exception] = []

    def serve(self, command: subprocess.Popen[bytes]) -> None:
        for streams in self._relays(command):
            requests, replies, log, done = streams
            try:
                self._answer(requests, replies, log)
            finally:
                # The command may have stopped the relay already, which breaks these pipes.
                with suppress(BrokenPipeError):
                    os.write(done.fileno(), b".")
                for stream in streams:
                    with suppress(BrokenPipeError):
                        stream.close()

    def _relays(self, command: subprocess.Popen[bytes]) -> Iterator[list[Any]]:
        modes = ["rb", "wb", "wb", "wb"]
        poller = select.poll()
        poller.register(self.ours, select.POLLIN)
        while command.poll() is None:
            if poller.poll(SECONDS_BETWEEN_POLLS * 1000):
                descriptors = array.array("i")
                room = socket.CMSG_SPACE(len(modes) * descriptors.itemsize)
                ((_, _, data),) = self.ours.recvmsg(1, room)[1]
                descriptors.frombytes(data)
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                yield list(map(os.fdopen, descriptors, modes))

    def _answer(self, requests: BinaryIO, replies: BinaryIO, log: BinaryIO) -> None:
        server = Server(Channel(replies), self.make_loader)
        try:
            # By this fact, the report knows that no later command can start the engine.
            server.describe(Description(facts={"in_process": self.name}))
            server.serve(requests)
        except Exception as error:
            log.write(traceback.format_exc().encode(errors="replace"))
            log.flush()
            with suppress(BrokenPipeError):
                server.fail(error)
                # Only an error that could be sent is the engine's, and not that of the pipe.
                self.errors.append(error)
        finally:
            # The next batch size, or the next test, gets the same object. If it cannot release
            # what a failure left live, that failure is still the one to report.
            if server.lengths:
                with suppress(Exception):
                    server.release(sorted(server.lengths))
