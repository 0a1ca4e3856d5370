"""What to compile and load for one batch size."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Iterator

from ..engine import Description, Failure, Reporter, Setup, Shape


@dataclass(frozen=True)
class Job:
    setup: Setup
    shape: Shape
    reporter: Reporter
    stack: str
    adapter: str
    """The module of this package that drives the stack."""
    model_type: str
    tp: int
    seq_len: int
    """0 leaves it to vLLM's worker."""
    buckets: list[int] | None
    continuous: bool
    device_sampler: bool
    compiler_flags: str
    stack_options: dict[str, Any]
    engine_options: dict[str, Any]
    """For vLLM."""
    artifact: str
    """The compiled model's folder."""
    staging: str | None
    """Where to compile, if `artifact` does not exist yet."""
    scratch: str
    """A folder that is deleted after the session."""

    @contextmanager
    def compiling(self) -> Iterator[str]:
        """Gives an empty folder, which becomes `artifact` only if the compile succeeds."""
        assert self.staging is not None
        os.mkdir(self.staging)
        with self.compiling_unsaved():
            yield self.staging
        try:
            os.rename(self.staging, self.artifact)
        except OSError:
            # Another run may have compiled the same thing meanwhile.
            if not os.path.isdir(self.artifact):
                raise

    def compiling_unsaved(self) -> AbstractContextManager[None]:
        message = f"Compiling for batch {self.shape.batch}, which can take an hour"
        return self.reporter.phase("compile", message)

    def loading(self) -> AbstractContextManager[None]:
        return self.reporter.phase("load", f"Loading the model for batch {self.shape.batch}")

    def link_checkpoint(self, folder: str) -> None:
        """optimum-neuron would otherwise copy all the weights into every artifact."""
        os.symlink(self.setup.model_dir, os.path.join(folder, "checkpoint"))

    def export_compiler_flags(self) -> None:
        """For the stacks that read them from the environment."""
        flags = f"{os.environ.get('NEURON_CC_FLAGS', '')} {self.compiler_flags}".strip()
        if flags:
            os.environ["NEURON_CC_FLAGS"] = flags

    def check_stack_options(self, config: object) -> None:
        """The stacks ignore a misspelt option, and the run would then check something else."""
        unknown = sorted(name for name in self.stack_options if not hasattr(config, name))
        if unknown:
            message = f"{self.stack} has no option named {', '.join(unknown)}"
            raise Failure("compile", message, "correct the scenario's [backend.stack_options]")

    def read_back(self, config: Any, dtype: object) -> None:
        """Compares the config that NxD will compile with what was asked for, and will be judged."""
        judged = {"torch_dtype": dtype, "tp_degree": self.tp, "batch_size": self.shape.batch}
        for name, asked in judged.items():
            found = getattr(config, name, asked)
            # A config may hold its dtype by name.
            if str(found).removeprefix("torch.") != str(asked).removeprefix("torch."):
                raise Failure(
                    "missing",
                    f"{self.stack} would compile with {name} {found}, and be judged with {asked}",
                    "choose these with --dtype, --tp and --batch, and not in stack_options",
                )
        for name, asked in self.stack_options.items():
            found = getattr(config, name)
            if isinstance(asked, int) and isinstance(found, int) and found != asked:
                gap = f"The stack option {name}={asked}: {self.stack} compiled with {found}"
                self.reporter.describe(Description(not_checked=[gap]))
