"""Injected faults under `nightly`: caught, located and named?

The truth is the same run without the fault: a row is clean if it is bit-equal there, and its
onset is the first step that is not.
"""

import json
import math
import random
from functools import partial
from pathlib import Path

from . import rows
from .bench import DISTILGPT2, SMOL, Bench, Jobs, Json, outcome, short

DRAWS = 8
NEEDS_BATCH_32 = ("index-wrap",)
# The others run on distilgpt2, which is cheaper.
NEEDS_LLAMA = ("row-stride", "rope-config", "rope-layout", "rope-precision", "rope-switch")
NEEDS_LLAMA_TOO = ("attn-precision", "decode-position", "detokenize")
# Where the first changed step is no cliff: the error builds up, or shows only by chance.
GRADUAL = (
    *("rope-config", "rope-precision", "attn-precision", "window", "sampler-row-state"),
    *("rng-reseeded", "rng-shared", "rng-stuck"),
    *("temperature-ignored", "top-k-ignored", "top-p-ignored"),
)
# No small real model has a sliding window or experts.
NEEDS_FAMILY = {"window": "mistral", "router-weights": "qwen3_moe"}
ONSETS = {
    "tile-edge": (20, 130),
    "prefix-resume": (8, 64),
    "rope-switch": (24, 70),
    "token-feedback": (2, 7),
    "preemption": (2, 7),
    "draft-rollback": (2, 7),
    "chunked-prefill": (8, 64),
    "index-wrap": (24, 30),
}


def catalogue(bench: Bench) -> list[Json]:
    return [about for about in json.loads(bench.call("faults", "--json")) if about["can_inject"]]


def real_jobs(bench: Bench) -> Jobs:
    jobs: Jobs = {}
    for kind in (about["name"] for about in catalogue(bench)):
        model = SMOL if kind in NEEDS_LLAMA + NEEDS_LLAMA_TOO else DISTILGPT2
        model = bench.tiny(NEEDS_FAMILY[kind]) if kind in NEEDS_FAMILY else model
        batch = "1,4,32" if kind in NEEDS_BATCH_32 else "1,4"
        jobs[kind] = partial(measure, bench, model, kind, batch, 0)
    return jobs


def drawn_jobs(bench: Bench) -> Jobs:
    jobs: Jobs = {}
    for about in catalogue(bench):
        for turn in range(DRAWS):
            rng = bench.sample.rng(f"{about['name']}-{turn}")
            fault = draw(about, rng)
            family = rng.choice(["llama", "qwen3", "granite"])
            family = "qwen3" if "rope-config:variant=unscaled" in fault else family
            family = NEEDS_FAMILY.get(about["name"], family)
            batch = "1,4,32" if about["name"] in NEEDS_BATCH_32 else rng.choice(["1,4", "1,5"])
            job = partial(measure, bench, bench.tiny(family), fault, batch, turn % 2)
            jobs[f"{about['name']}-{turn}"] = job
    return jobs


def draw(about: Json, rng: random.Random) -> str:
    settings = []
    if about["variants"]:
        settings.append(f"variant={rng.choice(about['variants'])}")
    if about["strength"]:
        low, high = (1, 8) if about["name"] in GRADUAL[1:] else (0.1, 1)
        settings.append(f"strength={math.exp(rng.uniform(math.log(low), math.log(high))):.3f}")
    if about["at"]:
        settings.append(f"at={rng.randint(*ONSETS[about['name']])}")
    if about["slot"]:
        settings.append(
            f"slot={rng.randint(*((24, 31) if about['name'] in NEEDS_BATCH_32 else (1, 3)))}"
        )
    return f"{about['name']}:{','.join(settings)}"


def measure(bench: Bench, model: str, fault: str, batch: str, turn: int) -> Json:
    seed = bench.sample.rng(f"nightly-{turn}").randrange(10**6)
    flags = ["nightly", "--backend", "sim", "--model", model, "--batch", batch, "--seed", seed]

    def record_healthy(to: Path) -> None:
        bench.call("record", *flags, "--out", to.with_name("run"))
        to.write_text(json.dumps(rows.trace_indexes(to.with_name("run"))))

    name = f"healthy-{bench.results.name}-{short(model)}-{batch}-{seed}.json"
    healthy = json.loads(bench.input(name, record_healthy).read_text())
    with bench.scratch() as out:
        report = bench.report("run", *flags, "--inject", fault, "--keep-traces", "--out", out)
        pairs = zip(_rows(healthy), _rows(rows.trace_indexes(out)), strict=True)
        truth = [_first_difference(*pair) for pair in pairs]
    onsets: dict[int, int] = {}
    for row in (row for finding in report["findings"] for row in finding["rows"]):
        onsets[row["row"]] = min(row["step"], onsets.get(row["row"], row["step"]))
    pairs_found = [(step, truth[row]) for row, step in onsets.items()]
    # Damaged text has no step in a trace.
    errors = [found - true for found, true in pairs_found if true is not None and true >= 0]
    return {
        **outcome(report),
        "fault": fault,
        "model": short(model),
        "changed": sum(onset is not None for onset in truth),
        "flagged": len(onsets),
        "clean_blamed": sum(true is None for _, true in pairs_found),
        "onsets": len(errors),
        "onsets_within_one": sum(abs(error) <= 1 for error in errors),
    }


def _rows(indexes: list[Json]) -> list[tuple[list[tuple[int, int]], str]]:
    """For each row, each step's token and checksum of its logits, and the row's text."""
    return [
        (list(zip(row["tokens"], [r["checksum"] for r in records], strict=True)), row["text"])
        for index in indexes
        for row, records in zip(index["rows"], index["records"], strict=True)
    ]


def _first_difference(healthy: tuple[list, str], faulty: tuple[list, str]) -> int | None:
    steps = enumerate(zip(healthy[0], faulty[0], strict=True))
    return next((step for step, (a, b) in steps if a != b), None if healthy == faulty else -1)
