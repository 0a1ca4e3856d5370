"""Ratios to transformers on SmolLM2-135M. Ours is always a whole process."""

import json
import random
import sys
from pathlib import Path

from scorecard.rows import trace_indexes

from .process import Bench, Usage, measure

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS, PROMPT, STEPS, VOCABULARY = 32, 16, 64, 49152


def torch_side(task: str, path: Path) -> Usage:
    return measure(sys.executable, Path(__file__).with_name("torch_side.py"), task, MODEL, path)


def prompts(count: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [[rng.randrange(200, 20_000) for _ in range(length)] for _ in range(count)]


def scenario(path: Path, rows: list[list[int]], steps: int, passes: str, dtype: str) -> Path:
    lines = [f"dtype = '{dtype}'", f"batch = [{min(len(rows), ROWS)}]", f"steps = {steps}"]
    lines += ["[[workloads]]", f"passes = ['{passes}']"]
    path.write_text("\n".join(lines + [f"[[prompts]]\nids = {ids}" for ids in rows]))
    return path


def compare(bench: Bench, name: str, ours: Usage, theirs: float, their_memory: float) -> None:
    memory = f"{ours.megabytes:.0f} and {their_memory:.0f} MB"
    bench.note(
        name, f"{ours.seconds:.1f} s", f"{theirs:.1f} s", f"{theirs / ours.seconds:.1f}", memory
    )


def scoring(bench: Bench) -> None:
    """Final states and the steps' logits in f32, with nothing cached."""
    run = bench.folder / "nightly"
    bench.logitdiff("record", "nightly", "--backend", "sim", "--batch", "1,4", "--out", run)
    nightly = {
        (tuple(row["prompt_tokens"] + (row["forced"] or row["tokens"])[: steps - 1]), steps)
        for index in trace_indexes(run)
        for row in index["rows"]
        for steps in [len(row["tokens"])]
    }
    dense = [(ids, STEPS) for ids in prompts(ROWS, PROMPT + STEPS)]
    for name, rows in (
        ("32 unrelated rows", dense),
        ("`nightly`'s distinct rows", sorted(nightly)),
    ):
        (bench.folder / "rows.json").write_text(json.dumps(rows))
        ends = bench.folder / "ends.json"
        ends.write_text(json.dumps([{"prompt": ids, "last": steps} for ids, steps in rows]))
        ours = bench.logitdiff("logits", "--model", MODEL, "--prompts", ends)
        theirs = torch_side("score", bench.folder / "rows.json")
        compare(bench, f"Scoring {name}", ours, float(theirs.output), theirs.megabytes)


def judging(bench: Bench) -> None:
    rows, folder = prompts(ROWS, PROMPT), bench.folder
    (folder / "prompts.json").write_text(json.dumps(rows))
    generating = torch_side("generate", folder / "prompts.json")
    capture = folder / "capture.safetensors"
    ours = bench.logitdiff("check", capture, "--model", MODEL, "--out", folder / "c", cache="cold")
    theirs = torch_side("rescore", capture)
    compare(
        bench,
        "Cold `check`, against one pass in each dtype",
        ours,
        theirs.seconds,
        theirs.megabytes,
    )

    goldens = ["--goldens", folder / "goldens"]
    for passes in ("forced", "free"):
        file = scenario(folder / f"{passes}.toml", rows, STEPS, passes, "bf16")
        bench.logitdiff("golden", "build", file, *goldens)
        bench.logitdiff("record", file, "--backend", "sim", "--out", folder / passes)
        ours = bench.logitdiff("judge", folder / passes, *goldens)
        name = f"Judging the {passes} pass, against generating in each dtype"
        compare(bench, name, ours, float(generating.output), generating.megabytes)
    size = sum(path.stat().st_size for path in (folder / "goldens").glob("states/*"))
    logits = ROWS * STEPS * VOCABULARY * 4
    sizes = [f"{bytes / 1e6:.1f} MB" for bytes in (size, logits)]
    bench.note("Goldens, against f32 logits", *sizes, f"{logits / size:.0f}", "")
