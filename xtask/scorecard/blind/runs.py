"""Runs `nightly` on engines whose faults were planted without sight of the replays."""

import threading
from functools import partial

import logitdiff
import torch
from transformers import AutoModelForCausalLM

from ..bench import Bench, Jobs, Json, outcome
from ..prompts import SETS
from . import report, tuning
from .engine import Healthy, HealthyExperts, HealthyMistral

# While it loads a model, transformers changes state that all threads share.
LOADING = threading.Lock()


def measure(bench: Bench, engine: type[Healthy]) -> Json:
    with LOADING:
        folder = bench.tiny(engine.family)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
    with bench.scratch() as scratch:
        found = logitdiff.run(
            engine(model),
            "nightly",
            model=folder,
            dtype="bf16",
            batch=[1, 4],
            out=scratch / "run",
            quiet=True,
        ).data
    suspected = [finding["suspected"] for finding in found["findings"]]
    return {**outcome(found), "cause": engine.cause, "suspected": suspected}


def jobs(bench: Bench) -> Jobs:
    faults = report.ENGINES if bench.sample is SETS["report"] else tuning.ENGINES
    controls: list[type[Healthy]] = [Healthy, HealthyMistral, HealthyExperts]
    return {
        f"{engine.cause or 'healthy'}-{engine.__name__}": partial(measure, bench, engine)
        for engine in controls + faults
    }
