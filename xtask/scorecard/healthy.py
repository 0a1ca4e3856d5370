"""Healthy runs: on the simulator with tiny models, and on independent engines with real ones."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from . import peers, planted, rows
from .bench import DISTILGPT2, GPT2, MIXTURES, SMOL, SMOL_CHAT, Bench, Jobs, Json, outcome, short

DTYPES = ("f32", "f16", "bf16")
FAMILIES = "llama gpt2 mistral qwen2 qwen3 gemma3 phi3 granite mixtral qwen3_moe"
SEEDS = 19
EXTRAS: tuple[list[str], ...] = (
    *[[]] * 6,
    ["--batching", "static"],
    ["--temperature", "0.8", "--top-p", "0.9"],
    ["--temperature", "1", "--top-k", "20"],
    ["--weights", "int8"],
    ["--weights", "fp8"],
    ["--kv-cache", "fp8"],
    ["--kv-cache", "int8"],
)


def simulated_jobs(bench: Bench) -> Jobs:
    cases = product(FAMILIES.split(), DTYPES, range(SEEDS))
    return {"-".join(map(str, case)): partial(simulated, bench, *case) for case in cases}


def simulated(bench: Bench, family: str, dtype: str, seed: int) -> Json:
    job = f"{family}-{dtype}-{seed}"
    rng = bench.sample.rng(job)
    flags = ["--model", bench.tiny(family, seed), "--dtype", dtype, *rng.choice(EXTRAS)]
    flags += ["--batch", rng.choice(["1", "4", "1,4", "3,8", "1,4,32"])]
    flags += ["--steps", str(rng.choice([4, 16, 32, 64])), "--seed", str(rng.randrange(10**6))]
    with bench.scratch() as folder:
        prompts = folder / "prompts.json"
        prompts.write_text(json.dumps(bench.sample.draw(job, rng.choice([1, 3, 8, 12]))))
        flags += ["--prompts", str(prompts), "--out", str(folder / "run")]
        report = bench.report("run", "--backend", "sim", *flags)
    return {**outcome(report), "command": report["command"]}


def independent_jobs(bench: Bench) -> Jobs:
    jobs: Jobs = {}
    models = (SMOL, SMOL_CHAT, GPT2, DISTILGPT2)
    for model, dtype, kernel, turn in product(models, DTYPES, ("eager", "sdpa"), range(2)):
        job = f"transformers-{kernel}-{short(model)}-{dtype}-{turn}"
        jobs[job] = partial(in_transformers, bench, job, model, dtype, kernel)
    for model, dtype in product(models[:2], DTYPES):
        job = f"optimum-neuron-{short(model)}-{dtype}"
        jobs[job] = partial(recorded, bench, job, model, dtype, in_optimum_neuron)
    for model, turn in product(models[:2], range(3)):
        job = f"llama-server-{short(model)}-f16-{turn}"
        jobs[job] = partial(recorded, bench, job, model, "f16", in_llama_server)
    return jobs


def tiny_jobs(bench: Bench) -> Jobs:
    shapes = (
        [(32, 32)] * 50
        + [(2, 1024)] * 30
        + [(rows, n) for rows in (1, 4, 8, 12) for n in (4, 16, 32, 64)] * 20
    )
    return {
        f"{n}-{rows}x{steps}": partial(tiny, bench, n, rows, steps)
        for n, (rows, steps) in enumerate(shapes)
    }


def tiny(bench: Bench, index: int, count: int, steps: int) -> Json:
    from . import torch_engine

    rng, families = bench.sample.rng(f"tiny-{index}"), FAMILIES.split()
    # transformers rotates Phi-3's whole batch by its longest row, which is no healthy engine.
    families.remove("phi3")
    families += MIXTURES
    family = families[index % len(families)]
    model = bench.tiny(family, rng.randrange(4))
    dtype, kernel = rng.choice(["bf16", "bf16", "f16", "f32"]), rng.choice(["eager", "sdpa"])
    prompts = [
        " ".join(rng.sample(bench.sample.texts, rng.choice([1, 1, 2]))) for _ in range(count)
    ]
    make = partial(torch_engine.capture, model=model, prompts=prompts, steps=steps, dtype=dtype)
    capture = bench.input(f"tiny-{index}.safetensors", partial(make, attention=kernel))
    report = planted.check(bench, capture, model, "--dtype", dtype)
    shape = "1,024 steps" if steps > 1000 else "batch 32" if count == 32 else "up to 12 rows"
    shape = "experts" if "moe" in family or "mixtral" in family else shape
    return {"engine": f"transformers, tiny models, {shape}", "dtype": dtype, **outcome(report)}


def in_transformers(bench: Bench, job: str, model: str, dtype: str, kernel: str) -> Json:
    from . import torch_engine

    prompts = bench.sample.draw(job, planted.ROWS)
    make = partial(torch_engine.capture, model=model, prompts=prompts, steps=planted.STEPS)
    capture = bench.input(f"{job}.safetensors", partial(make, dtype=dtype, attention=kernel))
    result = {"engine": f"transformers, {kernel}", "model": short(model), "dtype": dtype}
    if dtype == "bf16":
        given = rows.add_reference(bench, rows.from_capture(capture), model, dtype)
        return {
            **result,
            **outcome(planted.check(bench, capture, model)),
            "peers": peers.judge(given),
        }
    return {**result, **outcome(planted.check(bench, capture, model, "--dtype", dtype))}


Recorder = Callable[[Bench, str, Path, list[object]], None]


def recorded(bench: Bench, job: str, model: str, dtype: str, record: Recorder) -> Json:
    def make(out: Path) -> None:
        prompts = out.with_name("prompts.json")
        prompts.write_text(json.dumps(bench.sample.draw(job, 4)))
        flags = ["--model", model, "--dtype", dtype, "--batch", 4, "--steps", 16]
        record(bench, model, out.parent, [*flags, "--prompts", prompts, "--out", out])

    with bench.scratch() as folder:
        shutil.copytree(bench.input(job, make), folder / "run")
        report = bench.report("judge", folder / "run")
    engine = record.__name__.removeprefix("in_").replace("_", "-")
    return {"engine": engine, "model": short(model), "dtype": dtype, **outcome(report)}


def in_llama_server(bench: Bench, model: str, scratch: Path, flags: list[object]) -> None:
    import llama_cpp

    with llama_cpp.server(llama_cpp.converted(model), log=scratch / "server.log") as url:
        bench.call("record", "--backend", "openai", "--url", url, *flags)


def in_optimum_neuron(bench: Bench, model: str, scratch: Path, flags: list[object]) -> None:
    import neuron_stacks

    python, environment = neuron_stacks.optimum_neuron()
    backend = ["--backend", "neuron", "--python", python, "--tp", 1, "--seq-len", 48]
    env = {name: str(value) for name, value in environment.items()}
    bench.call("record", *backend, *flags, env=env)
