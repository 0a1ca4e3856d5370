"""Checks an LLM engine's logits against a CPU reference, by driving the `logitdiff` command.

Importing this needs only the standard library.
"""

from .capture import check
from .engine import (
    Admission,
    Capabilities,
    Description,
    Engine,
    Feed,
    Output,
    Padding,
    Sampling,
    Setup,
    Shape,
)
from .errors import EngineError, Error, Inconclusive, InputError, Mismatch
from .in_process import run
from .report import Finding, FlaggedRow, Location, Report
from .taps import tap
from .worker import serve

__all__ = [
    "Admission",
    "Capabilities",
    "Description",
    "Engine",
    "EngineError",
    "Error",
    "Feed",
    "Finding",
    "FlaggedRow",
    "Inconclusive",
    "InputError",
    "Location",
    "Mismatch",
    "Output",
    "Padding",
    "Report",
    "Sampling",
    "Setup",
    "Shape",
    "check",
    "run",
    "serve",
    "tap",
]
