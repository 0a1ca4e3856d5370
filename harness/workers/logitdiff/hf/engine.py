"""Batched decoding with a transformers model."""

from __future__ import annotations

import inspect
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import torch
import transformers

from ..engine import (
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
    Setup,
    Shape,
)
from .cache import SlotCache

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
PAD = 0
OTHER_CACHES = ("cache", "cache_params")
# The first of these that a block has takes the residual stream just after attention.
NORMS_BEFORE_MLP = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2")


def load(setup: Setup) -> Any:
    names = (setup.options.get("device") or "cpu").split(",")
    flag = setup.options.get("device_flag", "--device")
    devices = [_device(name.strip(), flag) for name in names]
    release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    arguments: dict[str, Any] = {
        "dtype" if release >= (4, 56) else "torch_dtype": DTYPES[setup.dtype]
    }
    if setup.options.get("attention"):
        arguments["attn_implementation"] = setup.options["attention"]
    if len(devices) > 1:
        arguments.update(device_map="auto", max_memory=dict(map(_room, devices)))
    origin: dict[str, Any] = {"trust_remote_code": bool(setup.options.get("trust_remote_code"))}
    source = setup.model_dir
    # logitdiff downloads no code, so transformers must.
    if origin["trust_remote_code"] and setup.revision:
        source, origin["revision"] = setup.model, setup.revision
    transformers.logging.disable_progress_bar()
    model, found = _auto_class(source, origin).from_pretrained(
        source, output_loading_info=True, **origin, **arguments
    )
    # transformers fills these in at random.
    if found["missing_keys"]:
        raise Failure(
            "missing",
            f"the weights in {source} lack {min(found['missing_keys'])}, which config.json implies",
            "use the config.json and the weights of one and the same model",
        )
    return (model if len(devices) > 1 else model.to(devices[0])).eval()


def _auto_class(source: str, origin: dict[str, Any]) -> Any:
    """Some multimodal models have no class for text alone."""
    try:
        config = transformers.AutoConfig.from_pretrained(source, **origin)
    except ValueError as error:
        needs_code = "trust_remote_code" in str(error)
        raise Failure(
            "missing",
            f"transformers {transformers.__version__} does not know this model"
            + (", which comes with code of its own" if needs_code else ""),
            "if you trust that code, give the reference --trust-remote-code"
            if needs_code
            else "check model_type in config.json, or install a newer transformers",
        ) from error
    has_own_class = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if has_own_class or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def _room(device: torch.device) -> tuple[int | str, int]:
    """The device as accelerate names it, and its free bytes."""
    from accelerate.utils import get_max_memory

    name = "cpu" if device.type == "cpu" else device.index or 0
    return name, get_max_memory()[name]


