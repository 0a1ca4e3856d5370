"""What may differ between vLLM's platforms. This class has upstream's ways."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from typing import Any

from vllm.platforms import current_platform

from ..engine import Sampling
from .forcing import Forcing, LogitsProcessor, TraceReplay
from .hooks import Hooks
from .job import Job


class Platform:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.not_checked: list[str] = []

    def served_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Adds defaults for what `options` leave open."""
        options = self.with_capture(options) if self.job.shape.hidden_states else options
        return {"max_num_seqs": self.job.rows, "max_model_len": self.default_length(), **options}

    def with_capture(self, options: dict[str, Any]) -> dict[str, Any]:
        """A compiled graph skips hooks. If the fault lay in it, `layers` sees the fault go."""
        return {**options, "enforce_eager": True}

    def hooks(self, engine: Any, scheduler: Any) -> Any:
        """What gives the tensors of an engine that was started `with_capture`."""
        return Hooks(engine, scheduler)

    def second_thoughts(self, options: dict[str, Any], config: Any) -> dict[str, Any]:
        """Changes to our defaults that depend on what vLLM made of `options`."""
        return {}

    def default_length(self) -> int:
        """A row may run ahead while others are prefilled, and needs room for that."""
        roomy = 1 << (2 * self.job.shape.longest_row - 1).bit_length()
        # A server's default is the whole context, and so takes long RoPE's long factors.
        roomy = max(roomy, 2 * (self.job.long_rope_switch or 0))
        return min(roomy, self.job.setup.context)

    def forcing(self, options: dict[str, Any], served: Any) -> Forcing:
        speculates = served.speculative_config is not None
        if self.runner(served) == "V2" and hasattr(served.model_config, "enable_trace_replay"):
            replay = importlib.import_module("vllm.v1.worker.gpu.sample.trace_replay")
            verifies_drafts = hasattr(replay.TraceReplayState, "apply_trace_to_verified")
            return TraceReplay(drops_speculation=speculates and not verifies_drafts)
        return LogitsProcessor(drops_speculation=speculates, leaves_v2=self.runner(served) == "V2")

    def runner(self, config: Any) -> str:
        # The setting exists only in the releases that have both runners.
        only_v2 = hasattr(config.model_config, "enable_trace_replay")
        return "V2" if getattr(config, "use_v2_model_runner", only_v2) else "V1"

    def starting(self) -> AbstractContextManager[None]:
        message = f"Loading the model for batch {self.job.shape.batch}"
        return self.job.reporter.phase("load", message)

    def settings(self, config: Any) -> list[str]:
        """What tells this engine's way of running apart from another's."""
        settings = [f"model runner {self.runner(config)}"]
        if getattr(config.scheduler_config, "async_scheduling", False):
            settings.append("async scheduling")
        if config.speculative_config is not None:
            settings.append(f"{config.speculative_config.method} speculation")
        return settings

    def facts(self, config: Any) -> dict[str, Any]:
        scheduler = config.scheduler_config
        facts = {"graphs": "eager" if config.model_config.enforce_eager else "compiled"}
        if current_platform.is_cuda_alike():
            facts["device_name"] = current_platform.get_device_name()
        if scheduler.enable_chunked_prefill:
            limits = scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold
            facts["chunk_size"] = min(filter(None, limits))
        return facts

    def fp8(self) -> str:
        """The device's E4M3 format."""
        return "fp8-240" if current_platform.is_fp8_fnuz() else "fp8"

    def quantization(self, config: Any) -> str | None:
        """The name of the method that the model runs with."""
        return config.model_config.quantization

    def quantises_activations(self) -> bool:
        """Older GPUs run an fp8 checkpoint with its weights alone in fp8."""
        return not current_platform.is_cuda() or current_platform.supports_fp8()

    def mxfp4_activations(self) -> str | None:
        """The format of what enters experts whose weights are MXFP4."""
        return None

    def rounds_stochastically(self) -> bool:
        return False

    def gives_logits(self, config: Any) -> bool:
        return True

    def nearest_sampling(self, config: Any, asked: Sampling) -> Sampling:
        """The settings that the engine's sampler honours."""
        return asked
