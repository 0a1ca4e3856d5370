"""Runs the `logitdiff` command, which does all the judging."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from importlib import metadata
from typing import IO, Any, Callable, Iterable, Mapping, Sequence

from . import arrays
from .errors import EngineError, Error, Inconclusive, InputError

ERRORS = {2: InputError, 3: EngineError, 4: Inconclusive}
SECONDS_TO_STOP = 30


def find() -> str:
    """The binary that was installed with this package, even where its folder is not on PATH."""
    if os.environ.get("LOGITDIFF_BIN"):
        return os.environ["LOGITDIFF_BIN"]
    for distribution in metadata.distributions(name="logitdiff"):
        for file in distribution.files or []:
            if file.name == "logitdiff" and os.path.isfile(str(file.locate())):
                return str(file.locate())
    return shutil.which("logitdiff") or "logitdiff"


def flags(keywords: Mapping[str, Any]) -> list[str]:
    """`top_k=5` is `--top-k=5`, a list is joined with commas, and True is the bare flag."""
    words = []
    for name, value in keywords.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            text = arrays.dtype_name(value) if name == "dtype" else _text(value)
            words.append(f"{flag}={text}")
    return words


def _text(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)


def call(
    arguments: Sequence[str],
    *,
    quiet: bool = True,
    meanwhile: Callable[[subprocess.Popen[bytes]], None] | None = None,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> subprocess.CompletedProcess[str]:
    """Runs the command to its end. `meanwhile` runs on this thread once it has started."""
    # A file, since a pipe would fill while this thread is busy.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                [find(), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env={**os.environ, **(env or {})},
                pass_fds=pass_fds,
            )
        except OSError as error:
            message = f"cannot run the logitdiff command: {error}"
            raise Error(message, "install the wheel, or set LOGITDIFF_BIN to its path") from None
        lines: list[str] = []
        reader = threading.Thread(target=_read, args=(process.stderr, lines, quiet), daemon=True)
        reader.start()
        try:
            if meanwhile:
                meanwhile(process)
            process.wait()
        finally:
            _stop(process)
        reader.join()
        output.seek(0)
        printed = output.read().decode(errors="replace")
        return subprocess.CompletedProcess(arguments, process.returncode, printed, "".join(lines))


def _read(stream: IO[bytes], lines: list[str], quiet: bool) -> None:
    with stream:
        for raw in stream:
            lines.append(raw.decode(errors="replace"))
            # An error is raised, not printed.
            quiet = quiet or lines[-1].startswith("error: ")
            if not quiet:
                print(lines[-1], end="", file=sys.stderr)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """As Ctrl-C would, so that the command leaves no partial file."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def document(result: subprocess.CompletedProcess[str]) -> dict[str, Any]:
    """The report that a command printed with `--json`. Raises what it said instead of one."""
    printed = json.loads(result.stdout) if result.stdout and result.returncode in range(5) else {}
    if "verdict" in printed and result.returncode != 2:
        return printed
    if result.returncode == 130:
        raise KeyboardInterrupt
    if result.returncode not in ERRORS:
        raise Error(f"the logitdiff command ended with {result.returncode}:\n{result.stderr}")
    error = printed.get("error")
    if error is None:
        said = re.split(r"^error: ", result.stderr, flags=re.MULTILINE)[-1]
        message, _, help = said.partition("\nUsage: ")[0].partition("\n  help: ")
        error = {"message": message, "help": help}
    message, help = (_as_keywords(error.get(key) or "") for key in ("message", "help"))
    raise ERRORS[result.returncode](message, help or None)


def _as_keywords(text: str) -> str:
    """Spells the flags in a message as the caller would write them."""

    def spell(found: re.Match[str]) -> str:
        return found[0] if found[1] is None else found[1].replace("-", "_") + "="

    # A whole command, between backticks, stays a command.
    return re.sub(r"`logitdiff [^`]*`|(?<![^\s'`(])--([a-z][a-z-]*)", spell, text).strip()
