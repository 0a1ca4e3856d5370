"""How a configured engine rounds, in the words of logitdiff's flags."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Optional, Tuple

from ..description import Quantisation

if TYPE_CHECKING:
    from .platform import Platform

Formats = Tuple[Optional[str], Optional[str]]
"""Of the weights, and of the activations that enter their products."""

# Methods whose name says it all.
BY_NAME: dict[str, Formats] = {
    "fbgemm_fp8": ("fp8:row", "fp8:row"),
    "fp8_per_block": ("fp8:128x128", "fp8:128"),
    "fp8_per_channel": ("fp8:row", "fp8:row"),
    "fp8_per_tensor": ("fp8:tensor", "fp8:row"),
    "modelopt_fp4": ("nvfp4", "nvfp4"),
    "modelopt_mxfp8": ("mxfp8", "mxfp8"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "nvfp4_weight_only": ("nvfp4", None),
    "ptpc_fp8": ("fp8:row", "fp8:row"),
}
# These leave attention unquantised.
MXFP4_EXPERTS = ("mxfp4", "gpt_oss_mxfp4")
CACHES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "fp8": "fp8:{scale}",
    "fp8_e4m3": "fp8:{scale}",
    "fp8_e5m2": "fp8-e5m2:{scale}",
    "fp8_per_token_head": "fp8:row",
    "int8_per_token_head": "int8:row",
    "int4_per_token_head": "int4:row",
    "nvfp4": "nvfp4",
}


def derive(config: Any, platform: Platform) -> Quantisation:
    checkpoint = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    # ModelOpt's own file nests its settings.
    checkpoint = {**checkpoint, **(checkpoint.get("quantization") or {})}
    method, cache = platform.quantization(config), config.cache_config
    formats = linear_formats(method, checkpoint) if method else (None, None)
    modules = {}
    if method in MXFP4_EXPERTS:
        # The reference reads a checkpoint's own codes, so only new rounding is declared.
        is_stored = "mxfp4" in str(platform.job.checkpoint.get("quantization_config"))
        formats = None if is_stored else "mxfp4", platform.mxfp4_activations()
        modules = dict.fromkeys("qkvo", "none") if any(formats) else {}
    weights, activations = formats or (None, None)
    if (activations or "").startswith("fp8") and not platform.quantises_activations():
        activations = None
    scaled = getattr(cache, "calculate_kv_scales", False) or any(
        checkpoint.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo")
    )
    kv_cache: str | None = CACHES.get(cache.cache_dtype, "").format(
        scale="tensor" if scaled else "none"
    )
    weights, activations, kv_cache = (
        f"{platform.fp8()}{spelt[3:]}" if spelt and spelt.startswith("fp8:") else spelt or None
        for spelt in (weights, activations, kv_cache)
    )
    unknown = [f"quantization {method}"] if formats is None else []
    if not kv_cache and cache.cache_dtype != "auto":
        unknown.append(f"kv_cache_dtype {cache.cache_dtype}")
    return Quantisation(weights, activations, kv_cache, modules, unknown)


def linear_formats(method: str, checkpoint: dict[str, Any]) -> Formats | None:
    """`checkpoint` is the model's `quantization_config`. None if the flags cannot say it."""
    if method in BY_NAME:
        return BY_NAME[method]
    if method == "fp8":
        if block := checkpoint.get("weight_block_size"):
            return f"fp8:{block[0]}x{block[1]}", f"fp8:{block[1]}"
        static = checkpoint.get("activation_scheme") == "static"
        return "fp8:tensor", "fp8:tensor" if static else "fp8:row"
    if method == "modelopt" and checkpoint.get("quant_algo", "FP8") == "FP8":
        return "fp8:tensor", "fp8:tensor"
    if checkpoint.get("quant_method") in ("awq", "gptq"):
        bits, group = checkpoint.get("bits"), checkpoint.get("group_size", -1)
        has_zero_point = checkpoint.get("zero_point") or not checkpoint.get("sym", True)
        spelt = f"{'uint' if has_zero_point else 'int'}{bits}:{group if group > 0 else 'row'}"
        return (spelt, None) if bits in (4, 8) else None
    if method == "compressed-tensors":
        return _compressed_tensors(checkpoint)
    return None


def _compressed_tensors(checkpoint: dict[str, Any]) -> Formats | None:
    groups = [group for group in checkpoint.get("config_groups", {}).values() if group["weights"]]
    found = {(_scheme(g["weights"]), _scheme(g.get("input_activations"))) for g in groups}
    if not found:
        return None, None
    formats = found.pop()
    return None if found or "" in formats else formats


def _scheme(scheme: dict[str, Any] | None) -> str | None:
    """Empty for a scheme that has no spelling."""
    if not scheme:
        return None
    kind, group = (scheme.get("type", "int"), scheme["num_bits"]), scheme.get("group_size")
    if kind == ("float", 4):
        return {16: "nvfp4", 32: "mxfp4"}.get(group or 0, "")
    if kind == ("float", 8) and group == 32:
        return "mxfp8"
    name = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}.get(kind)
    if name and name.startswith("int") and not scheme.get("symmetric", True):
        name = f"u{name}"
    block = "x".join(map(str, scheme.get("block_structure") or []))
    scales = {"tensor": "tensor", "channel": "row", "token": "row", "group": group, "block": block}
    scale = scales.get(scheme.get("strategy", "tensor"))
    return f"{name}:{scale}" if name and scale else ""
