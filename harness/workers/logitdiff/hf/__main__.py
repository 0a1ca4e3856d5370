"""The `transformers` backend's worker. Heavy imports wait until the model loads."""

from __future__ import annotations

import gc
import sys
from typing import Any, ClassVar

from ..engine import Description, Engine, Loader, Setup, Shape
from ..versions import require
from ..worker import serve


def import_libraries() -> None:
    """Their million objects live for ever, so the garbage collector is spared them."""
    if "transformers.generation.utils" not in sys.modules:
        gc.disable()
        import torch  # noqa: F401
        from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel  # noqa: F401

        gc.freeze()
        gc.enable()


class TransformersLoader(Loader):
    """One process serves many sessions, and keeps its model while their setups are equal."""

    python_flag = "--python"
    loaded_for: ClassVar[Setup | None] = None
    loaded: ClassVar[Any] = None

    def describe(self) -> Description:
        return Description(require("torch", "transformers", python_flag=self.python_flag))

    def load(self, shape: Shape) -> Engine:
        model = self.load_once("Loading the model")
        from .engine import TransformersEngine
        from .text import own_tokenizer

        tokenizer = own_tokenizer(self.setup.model_dir)
        return TransformersEngine(model, self.setup.options, shape, self.reporter, tokenizer)

    def load_anew(self) -> Any:
        from . import loading

        return loading.load(self.setup)

    def load_once(self, message: str) -> Any:
        if self.setup != self.loaded_for:
            self.unload()
            with self.reporter.phase("load", message):
                import_libraries()
                type(self).loaded, type(self).loaded_for = self.load_anew(), self.setup
        return self.loaded

    def unload(self) -> None:
        if self.loaded_for is not None:
            type(self).loaded = type(self).loaded_for = None
            gc.collect()
            import torch

            kind = (self.setup.options.get("device") or "cpu").partition(":")[0]
            getattr(getattr(torch, kind, None), "empty_cache", lambda: None)()


if __name__ == "__main__":
    serve(TransformersLoader)
