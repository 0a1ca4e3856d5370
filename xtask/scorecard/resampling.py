"""Writes healthy engines' errors step by step, for the judge's tests to resample."""

import json
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from .bench import GPT2, SMOL, Bench, Jobs, Json, short

FIXTURE = Path(__file__).resolve().parents[2] / "golden/statistics/healthy.safetensors"


def jobs(bench: Bench) -> Jobs:
    return {"fixture": partial(write, bench)}


def write(bench: Bench) -> Json:
    """Each engine is [row, step, (head, plain, peak), (error, noise)]."""
    from . import torch_engine

    engines = [(SMOL, "eager", 64), (GPT2, "sdpa", 64)]
    engines += [(bench.tiny("llama"), "eager", 512), (bench.tiny("mixtral"), "sdpa", 256)]
    tensors = {}
    for model, kernel, steps in engines:
        name = f"{short(model)}-{kernel}"
        make = partial(torch_engine.capture, model=model, prompts=bench.sample.draw(name, 8))
        capture = bench.input(f"{name}.safetensors", partial(make, steps=steps, attention=kernel))
        with bench.scratch() as out:
            bench.call("check", capture, "--model", model, "--out", out)
            [path] = out.glob("stats/*")
            with safe_open(path, "numpy") as file:
                stored = json.loads(bytes(file.get_tensor("json")))
        errors = [[it["errors"] for it in row["steps"]] for row in stored["rows"]]
        channels = ("head", "plain", "peak")
        gauges = [
            [[[it[c]["error"], it[c]["noise"]] for c in channels] for it in row] for row in errors
        ]
        tensors[name] = np.array(gauges, np.float16)
    FIXTURE.parent.mkdir(exist_ok=True)
    save_file(tensors, FIXTURE)
    return {}
