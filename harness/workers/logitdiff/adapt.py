"""Turns what a user hands to `run` or `serve` into a loader of engines."""

from __future__ import annotations

from typing import Any, Callable

from .engine import Description, Engine, Loader, Reporter, Setup, Shape
from .errors import InputError

MakeLoader = Callable[[Setup, Reporter], Loader]
REQUIRED = ("prefill", "decode", "release")
OPTIONAL = ("prepare", "capabilities", "describe")


def is_transformers_model(source: Any) -> bool:
    is_engine = all(hasattr(source, name) for name in REQUIRED)
    return not is_engine and all(hasattr(source, name) for name in ("generate", "base_model"))


def loader_of(source: Any) -> MakeLoader:
    """`source` is an engine, a transformers model, a function that makes either, or a `Loader`."""
    if isinstance(source, type) and issubclass(source, Loader):
        return source
    # A torch module is callable too, but is no function of a `Setup`.
    is_loaded = any(hasattr(source, name) for name in (*REQUIRED, "forward"))
    is_function = isinstance(source, type) or (callable(source) and not is_loaded)
    made = [] if is_function else [_checked(source)]

    class Reusing(Loader):
        """Every batch size gets the same object."""

        def describe(self) -> Description:
            if made and not is_transformers_model(made[0]):
                return _with_defaults(made[0]).describe()
            return Description()

        def load(self, shape: Shape) -> Engine:
            if not made:
                with self.reporter.phase("load", "Loading the model"):
                    made.append(_checked(source(self.setup)))
            if is_transformers_model(made[0]):
                from .hf.engine import TransformersEngine

                return TransformersEngine(made[0], self.setup.options, shape, self.reporter)
            return _with_defaults(made[0])

    return Reusing


def _checked(source: Any) -> Any:
    missing = [name for name in REQUIRED if not callable(getattr(source, name, None))]
    if missing and not is_transformers_model(source):
        raise InputError(
            f"a {type(source).__name__} is not an engine: it has no {' and no '.join(missing)}",
            "give an object with prefill, decode and release methods, "
            "or a transformers model that can generate",
        )
    return source


def _with_defaults(source: Any) -> Engine:
    """An engine need not inherit from `Engine` to get its optional methods."""
    own = [name for name in (*REQUIRED, *OPTIONAL) if hasattr(source, name)]
    methods = {name: staticmethod(getattr(source, name)) for name in own}
    module = {"module": property(lambda _: _module_of(source))}
    return type(type(source).__name__, (Engine,), {**methods, **module})()


def _module_of(source: Any) -> Any:
    """An engine may be a torch module itself, or use the name for something else."""
    own = (getattr(source, "module", None), source)
    return next((it for it in own if hasattr(it, "named_modules")), None)
