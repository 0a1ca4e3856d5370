"""Compares what an engine ended up with to what it was asked for."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..engine import Failure
from .job import Job

# The parts of vLLM's config that hold engine options under their own names.
SECTIONS = ("model_config", "cache_config", "scheduler_config", "parallel_config")


def check_config(config: Any, job: Job) -> None:
    dtype = _name(config.model_config.dtype)
    length, width = config.model_config.max_model_len, config.scheduler_config.max_num_seqs
    if dtype != job.dtype:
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


def check_weights(engine: Any, job: Job) -> None:
    """A platform's own model may take its dtype from elsewhere than vLLM's config."""
    for dtype in engine.collective_rpc(_dtype_of_weights):
        if dtype not in (None, job.dtype):
            message = f"the engine loaded the model in {dtype}, and would be judged as {job.dtype}"
            raise Failure("missing", message, "choose that dtype with --dtype")


def _dtype_of_weights(worker: Any) -> str | None:
    """Runs on each rank. Codes of 8 bits or fewer are left out, since they are quantised."""
    model = getattr(getattr(worker, "model_runner", None), "model", None)
    sizes: Counter[str] = Counter()
    for weights in getattr(model, "parameters", list)():
        if weights.is_floating_point() and weights.element_size() > 1:
            sizes[_name(weights.dtype)] += weights.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def overruled(config: Any, job: Job) -> list[str]:
    """The user's switches and sizes that vLLM or its platform replaced, for "Not checked"."""
    sections = [config, *(getattr(config, name) for name in SECTIONS)]
    gaps = []
    for name, asked in job.engine_options.items():
        found = next((getattr(it, name) for it in sections if hasattr(it, name)), None)
        # -1 leaves a size to vLLM, and the number of logprobs is ours to set.
        is_fixed = isinstance(asked, int) and asked >= 0 and name != "max_logprobs"
        if is_fixed and isinstance(found, int) and found != asked:
            gaps.append(f"The engine option {name}={asked}: vLLM ran with {found}")
    return gaps


def _name(dtype: Any) -> str:
    return str(dtype).replace("torch.", "")
