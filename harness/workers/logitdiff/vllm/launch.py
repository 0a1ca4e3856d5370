"""Prepares the environment, and only then imports vLLM, which reads it on import."""

from __future__ import annotations

import os

from ..engine import Engine
from .job import Job


def launch(job: Job) -> Engine:
    # The engine must wait for our schedule, which it does only in this process.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # The first step of a new shape may compile, and logitdiff has a time limit of its own.
    os.environ.setdefault("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "86400")
    with job.reporter.phase("load", "Starting vLLM"):
        from .startup import start

        return start(job)
