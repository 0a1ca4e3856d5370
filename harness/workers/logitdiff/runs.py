"""Where the runs of this process are saved, and who is told of them."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import shutil
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator

from .errors import InputError
from .report import Report


@dataclass
class Scope:
    """The pytest plugin sets one for each test."""

    parent: Path = Path("logitdiff-runs")
    name: str | None = None
    command: str | None = None
    reports: list[Report] = field(default_factory=list)


scope: Scope | None = None


@contextmanager
def folder(out: str | os.PathLike[str] | None, command: str) -> Iterator[Path]:
    """`out`, or else a new folder, which is removed again if no run was saved in it."""
    try:
        path = _new_folder(command) if out is None else Path(out)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the run's folder: {error}", "choose one with out=") from None
    try:
        yield path.absolute()
    except BaseException:
        if out is None and not any((path / name).exists() for name in ("run.json", "suite.json")):
            shutil.rmtree(path, ignore_errors=True)
        raise


def _new_folder(command: str) -> Path:
    own = scope or Scope()
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", own.name or command).strip("-")[:80]
    stem = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{name}"
    own.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = own.parent / (stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def environment(function: str) -> dict[str, str]:
    """Tells the command what repeats the run, since its own arguments would not."""
    main = sys.modules["__main__"]
    if scope and scope.command:
        command = scope.command
    elif hasattr(main, "__file__") and "ipykernel" not in sys.modules:
        module = getattr(main.__spec__, "name", None)
        program = ["-m", module] if module else sys.argv[:1]
        command = shlex.join(["python", *program, *sys.argv[1:]])
    else:
        command = f"logitdiff.{function}(...)"
    return {"LOGITDIFF_REPEAT": command}


def keep(report: Report) -> Report:
    if scope is not None:
        scope.reports.append(report)
    return report
