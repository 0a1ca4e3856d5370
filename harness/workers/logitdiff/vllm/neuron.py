"""AWS's vllm-neuron plugin from 0.21, which has model runners and a sampler of its own."""

from __future__ import annotations

import math
import os
import sys
import tempfile
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..description import bucket_list
from ..engine import Failure, Sampling
from ..neuron.host import is_trainium3, rounds_stochastically
from .forcing import Forcing
from .job import Job
from .neuron_capture import MODULES, Capture
from .neuron_forcing import SamplerHook
from .options import SAMPLER, neuron_config, with_hf_overrides, with_neuron_config
from .platform import Platform

PREFILL_BUCKETS = "num_batched_tokens_buckets"
# The sizes that the segmented prefill kernel takes.
SEGMENT_SIZES = (512, 1024, 2048, 4096, 8192)
SERVERS_CHUNK = 2048
# The decode kernel takes a hidden size only in whole partitions of a NeuronCore.
PARTITIONS = 128


def _parse(settings: dict[str, Any]) -> Any:
    try:
        from vllm_neuron.model.neuron_config import NeuronConfig
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("vllm_neuron"):
            raise
        raise Failure(
            "missing",
            "vllm-neuron before 0.21 is a front end to NxD Inference, and cannot be driven offline",
            "use --backend neuron --stack nxdi, or serve the model and use --backend openai",
        ) from error
    return NeuronConfig.from_dict(dict(settings))


def _settings_of(config: Any) -> Any:
    return _parse(config.additional_config.get("neuron_config", {}))


