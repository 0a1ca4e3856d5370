"""NxD Inference's saved settings: reading them back, and what they say about rounding."""

from __future__ import annotations

import inspect
import json
import os
from pathlib import Path
from typing import Any

import torch

from ..description import Quantisation

# NxD stops E4M3 at 240 on every instance.
FORMATS = {
    "int8": "int8",
    "f8e4m3": "fp8-240",
    "f8e4m3fn": "fp8-240",
    "float8_e4m3fn": "fp8-240",
    "f8e5m2": "fp8-e5m2",
    "float8_e5m2": "fp8-e5m2",
}
MICROSCALED = {"f4e2m1fn_x4": "mxfp4", "f8e4m3fn_x4": "mxfp8"}
WEIGHT_SCALES = {
    "per_tensor_symmetric": "tensor",
    "per_channel_symmetric": "row",
    "expert_wise_per_channel_symmetric": "row",
}
MODULE_PATHS = {
    **{name: f"self_attn.qkv_proj.{name}_proj" for name in "qkv"},
    "o": "self_attn.o_proj.o_proj",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
ACTIVATION_SCALES = {"dynamic": "row", "static": "tensor"}


def load(config_cls: Any, artifact: str, load_checkpoints_config: Any) -> Any:
    saved = json.loads(Path(artifact, "neuron_config.json").read_text())
    neuron_config = config_cls.get_neuron_config_cls()(**revived(saved["neuron_config"]))
    parameters = inspect.signature(config_cls).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return config_cls.load(artifact, neuron_config=neuron_config)
    # `load` passes every saved key by name, and Gemma 3's class takes none of them.
    return config_cls(neuron_config, load_config=load_checkpoints_config)


def revived(settings: dict[str, Any]) -> dict[str, Any]:
    """The library saves the cache's dtype and methods as plain JSON, and cannot read them back."""
    if not isinstance(cache := settings.get("kv_quant_config"), dict):
        return settings
    from neuronx_distributed.quantization.quantization_config import QuantizationType

    cache = dict(cache)
    if "quant_dtype" in cache:
        cache["quant_dtype"] = getattr(torch, _name(cache["quant_dtype"]))
    for key in {"k_quant_method", "v_quant_method"} & set(cache):
        cache[key] = QuantizationType(_name(cache[key]))
    return {**settings, "kv_quant_config": cache}


def export_fp8_variables(settings: Any) -> None:
    """AWS's own runner sets these for fp8 weights and for any quantised cache."""
    found = quantisation(settings, layers=0)
    if found.kv_cache or any("fp8" in (it or "") for it in (found.weights, found.activations)):
        os.environ.setdefault("XLA_HANDLE_SPECIAL_SCALAR", "1")
        os.environ.setdefault("UNSAFE_FP8FNCAST", "1")


def quantisation(settings: Any, layers: int) -> Quantisation:
    found = Quantisation()
    activations = _name(getattr(settings, "activation_quantization_type", None) or "")
    mlp_kernel = getattr(settings, "quantized_mlp_kernel_enabled", False)
    if getattr(settings, "quantized", False) or activations or mlp_kernel:
        found.weights = _weights(settings)
        if found.weights is None:
            found.unknown.append(f"{settings.quantization_type} {settings.quantization_dtype}")
        else:
            found.modules = _modules(settings, layers, found.weights)
    if activations or mlp_kernel:
        found.activations = f"fp8-240:{ACTIVATION_SCALES.get(activations, 'row')}"
    if cache := getattr(settings, "kv_quant_config", None):
        # Scales by head or by channel are finer than one for the tensor, and as static.
        scale = "none" if cache.direct_cast else "tensor"
        if spelt := FORMATS.get(_name(cache.quant_dtype)):
            found.kv_cache = f"{spelt}:{scale}"
        else:
            found.unknown.append(f"a cache in {_name(cache.quant_dtype)}")
    # In the releases that have `kv_quant_config`, this sets only a compiler flag.
    elif getattr(settings, "kv_cache_quant", False) and not hasattr(settings, "kv_quant_config"):
        found.kv_cache = "fp8-240:none"
    return found


def _weights(settings: Any) -> str | None:
    dtype, kind = _name(settings.quantization_dtype), _name(settings.quantization_type)
    if dtype in MICROSCALED:
        return MICROSCALED[dtype]
    scale = WEIGHT_SCALES.get(kind)
    if kind == "blockwise_symmetric":
        scale = "x".join(map(str, settings.quantization_block_size or []))
    return f"{FORMATS[dtype]}:{scale}" if dtype in FORMATS and scale else None


def _modules(settings: Any, layers: int, weights: str) -> dict[str, str]:
    """NxD converts the head too, and leaves out each module whose path holds a listed name."""
    listed = getattr(settings, "modules_to_not_convert", None) or []

    def is_left_out(path: str) -> bool:
        return any(name in path for name in listed)

    modules = {
        module: "none"
        for module, path in MODULE_PATHS.items()
        if all(is_left_out(f"layers.{layer}.{path}") for layer in range(layers))
    }
    return modules if is_left_out("lm_head") else {**modules, "head": weights}


def _name(value: Any) -> str:
    """Of an enum's member or a torch dtype, be it live, saved or typed."""
    name = value["_name_"] if isinstance(value, dict) else getattr(value, "name", value)
    return str(name).rpartition(".")[2].lower()
