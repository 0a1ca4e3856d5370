"""What an adapter implements, and the values that it is given and returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Setup:
    model: str
    """The Hub id or folder, as the user gave it."""
    revision: str | None
    model_dir: str
    """A folder on the harness's machine with the config, tokenizer and weights."""
    vocabulary: int
    context: int
    dtype: str
    """f32, f16 or bf16."""
    options: dict[str, Any]


@dataclass(frozen=True)
class Shape:
    batch: int
    longest_prompt: int
    longest_row: int
    """The longest prompt-plus-steps of any row."""
    hidden_states: bool


@dataclass
class Description:
    versions: dict[str, str] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    """Whatever else changes numerics."""
    details: dict[str, Any] = field(default_factory=dict)
    """For the Rust side of the same backend; not reported."""


@dataclass(frozen=True)
class Capabilities:
    forcing: bool = False
    """A step can be fed any token, through the real decode path."""
    continuous: bool = False
    """Rows can be admitted and released while others decode."""
    partial_batch: bool = False
    """Fewer rows than slots can be live."""
    known_slots: bool = False
    """A row really runs in the slot that it was given."""
    sampler: bool = False
    """The device picks tokens itself, and honours each row's sampling settings."""
    hidden_states: bool = False


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: temperature (0 is greedy), top-k (0 is off), top-p."""

    temperature: float
    top_k: int
    top_p: float
    seed: int

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


@dataclass(frozen=True)
class Admission:
    slot: int
    prompt: list[int]
    steps: int
    """The most outputs that will be asked of the row, step 0 included."""
    sampling: Sampling
    forced: bool


@dataclass(frozen=True)
class Feed:
    slot: int
    token: int


@dataclass(frozen=True)
class Padding:
    left: int
    right: int
    token: int


@dataclass
class Output:
    """One row's step. Numbers are a torch tensor, a NumPy array or a list of floats."""

    logits: Any = None
    ids: list[int] | None = None
    """The ids that `logits` belong to, when those are only the best few."""
    token: int | None = None
    """The device's own pick. Without one, the harness picks from `logits`."""
    ended: bool = False
    padding: Padding | None = None
    hidden_states: Any = None
    """[layers, 2, hidden]: the residual stream after each attention and each MLP block."""


class Failure(Exception):
    """A foreseen failure. `kind` is missing, compile, crash or out-of-memory."""

    def __init__(self, kind: str, message: str, remedy: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.remedy = remedy


class Reporter(Protocol):
    def phase(self, name: str, message: str) -> AbstractContextManager[None]:
        """Shows `message` during "compile" or "load", which have longer time limits.

        A failure inside "compile" is reported as a compile failure.
        """

    def heartbeat(self) -> None:
        """Says that slow work has moved on, which restarts the time limit. Cheap to call often."""

    def note(self, message: str) -> None:
        """A line that stays on the user's screen."""

    def describe(self, description: Description) -> None:
        """Adds to the run's versions and facts at once, so that they outlive a crash."""


class Session(ABC):
    """A loaded model. Slots are ascending in every call, and outputs keep that order."""

    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def admit(self, rows: list[Admission]) -> list[Output]:
        """Prefills rows into free slots and gives their step 0."""

    @abstractmethod
    def step(self, feeds: list[Feed]) -> list[Output]:
        """Decodes one token in every live slot."""

    def release(self, slots: list[int]) -> list[str | None]:
        """Frees slots, and gives the text that the device made for each, if it makes any."""
        return [None] * len(slots)


class Engine(ABC):
    """A process opens at most one session, and frees the device by exiting."""

    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        self.setup = setup
        self.reporter = reporter

    @abstractmethod
    def describe(self) -> Description:
        """Runs at every start, so it should be quick. Raises `Failure` if nothing can run."""

    @abstractmethod
    def open(self, shape: Shape) -> Session:
        """Compiles and loads for one shape."""
