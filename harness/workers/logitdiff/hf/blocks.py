"""A model's decoder blocks, and hooks on them."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import torch

from ..engine import Reporter

# The first of these that a block has takes the residual stream just after attention.
NORMS_BEFORE_MLP = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2")


class Blocks:
    def __init__(self, model: Any, reporter: Reporter) -> None:
        self.reporter = reporter
        base = getattr(model.base_model, "language_model", model.base_model)
        self.blocks = getattr(base, "layers", None) or getattr(base, "h", [])
        self.norms: list[Any] = [
            next((getattr(block, name) for name in NORMS_BEFORE_MLP if hasattr(block, name)), None)
            for block in self.blocks
        ]
        self.show_streams = bool(self.norms) and None not in self.norms
        self.in_training = [module for module in model.modules() if module.training]

    @contextmanager
    def observed(self, keep: Callable[[torch.Tensor], None] | None = None) -> Iterator[None]:
        """Adds hooks and turns dropout off for a while, since the model may be the caller's.

        `keep` is given the residual stream after each attention and each MLP.
        """

        def show(values: Any) -> None:
            if keep:
                keep(values if isinstance(values, torch.Tensor) else values[0])

        with ExitStack() as undo:
            for module in self.in_training:
                module.training = False
                undo.callback(setattr, module, "training", True)
            for block, norm in zip(self.blocks, self.norms):
                # A long prefill that keeps finishing layers is slow, not hung.
                hooks = [block.register_forward_hook(lambda *_: self.reporter.heartbeat())]
                if keep and self.show_streams:
                    hooks.append(norm.register_forward_pre_hook(lambda _, x: show(x)))
                    hooks.append(block.register_forward_hook(lambda _, __, y: show(y)))
                for hook in hooks:
                    undo.callback(hook.remove)
            yield
