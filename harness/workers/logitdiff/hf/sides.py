"""The reference's model in f32, and its twin in the device's dtype."""

from __future__ import annotations

import traceback
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers

from ..engine import Failure, Setup
from . import by_layer, loading, rounding
from .memory import Memory


class Sides:
    """A large model is loaded once, as it is stored. A small one is loaded in each dtype."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.memory = setup, Memory(setup)
        self.models: dict[str, Any] = {}
        self.converting: set[str] = set()
        """The dtypes whose models convert a layer at a time."""
        self.stored_dtype = None
        if self.memory.converts_by_layer:
            self.stored_dtype = by_layer.bulk_dtype(self.memory.tensors)

    def __getitem__(self, dtype: str) -> Any:
        if dtype not in self.models:
            is_shared = self.stored_dtype not in (None, dtype) and self._exact_state is not None
            model = self._converted(dtype) if is_shared else None
            self.models[dtype] = self._declared(model or self._load(dtype), dtype)
        return self.models[dtype]

    def load_whole(self, dtype: str) -> None:
        """For a model that cannot be converted a layer at a time."""
        self.converting.discard(dtype)
        self.models[dtype] = self._declared(self._load(dtype), dtype)

    def state(self, dtype: str) -> dict[str, torch.Tensor]:
        """The values of that model's tensors, even where it holds them only during a call."""
        model = self[dtype]
        return (dtype in self.converting and self._exact_state) or dict(model.state_dict())

    def with_config(self, dtype: str, config: Any) -> Any:
        """A model with another config, which shares the weights."""
        state, own = self.state(dtype), loading.DTYPES[dtype]
        return self._declared(by_layer.converting(self[dtype], state, own, config), dtype)

    @cached_property
    def _exact_state(self) -> dict[str, torch.Tensor] | None:
        return by_layer.exact_state(self[str(self.stored_dtype)], self.memory.tensors)

    def _converted(self, dtype: str) -> Any:
        loaded = self[str(self.stored_dtype)]
        try:
            model = by_layer.converting(loaded, self._exact_state or {}, loading.DTYPES[dtype])
        except Exception:
            traceback.print_exc()
            return None
        self.converting.add(dtype)
        return model

    def _declared(self, model: Any, dtype: str) -> Any:
        options = self.setup.options
        if dtype != "f32":
            shards, is_stochastic = options.get("tp") or 1, options.get("stochastic_rounding")
            rounding.declare(model, shards, bool(is_stochastic))
        return model

    def _load(self, dtype: str) -> Any:
        """With the plainest kernels, which a device is the least likely to share."""
        if dtype != self.stored_dtype:
            self.memory.check_more(self.memory.wide_bytes / (1 if dtype == "f32" else 2))
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        options = {**self.setup.options, "attention": "eager", "device_flag": "--reference-device"}
        model = loading.load(replace(self.setup, dtype=dtype, options=options))
        # It loads the codes of a scheme that it lacks as if they were weights.
        is_quantised = getattr(model.config, "quantization_config", None)
        if is_quantised and not hasattr(model, "hf_quantizer"):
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
        return model.eval()