def _device(name: str, flag: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise Failure(
            "missing",
            f"torch cannot use the device {name!r}: {reason}",
            f"choose another {flag}, or install a build of torch that supports it",
        ) from error
    return device


def _is_recurrent(model: Any) -> bool:
    """Its cache holds more than keys and values, so rows cannot be moved between slots."""
    config = getattr(model.config, "text_config", model.config)
    kinds = set(getattr(config, "layer_types", None) or ())
    return getattr(model, "_is_stateful", False) or bool(kinds & {"conv", "linear_attention"})


class Sampler:
    """One row's settings, applied by transformers' own warpers."""

    def __init__(self, sampling: Sampling) -> None:
        self.generator = torch.Generator().manual_seed(sampling.seed)
        self.warpers = []
        if not sampling.greedy:
            self.warpers.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
            if sampling.top_k > 0:
                self.warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
            if sampling.top_p < 1:
                self.warpers.append(transformers.TopPLogitsWarper(sampling.top_p))

    def pick(self, logits: torch.Tensor) -> int:
        if self.warpers:
            scores = logits.float()[None]
            for warper in self.warpers:
                scores = warper(None, scores)
            chances = scores[0].softmax(-1)
            # Non-finite logits are for the judge to report, and would make `multinomial` raise.
            if chances.isfinite().all():
                return int(torch.multinomial(chances, 1, generator=self.generator))
        return int(logits.argmax())


class TransformersEngine(Engine):
    def __init__(self, model: Any, shape: Shape, reporter: Reporter, continuous: bool) -> None:
        self.model = model
        self.reporter = reporter
        self.is_recurrent = _is_recurrent(model)
        self.continuous = continuous and not self.is_recurrent
        self.slots = SlotCache(shape.batch)
        self.samplers: dict[int, Sampler] = {}
        self.residuals: list[torch.Tensor] = []
        accepted = inspect.signature(model.forward).parameters
        # An outdated name would be swallowed by **kwargs, and the cache lost in silence.
        self.cache_name = next(
            (name for name in OTHER_CACHES if name in accepted), "past_key_values"
        )
        self.last_only = {k: 1 for k in ("logits_to_keep", "num_logits_to_keep") if k in accepted}

        base = getattr(model.base_model, "language_model", model.base_model)
        self.blocks = getattr(base, "layers", None) or getattr(base, "h", [])
        self.norms: list[Any] = [
            next((getattr(block, name) for name in NORMS_BEFORE_MLP if hasattr(block, name)), None)
            for block in self.blocks
        ]
        self.has_hidden_states = bool(self.norms) and None not in self.norms
        self.keeps_hidden_states = shape.hidden_states and self.has_hidden_states
        self.in_training = [module for module in model.modules() if module.training]

    @contextmanager
    def _observed(self) -> Iterator[None]:
        """Adds hooks and turns dropout off for one call, since the model may be the caller's."""
        with ExitStack() as undo:
            for module in self.in_training:
                module.training = False
                undo.callback(setattr, module, "training", True)
            for block, norm in zip(self.blocks, self.norms):
                # A long prefill that keeps finishing layers is slow, not hung.
                hooks = [block.register_forward_hook(lambda *_: self.reporter.heartbeat())]
                if self.keeps_hidden_states:
                    hooks.append(norm.register_forward_pre_hook(lambda _, x: self._keep(x)))
                    hooks.append(block.register_forward_hook(lambda _, __, y: self._keep(y)))
                for hook in hooks:
                    undo.callback(hook.remove)
            yield

    def _keep(self, values: Any) -> None:
        stream = values if isinstance(values, torch.Tensor) else values[0]
        self.residuals.append(stream[:, -1].to("cpu", copy=True))

    def describe(self) -> Description:
        device = self.model.device
        facts = {"device": str(device), "attention": self.model.config._attn_implementation}
        if device.type == "cuda":
            facts["device_name"] = torch.cuda.get_device_name(device)
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        return Description(versions, facts)

    def capabilities(self) -> Capabilities:
        return Capabilities(
            forcing=True,
            continuous=self.continuous,
            partial_batch=not self.is_recurrent,
            known_slots=True,
            sampler=True,
            hidden_states=self.has_hidden_states,
        )

    @torch.no_grad()
    def prefill(self, rows: list[Admission]) -> list[Output]:
        lengths = {row.slot: len(row.prompt) for row in rows}
        width = max(lengths.values())
        tokens = [[PAD] * (width - len(row.prompt)) + row.prompt for row in rows]
        # Given no config, this cache keeps whole rows and leaves sliding windows to the mask.
        takes_cache = getattr(self.model, "_supports_cache_class", True) and not self.is_recurrent
        empty = transformers.DynamicCache() if takes_cache else None
        cache, outputs = self._forward(tokens, list(lengths.values()), empty)
        self.slots.admit(cache, lengths)
        for row, output in zip(rows, outputs):
            self.samplers[row.slot] = Sampler(row.sampling)
            output.padding = Padding(width - len(row.prompt), 0, PAD)
            output.token = self.samplers[row.slot].pick(output.logits)
        return outputs

    @torch.no_grad()
    def decode(self, rows: list[Feed]) -> list[Output]:
        fed = {feed.slot: feed.token for feed in rows}
        if fed.keys() != self.slots.lengths.keys():
            raise Failure("protocol", f"fed slots {list(fed)}, not {sorted(self.slots.lengths)}")
        # An idle slot decodes padding that sees only itself.
        every_slot = range(self.slots.batch)
        tokens = [[fed.get(slot, PAD)] for slot in every_slot]
        lengths = [self.slots.lengths.get(slot, 0) + 1 for slot in every_slot]
        cache, outputs = self._forward(tokens, lengths, self.slots.cache)
        self.slots.advance(cache)
        for slot in fed:
            outputs[slot].token = self.samplers[slot].pick(outputs[slot].logits)
        return [outputs[slot] for slot in fed]

    def release(self, slots: list[int]) -> None:
        self.slots.release(slots)

    def _forward(
        self, tokens: list[list[int]], lengths: list[int], cache: Any
    ) -> tuple[Any, list[Output]]:
        """`lengths` counts each row's real tokens, both cached and new."""
        width = max(lengths)
        positions = torch.arange(width) - (width - torch.tensor(lengths))[:, None]
        device = self.model.device
        self.residuals.clear()
        with self._observed():
            result = self.model(
                input_ids=torch.tensor(tokens, device=device),
                attention_mask=(positions >= 0).long().to(device),
                position_ids=positions[:, -len(tokens[0]) :].clamp(min=0).to(device),
                use_cache=True,
                return_dict=True,
                **{self.cache_name: cache},
                **self.last_only,
            )
        outputs = [Output(logits) for logits in result.logits[:, -1].cpu()]
        if self.residuals:
            for output, states in zip(outputs, torch.stack(self.residuals, dim=1)):
                output.hidden_states = states
        return result[self.cache_name], outputs
