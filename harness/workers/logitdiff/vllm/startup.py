"""Starts the engine as it is served, or as forcing needs it."""

from __future__ import annotations

import copy
import difflib
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor.abstract import Executor

from ..engine import Failure
from .description import describe
from .engine import VllmEngine
from .job import Job
from .neuron import Neuron
from .platform import Platform

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
# Some defaults, such as the size of a prefill chunk, differ between the server and `LLM`.
AS_SERVED = UsageContext.OPENAI_API_SERVER


def start(job: Job) -> VllmEngine:
    platform = _platform(job)
    options = platform.served_options(_common_options(job))
    served = _configure(options)
    forcing = platform.forcing(options, served)
    forces = job.shape.forced or not forcing.changes
    config = _configure(forcing.configure(options)) if forces else served
    _check(config, job)
    with platform.starting():
        engine = LLMEngine(
            config, Executor.get_class(config), log_stats=False, usage_context=AS_SERVED
        )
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
        "dtype": DTYPES[job.setup.dtype],
    }
    if architecture := _missing_architecture(job.setup.model_dir):
        options["hf_overrides"] = {"architectures": [architecture]}
    if job.seq_len:
        options["max_model_len"] = job.seq_len
    if job.lora.adapters:
        options.update(enable_lora=True, max_loras=len(job.lora.adapters))
    options.update(job.engine_options)
    # These change what is returned, and not what is computed.
    return {**options, "max_logprobs": -1, "logprobs_mode": "raw_logits"}


def _missing_architecture(model_dir: str) -> str | None:
    """vLLM takes a checkpoint that names no class for an embedding model."""
    config = json.loads(Path(model_dir, "config.json").read_bytes())
    if config.get("architectures"):
        return None
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type"))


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


def _check(config: Any, job: Job) -> None:
    dtype = str(config.model_config.dtype).replace("torch.", "")
    length, width = config.model_config.max_model_len, config.scheduler_config.max_num_seqs
    if dtype != DTYPES[job.setup.dtype]:
        message = f"vLLM would run in {dtype}, and be judged as {job.setup.dtype}"
        raise Failure("missing", message, "choose the dtype with --dtype")
    if length < job.shape.longest_row:
        message = f"a row of {job.shape.longest_row} tokens outgrows max_model_len {length}"
        raise Failure("missing", message, "lower --steps, or raise the length")
    if width < job.rows:
        message = f"max_num_seqs is {width}, and {job.rows} rows are to run together"
        raise Failure("missing", message, "raise it, or lower --batch")
    if config.parallel_config.data_parallel_size > 1:
        message = "data-parallel replicas need vLLM's server"
        raise Failure("missing", message, "check one replica, or use --backend openai")
