"""Starts the engine as it is served, or as forcing needs it."""

from __future__ import annotations

import copy
import difflib
from dataclasses import fields
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor.abstract import Executor

from ..engine import Failure
from . import read_back
from .description import describe
from .engine import VllmEngine
from .job import Job
from .neuron import Neuron
from .options import with_hf_overrides
from .platform import Platform

# Some defaults, such as the size of a prefill chunk, differ between the server and `LLM`.
AS_SERVED = UsageContext.OPENAI_API_SERVER


def start(job: Job) -> VllmEngine:
    platform = _platform(job)
    options = platform.served_options(_common_options(job))
    served = _configure(options)
    if changes := platform.second_thoughts(options, served):
        options = {**options, **changes}
        served = _configure(options)
    forcing = platform.forcing(options, served)
    forces = job.shape.forced or not forcing.changes
    config = _configure(forcing.configure(options)) if forces else served
    read_back.check_config(config, job)
    with platform.starting():
        engine = LLMEngine(
            config, Executor.get_class(config), log_stats=False, usage_context=AS_SERVED
        )
    read_back.check_weights(engine, job)
    # A forcing engine differs from the served one on purpose.
    platform.not_checked += read_back.overruled(served if forcing.changes else config, job)
    if forces:
        forcing.attach(engine)
    job.reporter.describe(describe(job, platform, config, forcing, forces))
    return VllmEngine(job, engine, platform, forcing if forces else None)


def _platform(job: Job) -> Platform:
    # The plugin's device is named "cpu" in its CPU mode.
    if type(current_platform).__module__.startswith("vllm_neuron"):
        return Neuron(job)
    if job.on_neuron:
        raise Failure(
            "missing",
            f"vLLM chose {type(current_platform).__name__}, and not vllm-neuron's platform",
            "see `logitdiff doctor`, and check VLLM_PLUGINS and VLLM_TARGET_DEVICE",
        )
    return Platform(job)


def _common_options(job: Job) -> dict[str, Any]:
    _check_names(job.engine_options)
    options: dict[str, Any] = {
        "model": job.lora.base or job.setup.model_dir,
        "dtype": job.dtype,
    }
    if job.seq_len:
        options["max_model_len"] = job.seq_len
    if job.lora.adapters:
        options.update(enable_lora=True, max_loras=len(job.lora.adapters))
    options.update(job.engine_options)
    # vLLM takes a checkpoint that names no class for an embedding model.
    usual_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(job.checkpoint.get("model_type"))
    if usual_class and not job.checkpoint.get("architectures"):
        options = with_hf_overrides(options, {"architectures": [usual_class]})
    # These change what is returned, and not what is computed.
    return {**options, "max_logprobs": -1, "logprobs_mode": "raw_logits"}


def _check_names(options: dict[str, Any]) -> None:
    known = [field.name for field in fields(EngineArgs)]
    for name in options:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            remedy = f"did you mean {near[0]}?" if near else "see `vllm serve --help=all`"
            raise Failure("missing", f"this vLLM has no engine option named {name}", remedy)
    if "model" in options:
        message = "the engine option `model` would run another model than the one that is judged"
        raise Failure("missing", message, "name it with --model")
    if "logprobs_mode" not in known:
        raise Failure("missing", "this vLLM cannot return logits", "upgrade it to 0.11 or newer")


def _configure(options: dict[str, Any]) -> Any:
    # vLLM and its plugins write into the tables that they are given.
    try:
        return EngineArgs(**copy.deepcopy(options)).create_engine_config(AS_SERVED)
    except (TypeError, ValueError) as error:
        message = f"vLLM refuses this configuration: {error}"
        raise Failure("missing", message, "correct the engine options, or the model") from error