class Neuron(Platform):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        degrees = ("tensor_parallel_size", "pipeline_parallel_size")
        _choose_cores(math.prod(job.engine_options.get(name, 1) for name in degrees))
        # The plugin's workers pin themselves to a network adapter at a fixed address, and fail if
        # it is absent. On one node, that only places threads.
        os.environ.setdefault("NEURON_SKIP_EFA_AFFINITY", "1")
        # The plugin takes a level as chosen only if it finds this flag.
        if "optimization_level" in job.engine_options:
            sys.argv.append(f"--optimization-level={job.engine_options['optimization_level']}")
        self.is_gpt_oss = job.checkpoint.get("model_type") == "gpt_oss"
        width = job.checkpoint.get("hidden_size", 0)
        # gpt-oss is padded to a width that fits.
        if width % PARTITIONS and not self.is_gpt_oss:
            self.not_checked.append(
                f"vllm-neuron's decode kernel, which needs a width that {PARTITIONS} divides: "
                f"this model has {width}, so plain torch ran. Qwen/Qwen3-0.6B fits"
            )

    def served_options(self, options: dict[str, Any]) -> dict[str, Any]:
        options = with_hf_overrides(options, self._checkpoint_overrides())
        own = neuron_config(options)
        # TOML has no null, which is what turns the device's sampler off.
        if own.get(SAMPLER) is False:
            options = with_neuron_config({"async_scheduling": False, **options}, {SAMPLER: None})
        known = {field.name for field in fields(_parse(neuron_config(options)))}
        if unknown := sorted(set(own) - known):
            # A later release may read more than its config class holds, so this is no error.
            self.job.reporter.note(f"vllm-neuron may ignore {', '.join(unknown)} in neuron_config")
        # Each list of buckets must end at its limit.
        for limit, buckets in [
            ("max_num_seqs", "num_seqs_buckets"),
            ("max_num_batched_tokens", "kv_segment_size_buckets"),
            ("max_num_batched_tokens", PREFILL_BUCKETS),
        ]:
            if own.get(buckets) and limit not in self.job.engine_options:
                options = {**options, limit: max(own[buckets])}
        options = super().served_options(options)
        # With no logprobs, the plugin compiles a graph that never gathers the logits.
        if self.job.engine_options.get("max_logprobs") == 0:
            options["max_logprobs"] = 0
        length = options["max_model_len"]
        fitting = (size for size in SEGMENT_SIZES if size < length and size <= SERVERS_CHUNK)
        return {"max_num_batched_tokens": max(fitting, default=length), **options}

    def with_capture(self, options: dict[str, Any]) -> dict[str, Any]:
        self.captured = tempfile.TemporaryDirectory(prefix="logitdiff-")
        settings = {"modules": MODULES, "capture_dir": self.captured.name}
        return with_neuron_config(options, {"tensor_capture": settings})

    def hooks(self, engine: Any, scheduler: Any) -> Capture:
        return Capture(engine, Path(self.captured.name))

    def _checkpoint_overrides(self) -> dict[str, Any]:
        """The plugin's models read the checkpoint's config, and never vLLM's `dtype`."""
        if not self.is_gpt_oss:
            return {"dtype": self.job.dtype, "torch_dtype": self.job.dtype}
        if self.job.setup.dtype != "bf16":
            raise Failure("missing", "vllm-neuron runs gpt-oss only in bf16", "use --dtype bf16")
        # The plugin reads MXFP4 itself, but does not list it, so vLLM would refuse it.
        return {"quantization_config": {}}

    def second_thoughts(self, options: dict[str, Any], config: Any) -> dict[str, Any]:
        """Without segmented prefill, a prefill attends to its own step's tokens alone."""
        lack = _lacks_for_segments(options, config.cache_config.cache_dtype)
        changes: dict[str, Any] = {}
        if lack and "enable_prefix_caching" not in options:
            changes["enable_prefix_caching"] = False
            self.not_checked.append(f"Prefix caching, for which vllm-neuron needs {lack}")
        chunk, length = options["max_num_batched_tokens"], options["max_model_len"]
        if not lack or chunk >= length:
            return changes
        if "max_num_batched_tokens" in self.job.engine_options:
            self.job.reporter.note(
                f"A prompt above max_num_batched_tokens ({chunk}) may lose its start: "
                f"to prefill in chunks, vllm-neuron needs {lack}"
            )
            return changes
        if buckets := neuron_config(options).get(PREFILL_BUCKETS):
            longer = with_neuron_config(options, {PREFILL_BUCKETS: [*buckets, length]})
            changes["additional_config"] = longer["additional_config"]
        return {**changes, "max_num_batched_tokens": length}

    def default_length(self) -> int:
        return min(max(super().default_length(), 2 * SEGMENT_SIZES[0]), self.job.setup.context)

    def forcing(self, options: dict[str, Any], served: Any) -> Forcing:
        forcing = SamplerHook(drops_speculation=served.speculative_config is not None)
        if _settings_of(served).on_device_sampling_config is not None:
            forcing.changes.append("the device's sampler")
        if served.scheduler_config.async_scheduling:
            forcing.changes.append("async scheduling")
        if self.runner(served) == "V2":
            forcing.changes.append("model runner V2")
        return forcing

    def starting(self) -> AbstractContextManager[None]:
        message = f"Compiling and loading for batch {self.job.shape.batch}, which can take an hour"
        return self.job.reporter.phase("compile", message)

    def settings(self, config: Any) -> list[str]:
        on_device = _settings_of(config).on_device_sampling_config is not None
        sampler = "sampling on the device" if on_device else "sampling on the host"
        tokens_alone = [] if self.gives_logits(config) else ["no logits"]
        return [*super().settings(config), sampler, *tokens_alone]

    def facts(self, config: Any) -> dict[str, Any]:
        length = config.model_config.max_model_len
        chunk = min(config.scheduler_config.max_num_batched_tokens, length)
        settings = _settings_of(config)
        segmented = (
            chunk in SEGMENT_SIZES and chunk < length and not settings.kv_segment_size_buckets
        )
        doubling = [] if segmented else [128 << n for n in range(16) if 128 << n < chunk]
        buckets = {
            *(settings.num_batched_tokens_buckets or [*doubling, chunk]),
            *(settings.decode_context_length_buckets or []),
        }
        level = f"O{int(config.optimization_level)}"
        facts: dict[str, Any] = {"buckets": bucket_list(buckets), "optimization_level": level}
        return {**facts, "chunk_size": chunk} if chunk < length else facts

    def fp8(self) -> str:
        """E4M3 stops at 240 before Trainium3."""
        return "fp8" if is_trainium3() else "fp8-240"

    def quantization(self, config: Any) -> str | None:
        unasked = "mxfp4" if self.is_gpt_oss and is_trainium3() else None
        own = _settings_of(config).quantization or unasked
        return None if own == "bf16" else own or super().quantization(config)

    def quantises_activations(self) -> bool:
        return True

    def mxfp4_activations(self) -> str | None:
        return "mxfp8"

    def rounds_stochastically(self) -> bool:
        return rounds_stochastically()

    def gives_logits(self, config: Any) -> bool:
        settings = config.additional_config.get("neuron_config", {})
        if _parse(settings).on_device_sampling_config is None:
            return True
        gathers = settings.get("max_logprobs", config.model_config.max_logprobs) != 0
        drops = config.scheduler_config.async_scheduling or config.speculative_config is not None
        return gathers and (self.runner(config) == "V2" or not drops)

    def nearest_sampling(self, config: Any, asked: Sampling) -> Sampling:
        sampler = _settings_of(config).on_device_sampling_config
        if sampler is None or asked.greedy:
            return asked
        if sampler.all_greedy or sampler.deterministic:
            return replace(asked, temperature=0.0, top_k=0, top_p=1.0)
        # It draws from the best few alone, and its top-p drops the token that crosses the limit.
        top_k = min(asked.top_k or sampler.max_top_k, sampler.max_top_k)
        return replace(asked, top_k=top_k, top_p=1.0)


def _lacks_for_segments(options: dict[str, Any], cache_dtype: str) -> str | None:
    """`cache_dtype` is the engine's, which a checkpoint can set too."""
    own, chunk = neuron_config(options), options["max_num_batched_tokens"]
    if cache_dtype.startswith("fp8") and not own.get("fp8_packed_kv"):
        return "fp8_packed_kv with an fp8 cache"
    is_segment = chunk in SEGMENT_SIZES and chunk < options["max_model_len"]
    if not is_segment and not own.get("kv_segment_size_buckets"):
        return "max_num_batched_tokens of 512, 1024, 2048, 4096 or 8192, below the length"
    return None


def _choose_cores(count: int) -> None:
    """The plugin refuses the runtime's own variables, and wants just as many cores as ranks."""
    os.environ.pop("NEURON_RT_NUM_CORES", None)
    inherited = os.environ.pop("NEURON_RT_VISIBLE_CORES", None)
    if named := os.environ.get("NEURON_VISIBLE_DEVICES") or inherited:
        ranges = [[int(end) for end in part.split("-")] for part in named.split(",")]
        cores = [core for ends in ranges for core in range(ends[0], ends[-1] + 1)]
        os.environ["NEURON_VISIBLE_DEVICES"] = ",".join(map(str, cores[:count]))
