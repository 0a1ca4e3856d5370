"""Faults planted in transformers: is each caught, located and named, and how soon?"""

import sys
from functools import partial
from pathlib import Path

from . import peers, rows
from .bench import GPT2, SMOL, Bench, Jobs, Json, outcome, short

ROWS, STEPS = 8, 24


def cases(bench: Bench) -> list[tuple[str, str]]:
    """Each model, with the name of each fault that it can have."""
    from .torch_faults import FAULTS, WITHOUT_ROPE

    real = [(SMOL, name) for name in FAULTS] + [(GPT2, name) for name in WITHOUT_ROPE]
    return real + [(bench.tiny("llama"), name) for name in FAULTS]


def jobs(bench: Bench) -> Jobs:
    named = {f"{short(model)}-{name}": (model, name) for model, name in cases(bench)}
    return {job: partial(measure, bench, *case) for job, case in named.items()}


def reference_jobs(bench: Bench) -> Jobs:
    from .torch_faults import FAULTS

    return {f"{short(SMOL)}-{name}": partial(by_transformers, bench, name) for name in FAULTS}


def captured(bench: Bench, model: str, name: str) -> Path:
    from . import torch_engine
    from .torch_faults import FAULTS

    job = f"{short(model)}-{name}"
    prompts = bench.sample.draw(job, ROWS)
    make = partial(torch_engine.capture, model=model, prompts=prompts, steps=STEPS)
    return bench.input(f"{job}.safetensors", partial(make, plant=FAULTS[name].plant))


def onsets(report: Json) -> list[int | None]:
    flagged = [row for finding in report["findings"] for row in finding["rows"]]
    steps = [[row["step"] for row in flagged if row["slot"] == slot] for slot in range(ROWS)]
    return [min(own, default=None) for own in steps]


def by_transformers(bench: Bench, name: str) -> Json:
    flags = ["--reference", "transformers", "--reference-python", sys.executable]
    report = check(bench, captured(bench, SMOL, name), SMOL, *flags)
    return {**outcome(report), "onsets": onsets(report)}


def measure(bench: Bench, model: str, name: str) -> Json:
    from .torch_faults import FAULTS

    fault, capture = FAULTS[name], captured(bench, model, name)
    given = rows.add_reference(bench, rows.from_capture(capture), model, "bf16")
    width = max(len(row.prompt) for row in given)
    report = check(bench, capture, model)
    return {
        **outcome(report),
        "model": short(model),
        "cause": fault.cause,
        "truth": [fault.onset(r.slot, len(r.prompt), width - len(r.prompt)) for r in given],
        "onsets": onsets(report),
        "horizon": first_horizon(bench, capture, model) if report["findings"] else None,
        "tokens_alone": tokens_alone(bench, capture, model),
        "peers": peers.judge(given),
    }


def check(bench: Bench, capture: Path, model: str, *flags: str) -> Json:
    with bench.scratch() as out:
        return bench.report("check", capture, "--model", model, "--out", out, *flags)


def tokens_alone(bench: Bench, capture: Path, model: str) -> Json:
    from safetensors.torch import load_file, save_file

    kept = {name: tensor for name, tensor in load_file(capture).items() if name != "logits"}
    with bench.scratch() as folder:
        save_file(kept, folder / "tokens.safetensors")
        return outcome(check(bench, folder / "tokens.safetensors", model))


def first_horizon(bench: Bench, capture: Path, model: str) -> int:
    """The fewest steps of the capture in which the fault is caught, as an index of HORIZONS."""
    from safetensors.torch import load_file, save_file

    whole = load_file(capture)
    with bench.scratch() as folder:
        for index, steps in enumerate(peers.HORIZONS[:-1]):
            cut = {name: whole[name][:, :steps].contiguous() for name in ("tokens", "logits")}
            save_file({**whole, **cut}, folder / "cut.safetensors")
            if (
                check(bench, folder / "cut.safetensors", model, "--search-budget", "0")["verdict"]
                == "fail"
            ):
                return index
    return len(peers.HORIZONS) - 1
