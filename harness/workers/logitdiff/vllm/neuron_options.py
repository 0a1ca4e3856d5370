"""vllm-neuron's own table among vLLM's engine options."""

from __future__ import annotations

from typing import Any


def neuron_config(options: dict[str, Any]) -> dict[str, Any]:
    return (options.get("additional_config") or {}).get("neuron_config") or {}


def with_neuron_config(options: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    own = {"neuron_config": {**neuron_config(options), **settings}}
    return {**options, "additional_config": {**(options.get("additional_config") or {}), **own}}
