"""The paths that go through transformers, each against the least that a script of it would do."""

import json
import sys
from pathlib import Path

from . import speed
from .nights import ratio
from .process import Bench, Usage, measure

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PYTHONS = ["--python", sys.executable, "--reference-python", sys.executable]


def script(task: str, model: object, *arguments: object) -> Usage:
    program = Path(__file__).with_name("torch_side.py")
    return measure(sys.executable, program, task, model, *arguments)


def granite(bench: Bench) -> None:
    """4 rows of 24 steps. Each run starts with an empty cache of logitdiff's own."""
    prompts, capture = bench.folder / "prompts.json", bench.folder / "capture.safetensors"
    prompts.write_text(json.dumps(speed.prompts(4, speed.PROMPT)))
    script("generate", GRANITE, prompts, 24)
    theirs = script("rescore", GRANITE, capture).seconds
    check = ["check", capture, "--model", GRANITE, "--out", bench.folder / "granite"]
    ours = bench.logitdiff(*check, cache="granite-candle").seconds
    ratio(bench, "Granite's `check`, against its two passes in transformers", ours, theirs)
    check += ["--reference", "transformers", *PYTHONS[2:]]
    ours = bench.logitdiff(*check, cache="granite").seconds
    ratio(bench, "Granite's `check --reference transformers`, against its two passes", ours, theirs)
    limited = bench.logitdiff(*check, "--max-memory", "4GB", cache="granite-limited")
    memory = f"{limited.megabytes:.0f} MB, or {limited.with_mapped:.0f} with mapped pages"
    bench.note("The same with `--max-memory 4GB`", f"{limited.seconds:.1f} s", memory)


def tiny_run(bench: Bench) -> None:
    model = bench.folder / "tiny"
    bench.logitdiff("tiny-model", model)
    script("load", model)
    theirs = script("load", model).seconds
    run = ["run", "--backend", "transformers", "--model", model, "--out", bench.folder / "t"]
    for reference in ("candle", "transformers"):
        ours = bench.logitdiff(*run, *PYTHONS, "--reference", reference).seconds
        name = f"A tiny `run --backend transformers` judged by {reference}, against one load"
        ratio(bench, name, ours, theirs)


def families(bench: Bench) -> None:
    """From an empty cache, so that building the stand-ins counts. Some fail, by real bugs."""
    flags = ["--backend", "transformers", *PYTHONS, "--out", bench.folder / "families", "--json"]
    usage = bench.logitdiff("run", "families", *flags, cache="families", code=1)
    count = len(json.loads(usage.output)["runs"])
    bench.note(
        f"`run families`, of {count}",
        f"{usage.seconds:.0f} s",
        f"{usage.seconds / count:.2f} s each",
    )
