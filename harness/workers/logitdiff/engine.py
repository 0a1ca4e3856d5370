"""What an engine implements, and the values that it is given and returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Protocol, Sequence


@dataclass(frozen=True)
class Setup:
    """What the run asks for."""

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
class Serving:
    """How rows are to be served, beyond one whole batch after another."""

    continuous: bool = False
    """Rows join and leave while others decode."""
    prompt_cache: bool = False
    """A prompt may resume from what an earlier row left in the cache."""
    chunk: int | None = None
    """Prompts are prefilled so many tokens at a time."""
    library: bool = False
    """The rows go through the library's own generation call, and not the adapter's stepping."""


@dataclass(frozen=True)
class Shape:
    """The sizes of the rows to come, which fill slots 0 to `batch - 1`."""

    batch: int
    longest_prompt: int
    longest_row: int
    """The longest prompt-plus-steps of any row."""
    hidden_states: bool
    """The session is for `layers`: outputs carry hidden states, and rows may ask for tensors."""
    forced: bool = False
    """The session is for forced rows, even if it must then run otherwise than it is served."""
    serving: Serving = Serving()
    """All that some row to come will ask for."""


@dataclass
class Description:
    """What the report records of an engine."""

    versions: dict[str, str] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    """Whatever else changes numerics."""
    details: dict[str, Any] = field(default_factory=dict)
    """For the Rust side of the same backend; not reported."""
    numerics: dict[str, Any] = field(default_factory=dict)
    """How the engine rounds beyond its dtype, such as `{"weights": "fp8:tensor", "tp": 4}`."""
    not_checked: list[str] = field(default_factory=list)
    """The ways of serving that the engine left out or replaced."""


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do. Checks that need something else are reported as not run."""

    forcing: bool = True
    """A step can be fed any token, through the real decode path."""
    continuous: bool = True
    """Rows can be admitted and released while others decode."""
    partial_batch: bool = True
    """Fewer rows than slots can be live."""
    known_slots: bool = True
    """A row really runs in the slot that it was given."""
    sampler: bool = False
    """The device picks tokens itself, and honours each row's sampling settings."""
    hidden_states: bool = False
    forcing_apart: bool = False
    """This engine cannot force, but one that is loaded for `Shape.forced` can."""
    chunks: bool = False
    """The engine follows `Serving.chunk`."""
    library_call: bool = False
    """The engine follows `Serving.library`."""
    tensors: bool = False
    """The engine gives `Output.tensors`. A `module` or a call of `tap` implies it."""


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
    """A row to prefill."""

    slot: int
    prompt: list[int]
    steps: int
    """The most outputs that will be asked of the row, step 0 included."""
    sampling: Sampling
    forced: bool
    """The row will be fed given tokens, not its own picks."""
    forced_tokens: Sequence[int] = ()
    """Those tokens, for an engine that commits to each as it samples. The last is never fed."""
    serving: Serving = Serving()
    tensor_steps: int = 0
    """So many of the row's first outputs should carry tensors."""


@dataclass(frozen=True)
class Feed:
    """A token to append to a slot."""

    slot: int
    token: int
    position: int
    """How many tokens the slot holds before this one, padding aside."""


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
    slot: int | None = None
    """The row of the batch in which this step ran, from an engine that chooses that itself."""
    sampling: Sampling | None = None
    """With step 0: the settings that the device's sampler uses, if they are not the row's own."""
    tensors: Any = None
    """Pairs of a name and an array [positions, width], in running order, or a dict of them."""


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


# Hands over one step's outputs. Gives the next feeds, or None if the rows are being released.
Turn = Callable[[Iterable[Any]], "list[Feed] | None"]


class Engine(ABC):
    """A loaded model with numbered cache slots. Any object with the three abstract methods serves.

    `prefill` and `decode` give one entry for each row, in the order asked: the logits of its next
    token, or an `Output`. An array of shape [rows, vocabulary] will do. Slots ascend in every call.
    """

    module: Any = None
    """The torch module that the engine runs, if any. Hooks on it then locate a fault."""

    @abstractmethod
    def prefill(self, rows: list[Admission]) -> Iterable[Any]:
        """Runs each row's prompt in its slot, which is free."""

    @abstractmethod
    def decode(self, rows: list[Feed]) -> Iterable[Any]:
        """Appends one token to every live slot, through the cache."""

    @abstractmethod
    def release(self, slots: list[int]) -> Sequence[str | None] | None:
        """Frees slots. An engine that makes text may give each slot's."""

    def run_whole(self, rows: list[Admission], turn: Turn) -> bool:
        """Runs the rows inside a library's own loop, or leaves them to `prefill` with False."""
        return False

    def prepare(self, shape: Shape) -> None:  # noqa: B027
        """Called before each batch size, with every slot free."""

    def capabilities(self) -> Capabilities:
        return Capabilities()

    def describe(self) -> Description:
        return Description()


class Loader(ABC):
    """Makes an engine for each batch size. A worker loads one, and frees the device by exiting."""

    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        self.setup = setup
        self.reporter = reporter

    def describe(self) -> Description:
        """Runs at every start, so it should be quick. Raises `Failure` if nothing can run."""
        return Description()

    @abstractmethod
    def load(self, shape: Shape) -> Engine:
        """Compiles and loads for one shape."""

    def warm_up(self) -> None:  # noqa: B027
        """Work that `load` will need, done while the harness is busy with other things."""

    def unload(self) -> None:  # noqa: B027
        """Frees the model, in a built-in worker whose process serves many sessions."""
