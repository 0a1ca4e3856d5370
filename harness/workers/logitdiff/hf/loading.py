"""Loads a checkpoint with transformers."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
import transformers

from ..engine import Failure, Setup
from .options import for_loading

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
RELEASE = tuple(int(part) for part in transformers.__version__.split(".")[:2])
DTYPE_KEYWORD = "dtype" if RELEASE >= (4, 56) else "torch_dtype"


def load(setup: Setup) -> Any:
    names = (setup.options.get("device") or "cpu").split(",")
    flag = setup.options.get("device_flag", "--device")
    devices = [_device(name.strip(), flag) for name in names]
    arguments: dict[str, Any] = {DTYPE_KEYWORD: DTYPES[setup.dtype]}
    if setup.options.get("attention"):
        arguments["attn_implementation"] = setup.options["attention"]
    arguments.update(for_loading(setup.options))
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
    # transformers takes the codes of a scheme that it does not know for weights.
    if scales := [name for name in found["unexpected_keys"] if ".weight_scale" in name]:
        raise Failure(
            "missing",
            f"the weights in {source} are quantised, and transformers ignores {min(scales)}",
            "use --reference candle, or give the unquantised model",
        )
    if setup.options.get("long_rope") in ("short", "long"):
        _fix_rope_factors(model, setup.options["long_rope"])
    return (model if len(devices) > 1 else model.to(devices[0])).eval()


def empty_weights() -> AbstractContextManager[Any]:
    """Modules that are built meanwhile have real buffers, and weights that take no memory."""
    register = torch.nn.Module.register_parameter

    def register_empty(module: Any, name: str, weight: Any) -> None:
        if weight is not None and not weight.is_meta:
            weight = torch.nn.Parameter(weight.to("meta"), weight.requires_grad)
        register(module, name, weight)

    return patch.object(torch.nn.Module, "register_parameter", register_empty)


def _fix_rope_factors(model: Any, choice: str) -> None:
    """Makes both sets of long RoPE's factors the chosen one."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            scaling, device = module.config.rope_scaling, module.inv_freq.device
            scaling["short_factor"] = scaling["long_factor"] = scaling[f"{choice}_factor"]
            type(module).__init__(module, module.config)
            module.to(device)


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
