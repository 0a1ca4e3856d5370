"""What `check`, `run` and `Report.assert_ok` raise."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .report import Report


class Error(Exception):
    """The base of every exception here."""

    def __init__(self, message: str, help: str | None = None, report: Report | None = None) -> None:
        super().__init__(f"{message}\nhelp: {help}" if help else message)
        self.message = message
        self.help = help
        self.report = report
        """What was judged all the same, if anything was."""


class InputError(Error, ValueError):
    """The arguments, the tensors or the model cannot be used. The command's exit code 2."""


class EngineError(Error, RuntimeError):
    """The engine broke. Its own exception is the `__cause__`. Exit code 3."""


class Mismatch(Error, AssertionError):
    """The engine's outputs are wrong. Exit code 1."""


class Inconclusive(Error):
    """Too little was compared to tell. Exit code 4.

    It is no `AssertionError`, so that a test which expects a mismatch does not pass on it.
    """
