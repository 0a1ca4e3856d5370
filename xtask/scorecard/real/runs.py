"""Runs the built-in scenarios on each bug's bad and fixed release, told only how it is served."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..bench import Bench, Jobs, Json
from ..prompts import SETS
from . import catalogue, checkpoints, releases, servers
from .catalogue import Bug

SCENARIOS = ("quick", "nightly", "sweep")
# A sweep's cost on a CPU grows with the square of this. `nightly` has rows of 900 tokens.
SWEEP_LENGTH = 640


@contextmanager
def backend(bug: Bug, release: str, folder: Path) -> Iterator[list[str]]:
    if bug.engine != "transformers":
        with servers.serving(bug, release) as url:
            yield ["--backend", "openai", "--url", url]
        return
    python = releases.python_with(release, folder)
    options = bug.options.get("load", {}) | bug.options.get("generate", {})
    flags = [f"--engine-option={key}={json.dumps(value)}" for key, value in options.items()]
    yield ["--backend", "transformers", "--python", str(python), *flags]


def check(bench: Bench, bug: Bug, release: str) -> Json:
    """Stops at the first scenario that fails. A release passes only if it passes them all."""
    model, verdicts = checkpoints.checkpoint(bug), {}
    errors: list[Json] = []
    folder = bench.results / "runs" / f"{bug.name}-{release}"
    folder.mkdir(parents=True, exist_ok=True)
    with backend(bug, release, folder) as flags:
        # llama.cpp keeps its cache, and the inputs of its attention, in f16.
        dtype = "f16" if bug.engine == "llama.cpp" else "f32"
        flags += ["--model", str(model), "--dtype", dtype, "--reference-python", sys.executable]
        for scenario in SCENARIOS:
            own = [f"--out={folder / scenario}", "--keep-traces", "--json"]
            own += [f"--seq-len={SWEEP_LENGTH}"] if scenario == "sweep" else []
            command = [str(bench.binary), "run", scenario, *flags, *own]
            report = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
            verdicts[scenario] = report.get("verdict", "refused")
            errors += filter(None, [*report.get("errors", []), report.get("error")])
            if verdicts[scenario] == "fail":
                break
    keys = ("summary", "region", "cause", "location")
    return {
        "bug": bug.name,
        "release": release,
        "is_fixed": release == bug.fixed,
        "truth": bug.at or bug.fault,
        "verdicts": verdicts,
        "findings": [{key: it.get(key) for key in keys} for it in report.get("findings", [])],
        "errors": [it["message"] for it in errors],
    }


def jobs(bench: Bench) -> Jobs:
    half = next(name for name, sample in SETS.items() if sample is bench.sample)
    return {
        f"{bug.name}-{release}": partial(check, bench, bug, release)
        for bug in catalogue.load(half)
        for release in filter(None, [bug.bad, bug.fixed])
    }
