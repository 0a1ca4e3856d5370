"""A transformers model that scores whole rows, as a reference."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Iterator

import numpy
import torch
import transformers

from ..engine import Failure, Reporter, Setup, Shape
from . import rounding
from .engine import TransformersEngine, load
from .routers import Routers

# These change their frequencies as a row grows, while the cache keeps the earlier keys.
GROWING_ROPES = ("longrope", "dynamic")


def load_reference(setup: Setup) -> Any:
    """With the plainest kernels, which a device is the least likely to share."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    options = {**setup.options, "attention": "eager", "device_flag": "--reference-device"}
    model = load(replace(setup, options=options))
    # It loads the codes of a scheme that it lacks as if they were weights.
    if getattr(model.config, "quantization_config", None) and not hasattr(model, "hf_quantizer"):
        raise Failure(
            "missing",
            f"transformers {transformers.__version__} lacks this quantization_config",
            "give the unquantised model, or --reference-command with a worker that reads it",
        )
    # transformers applies an adapter that lies beside the weights unasked.
    if getattr(model, "_hf_peft_config_loaded", False):
        model.disable_adapters()
    if options.get("adapter"):
        model.load_adapter(options["adapter"], adapter_name="reference")
        model.enable_adapters()
        model.set_adapter("reference")
    if setup.dtype != "f32":
        rounding.declare(model, options.get("tp") or 1, bool(options.get("stochastic_rounding")))
    # The model's own settings may hold penalties, or stop at end-of-text.
    model.generation_config = transformers.GenerationConfig()
    return model.eval()


class ScoringEngine(TransformersEngine):
    def __init__(self, setup: Setup, shape: Shape, reporter: Reporter) -> None:
        model = load_reference(setup)
        super().__init__(model, replace(shape, hidden_states=False), reporter, continuous=False)
        self.setup, self.shape = setup, shape
        self.twin: ScoringEngine | None = None
        config = model.config.get_text_config()
        rope = str(getattr(config, "rope_scaling", None))
        self.has_growing_rope = any(name in rope for name in GROWING_ROPES)
        trained = getattr(config, "original_max_position_embeddings", None)
        self.trained_length = trained or getattr(config, "max_position_embeddings", 0)

    @torch.no_grad()
    def score(self, query: dict[str, Any]) -> tuple[list[Any], list[int]]:
        """Logits, contrary logits, router margins and hidden states, and then any new tokens."""
        if query["dtype"] != self.setup.dtype:
            if self.twin is None:
                rounded = replace(self.setup, dtype=query["dtype"])
                self.twin = ScoringEngine(rounded, self.shape, self.reporter)
            return self.twin.score(query)
        tokens, prompt_length = query["tokens"], query["prompt_length"]
        steps = len(tokens) + 1 - prompt_length
        nothing = torch.empty(0)
        if query["generate"]:
            return [nothing] * 4, self._generate(tokens, query["generate"])
        if query["hidden_states"]:
            with self._residuals(steps, query["given"]) as states:
                self._in_one_pass(tokens, 1)
            return [nothing] * 3 + [torch.stack(states, dim=1) if states else nothing], []
        routers = Routers(query["router_tie"]) if query["router_tie"] else None
        with routers or nullcontext():
            logits = self._logits(tokens, steps)
        contrary = margins = nothing
        if routers and routers.has_ties():
            with routers.contrary():
                contrary = self._logits(tokens, steps)
            each = [it.flatten().cpu() for it in routers.margins if it.numel() == len(tokens)]
            margins = torch.stack(each).amin(0)[-steps:] if each else nothing
        return [logits, contrary, margins, nothing], []

    def _logits(self, tokens: list[int], steps: int) -> torch.Tensor:
        if not self.has_growing_rope or len(tokens) <= self.trained_length:
            return self._in_one_pass(tokens, steps)
        prompt_length = len(tokens) + 1 - steps
        result = self._call(tokens[:prompt_length], 1, use_cache=True)
        logits = [result.logits[0, -1]]
        for token in tokens[prompt_length:]:
            result = self._call([token], 1, use_cache=True, past_key_values=result.past_key_values)
            logits.append(result.logits[0, -1])
        return torch.stack(logits)

    def _in_one_pass(self, tokens: list[int], steps: int) -> torch.Tensor:
        return self._call(tokens, steps, use_cache=False).logits[0, -steps:]

    def _call(self, tokens: list[int], kept: int, **arguments: Any) -> Any:
        ids = torch.tensor([tokens], device=self.model.device)
        with self._observed():
            return self.model(input_ids=ids, **dict.fromkeys(self.last_only, kept), **arguments)

    def _generate(self, tokens: list[int], steps: int) -> list[int]:
        ids = torch.tensor([tokens], device=self.model.device)
        with self._observed():
            whole = self.model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps
            )
        return whole[0, len(tokens) :].tolist()

    @contextmanager
    def _residuals(self, steps: int, given: str | None) -> Iterator[list[torch.Tensor]]:
        """Collects the stream after each block, and there puts the `given` states in its place."""
        states: list[torch.Tensor] = []
        theirs = torch.from_numpy(numpy.fromfile(given, "<f4")) if given else None

        def keep(values: Any) -> None:
            stream = (values if isinstance(values, torch.Tensor) else values[0])[0, -steps:]
            states.append(stream.to("cpu", copy=True))
            if theirs is not None:
                stream.copy_(theirs.view(steps, -1, stream.shape[-1])[:, len(states) - 1])

        with ExitStack() as undo:
            for block, norm in zip(self.blocks, self.norms) if self.has_hidden_states else ():
                undo.enter_context(norm.register_forward_pre_hook(lambda _, x: keep(x)))
                undo.enter_context(block.register_forward_hook(lambda _, __, y: keep(y)))
            yield states
