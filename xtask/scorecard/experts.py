"""Mixtures of experts: trained ones in transformers, and tiny ones in the simulator."""

import sys
from functools import partial
from itertools import product

from . import planted
from .bench import GRANITE, Bench, Jobs, Json, outcome

REFERENCES = {
    "candle": ["--reference", "candle"],
    "transformers": ["--reference", "transformers", "--reference-python", sys.executable],
}
SIMULATED = (
    *("tile-edge:dropped,at=24", "row-stride", "pad-leak", "decode-position", "rope-layout"),
    *("rope-config", "kv-scale:values", "kv-scale:keys", "weight-mapping", "token-feedback"),
    *("router-weights", "last-logit-index", "prefix-resume:at=16", "pad-write", "stale-slot"),
    *("chunked-prefill:unwritten,at=12", "row-stride:slot=3", "rope-switch:at=24"),
    *("draft-rollback", "preemption"),
)


def healthy_jobs(bench: Bench) -> Jobs:
    return {f"granite-{turn}": partial(trained, bench, f"granite-{turn}") for turn in range(10)}


def jobs(bench: Bench) -> Jobs:
    from .torch_experts import FAULTS

    # Each adds this many times the healthy error to it.
    sizes = [1.8, 3.0]
    found: Jobs = {}
    for name, times in product(FAULTS, sizes):
        job = f"granite-{name}-{times}"
        found[job] = partial(trained, bench, job, name, times)
    for model, fault in product(("mixtral-4", "mixtral-8", "qwen3_moe-64"), SIMULATED):
        found[f"{model}-{fault}"] = partial(simulated, bench, model, fault)
    return found


def trained(bench: Bench, job: str, fault: str | None = None, times: float = 0) -> Json:
    from . import torch_engine
    from .torch_experts import sized

    prompts = bench.sample.draw(job, planted.ROWS)
    make = partial(torch_engine.capture, model=GRANITE, prompts=prompts, steps=planted.STEPS)
    plant = partial(sized, fault, times) if fault else lambda engine: None
    capture = bench.input(f"{job}.safetensors", partial(make, attention="sdpa", plant=plant))
    # Without the search for a cause, which has no part in the verdict.
    check = partial(planted.check, bench, capture, GRANITE, "--search-budget", "0")
    outcomes = {name: outcome(check(*flags)) for name, flags in REFERENCES.items()}
    return {"engine": "transformers, trained experts", **outcomes["candle"], "by": outcomes}


def simulated(bench: Bench, family: str, fault: str) -> Json:
    seed = bench.sample.rng(f"{family}-{fault}").randrange(10**6)
    flags = ["--backend", "sim", "--model", bench.tiny(family), "--batch", "1,4", "--seed", seed]
    with bench.scratch() as out:
        flags += ["--inject", fault, "--search-budget", 0, "--out", out]
        return {"model": family, **outcome(bench.report("run", *flags))}
