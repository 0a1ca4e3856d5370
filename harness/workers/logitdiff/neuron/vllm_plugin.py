"""vllm-neuron as a stack of the `neuron` backend, which the vLLM worker drives."""

from __future__ import annotations

import os

from ..engine import Description, Engine
from ..vllm.job import Job as VllmJob
from ..vllm.launch import launch
from ..vllm.options import with_neuron_config
from .job import Job


def start(job: Job) -> Engine:
    job.export_compiler_flags()
    if job.compiler_flags:
        gap = (
            "That the compiler flags took effect: vllm-neuron passes a list of its own, and ours "
            "go in NEURON_CC_FLAGS. For -O, use the engine option optimization_level"
        )
        job.reporter.describe(Description(not_checked=[gap]))
    # The plugin keeps its graphs under this, and knows which of them a start can reuse.
    os.environ["VLLM_CACHE_ROOT"] = job.artifact
    own = dict(job.stack_options)
    if job.buckets:
        own.setdefault("num_batched_tokens_buckets", sorted(job.buckets))
    options = with_neuron_config({**job.engine_options, "tensor_parallel_size": job.tp}, own)
    engine_job = VllmJob(
        job.setup, job.shape, job.reporter, options, job.seq_len, job.continuous, on_neuron=True
    )
    return launch(engine_job)
