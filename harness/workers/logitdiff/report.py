"""A saved run's report."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from . import binary
from .errors import EngineError, Inconclusive, Mismatch

Verdict = Literal["pass", "fail", "error", "inconclusive"]
NOT_OK = {"fail": Mismatch, "error": EngineError, "inconclusive": Inconclusive}


@dataclass(frozen=True)
class FlaggedRow:
    """One sequence that went wrong."""

    batch: int
    slot: int
    """Its place in the batch."""
    prompt: str
    step: int
    """The first wrong output. Step 0 is the prefill's."""
    position: int
    symptom: str | None
    ratio: float | None
    """The error from `step` on, as a multiple of what rounding alone causes."""


@dataclass(frozen=True)
class Location:
    """Where in the model a fault lies, in the checkpoint's names. Each is None if not known."""

    summary: str
    layer: int | None
    module: str | None
    tensor: str | None
    config: str | None
    device_module: str | None
    """The engine's own name for the place."""


@dataclass(frozen=True)
class Finding:
    """One fault, with all the rows that it hit."""

    summary: str
    cause: str | None
    """A kind from `logitdiff faults`, where one was confirmed."""
    location: Location | None
    level: float | None = field(repr=False)
    """Its size, as a multiple of the error that rounding alone causes. None without logits."""
    evidence: list[str] = field(repr=False)
    advice: str | None = field(repr=False)
    known: str | None = field(repr=False)
    """The reason, where this is a listed known failure."""
    rows: list[FlaggedRow] = field(repr=False)
    data: dict[str, Any] = field(repr=False)
    """The finding as report.json has it, with every field."""

    def __str__(self) -> str:
        return f"{self.summary} ({self.cause})" if self.cause else self.summary


class Report:
    """What `check` and `run` return. It is true only on a pass, and a notebook shows its page."""

    def __init__(self, folder: str | os.PathLike[str], data: dict[str, Any]) -> None:
        self.folder = Path(folder).absolute()
        """The saved run, which every command of logitdiff takes."""
        self.data = data
        """The whole of report.json."""
        self._verdict_was_read = False

    @property
    def verdict(self) -> Verdict:
        self._verdict_was_read = True
        return self.data["verdict"]

    @property
    def findings(self) -> list[Finding]:
        """There are none where nothing was compared, so test `verdict`, or call `assert_ok`."""
        return [_finding(data) for data in self._listed("findings")]

    @property
    def errors(self) -> list[dict[str, Any]]:
        """The batch sizes at which the engine broke."""
        return self._listed("errors")

    @property
    def page(self) -> Path:
        return self.folder / "report.html"

    def assert_ok(self) -> None:
        """Raises `Mismatch`, `Inconclusive` or `EngineError`, unless the verdict is a pass."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise NOT_OK[self.verdict](str(self), report=self)

    def _listed(self, key: str) -> list[dict[str, Any]]:
        members = [run["report"] for run in self.data.get("runs", [])] or [self.data]
        return [item for member in members if member for item in member[key]]

    @cached_property
    def _text(self) -> str:
        shown = binary.call(["report", str(self.folder)], env={"NO_COLOR": "1"}).stdout
        return shown.rstrip() or "\n".join([repr(self), *map(str, self.findings)])

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        """As the command prints it."""
        return self._text

    def __repr__(self) -> str:
        return f"<Report {self.data['verdict']}: {self.data.get('summary', self.folder)}>"

    def _repr_html_(self) -> str:
        # A sandboxed frame keeps the page's styles and scripts apart from the notebook's.
        return (
            '<iframe sandbox="allow-scripts" title="logitdiff report" '
            'style="width: 100%; height: 720px; border: 0; resize: vertical" '
            f'srcdoc="{html.escape(self.page.read_text("utf-8"))}"></iframe>'
        )


def _finding(data: dict[str, Any]) -> Finding:
    def values(cls: type, given: dict[str, Any]) -> dict[str, Any]:
        return {field.name: given.get(field.name) for field in fields(cls)}

    rows = [FlaggedRow(**values(FlaggedRow, row)) for row in data["rows"]]
    location = Location(**values(Location, data["location"])) if data.get("location") else None
    return Finding(**{**values(Finding, data), "location": location, "rows": rows, "data": data})
