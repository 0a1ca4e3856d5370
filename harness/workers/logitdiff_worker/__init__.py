"""The worker's side of logitdiff's protocol. It needs only the standard library."""

from .engine import (
    Admission,
    Capabilities,
    Description,
    Engine,
    Failure,
    Feed,
    Output,
    Padding,
    Reporter,
    Sampling,
    Session,
    Setup,
    Shape,
)
from .server import serve

__all__ = [
    "Admission",
    "Capabilities",
    "Description",
    "Engine",
    "Failure",
    "Feed",
    "Output",
    "Padding",
    "Reporter",
    "Sampling",
    "Session",
    "Setup",
    "Shape",
    "serve",
]
