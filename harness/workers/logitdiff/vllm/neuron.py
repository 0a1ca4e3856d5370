"""AWS's vllm-neuron plugin from 0.21, which has model runners and a sampler of its own."""

from __future__ import annotations

import math
import os
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import Any

from ..description import bucket_list
from ..engine import Failure, Sampling
from ..neuron.host import fp8_format, rounds_stochastically
from .forcing import Forcing, next_token
from .job import Job
from .neuron_options import neuron_config, with_neuron_config
from .platform import Platform

SAMPLER = "on_device_sampling_config"
# The sizes that the segmented prefill kernel takes.
SEGMENT_SIZES = (512, 1024, 2048, 4096, 8192)
SERVERS_CHUNK = 2048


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
        # The plugin's workers pin themselves to a network adapter, and fail if there is none.
        if not os.path.isdir("/sys/class/infiniband"):
            os.environ.setdefault("NEURON_SKIP_EFA_AFFINITY", "1")

    def served_options(self, options: dict[str, Any]) -> dict[str, Any]:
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
            ("max_num_batched_tokens", "num_batched_tokens_buckets"),
        ]:
            if own.get(buckets) and limit not in self.job.engine_options:
                options = {**options, limit: max(own[buckets])}
        options = super().served_options(options)
        # With no logprobs, the plugin compiles a graph that never gathers the logits.
        if self.job.engine_options.get("max_logprobs") == 0:
            options["max_logprobs"] = 0
        return self._with_prefill(options)

    def default_length(self) -> int:
        return min(max(super().default_length(), 2 * SEGMENT_SIZES[0]), self.job.setup.context)

    def _with_prefill(self, options: dict[str, Any]) -> dict[str, Any]:
        """Prefix caching is on by default, and refuses to start unless prefill is segmented."""
        length = options["max_model_len"]
        fitting = (size for size in SEGMENT_SIZES if size < length and size <= SERVERS_CHUNK)
        chunk = max(fitting, default=length)
        options = {"max_num_batched_tokens": chunk, **options}
        lack = _lacks_for_segments(options)
        if lack and "enable_prefix_caching" not in options:
            options["enable_prefix_caching"] = False
            self.not_checked.append(f"Prefix caching, for which vllm-neuron needs {lack}")
        return options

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
        facts: dict[str, Any] = {"buckets": bucket_list(buckets)}
        return {**facts, "chunk_size": chunk} if chunk < length else facts

    def fp8(self) -> str:
        return fp8_format()

    def quantization(self, config: Any) -> str | None:
        own = _settings_of(config).quantization
        return None if own == "bf16" else own or super().quantization(config)

    def quantises_activations(self) -> bool:
        return True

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


def _lacks_for_segments(options: dict[str, Any]) -> str | None:
    own, chunk = neuron_config(options), options["max_num_batched_tokens"]
    if str(options.get("kv_cache_dtype")).startswith("fp8") and not own.get("fp8_packed_kv"):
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


class SamplerHook(Forcing):
    """The plugin loads no logits processors and has no trace replay.

    With the device's sampler off, it uses model runner V1, which calls vLLM's sampler on the host.
    """

    method = "a hook on the host's sampler"

    def configure(self, served: dict[str, Any]) -> dict[str, Any]:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        options = {**super().configure(served), "async_scheduling": False, "max_logprobs": -1}
        options["worker_extension_cls"] = f"{__name__}.WorkerExtension"
        return with_neuron_config(options, {SAMPLER: None})

    def attach(self, engine: Any) -> None:
        engine.collective_rpc("logitdiff_hook_sampler")


class WorkerExtension:
    """vLLM mixes this into the worker of every rank, each of which samples for itself."""

    model_runner: Any

    def logitdiff_hook_sampler(self) -> None:
        runner = self.model_runner

        def overwrite(_sampler: Any, _arguments: Any, output: Any) -> None:
            for row, name in enumerate(runner.input_batch.req_ids):
                request = runner.requests[name]
                token = next_token(request.sampling_params, len(request.output_token_ids))
                if token is not None:
                    output.sampled_token_ids[row] = token

        runner.sampler.register_forward_hook(overwrite)
