"""The tables inside vLLM's engine options."""

from __future__ import annotations

from typing import Any

# The key of vllm-neuron's own sampler in its `neuron_config`.
SAMPLER = "on_device_sampling_config"


def with_hf_overrides(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {**options, "hf_overrides": {**defaults, **(options.get("hf_overrides") or {})}}


def neuron_config(options: dict[str, Any]) -> dict[str, Any]:
    return (options.get("additional_config") or {}).get("neuron_config") or {}


def with_neuron_config(options: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    own = {"neuron_config": {**neuron_config(options), **settings}}
    return {**options, "additional_config": {**(options.get("additional_config") or {}), **own}}
