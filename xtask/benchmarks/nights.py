"""What a long row, a failure, a second night and a single core cost."""

import json
import shutil
import sys
from pathlib import Path

from scorecard.rows import trace_indexes

from . import speed
from .process import Bench, measure

LONG_ROW, LONG_STEPS = 4096, 16


def ratio(bench: Bench, name: str, ours: float, other: float) -> None:
    bench.note(name, f"{ours:.2f} s", f"{other:.2f} s", f"{ours / other:.2f}")


def record_long_row(bench: Bench, name: str, *flags: str) -> Path:
    [ids], out = speed.prompts(1, LONG_ROW - LONG_STEPS), bench.folder / name
    file = speed.scenario(bench.folder / "long.toml", [ids], LONG_STEPS, "free", "bf16")
    bench.logitdiff("record", file, "--backend", "sim", "--out", out, *flags)
    return out


def long_row(bench: Bench) -> None:
    run, job = record_long_row(bench, "long"), bench.folder / "long.json"
    [[row]] = (index["rows"] for index in trace_indexes(run))
    job.write_text(json.dumps([[row["prompt_tokens"] + row["tokens"][:-1], LONG_STEPS]]))
    ours = bench.logitdiff("judge", run).seconds
    theirs = float(speed.torch_side("score-twice", job).output)
    ratio(bench, "transformers' two passes of a 4,096-token row, against ours", theirs, ours)
    least = float(speed.torch_side("least-seconds", job).output)
    ratio(bench, "Its matrix products at the best rates measured, against ours", least, ours)


def failing_long_row(bench: Bench) -> None:
    folder = bench.folder
    healthy = bench.logitdiff("judge", record_long_row(bench, "healthy")).seconds
    record_long_row(bench, "failing", "--inject", f"tile-edge:at={LONG_ROW - LONG_STEPS + 5}")
    failing = bench.logitdiff(
        "judge", folder / "failing", code=1, awaited=folder / "failing/report.json"
    )
    ratio(bench, "The verdict if that row fails, against a healthy run", failing.until, healthy)
    ratio(bench, "The whole failing run, against a healthy run", failing.seconds, healthy)


def second_night(bench: Bench) -> None:
    """The changed device is another engine altogether."""
    folder, record = bench.folder, ["record", "nightly", "--batch", "1,4", "--backend"]
    bench.logitdiff(*record, "sim", "--out", folder / "first")
    bench.logitdiff(
        *record, "transformers", "--python", sys.executable, "--out", folder / "changed"
    )
    for name, copy in (("first", "unchanged"), ("changed", "forgotten")):
        shutil.copytree(folder / name, folder / copy)
    rows = [row for index in trace_indexes(folder / "first") for row in index["rows"]]
    jobs = [[row["batch"], row["prompt_tokens"], len(row["tokens"])] for row in rows]
    (folder / "night.json").write_text(json.dumps(jobs))
    theirs = float(speed.torch_side("generate-rows", folder / "night.json").output)
    bench.logitdiff("judge", folder / "first")
    changed = bench.logitdiff("judge", folder / "changed", remembers=True).seconds
    forgotten = bench.logitdiff("judge", folder / "forgotten").seconds
    bench.logitdiff("golden", "accept", folder / "first")
    unchanged = bench.logitdiff("judge", folder / "unchanged").seconds
    ratio(bench, "Generating `nightly` in both dtypes, against judging it again", theirs, unchanged)
    ratio(bench, "The same, against judging a changed device", theirs, changed)
    ratio(bench, "Judging that device, against doing so with goldens alone", changed, forgotten)


def failing_rows(bench: Bench) -> None:
    """The first judging also writes a golden for each forced row, at the disk's own pace."""
    model = bench.folder / "tiny"
    bench.logitdiff("tiny-model", model)

    def seconds(count: int) -> list[float]:
        out, file = bench.folder / f"rows-{count}", bench.folder / "prompts.json"
        prompts = [{"ids": [3 + it % 250 for it in ids]} for ids in speed.prompts(count // 2, 3)]
        file.write_text(json.dumps(prompts))
        flags = ["--model", model, "--prompts", file, "--batch", 32, "--steps", 3, "--out", out]
        bench.logitdiff("record", "--backend", "sim", "--inject", "row-stride", *flags)
        runs = (out, shutil.copytree(out, f"{out}-again"))
        return [bench.logitdiff("judge", it, code=1, cache=f"cache-{count}").seconds for it in runs]

    many, few = seconds(40_000), seconds(4000)
    ratio(bench, "Judging 40,000 failing rows, against 4,000", many[0], few[0])
    ratio(bench, "The same, with goldens in place", many[1], few[1])


def shrinking(bench: Bench) -> None:
    for batch in ("1,4", "1,4,32"):
        out, cache = bench.folder / f"shrinking-{batch}", f"cache-{batch}"
        run = ["run", "--backend", "sim", "--inject", "row-stride", "--batch", batch, "--out", out]
        failing = bench.logitdiff(*run, code=1, cache=cache).seconds
        ours = bench.logitdiff("shrink", out, cache=cache, remembers=True).seconds
        ratio(bench, f"`shrink` of `row-stride` at batch {batch}, against that run", ours, failing)


def cores(bench: Bench) -> None:
    """Amdahl's serial share, from one core against all."""
    rows, out = speed.prompts(speed.ROWS, speed.PROMPT), bench.folder / "cores"
    file = speed.scenario(bench.folder / "cores.toml", rows, speed.STEPS, "free", "bf16")
    bench.logitdiff("record", file, "--backend", "sim", "--out", out)

    def seconds(threads: int) -> float:
        copy = Path(shutil.copytree(out, f"{out}-{threads}"))
        shutil.rmtree(bench.folder / "cache/logitdiff/recent", ignore_errors=True)
        command = ["env", f"RAYON_NUM_THREADS={threads}", bench.binary, "judge", copy]
        return measure(*command, cache=bench.folder / "cache").seconds

    one, two = seconds(1), seconds(2)
    bench.note(
        "Serial share of judging", f"{one:.2f} s", f"{two:.2f} s", f"{2 * two / one - 1:.2f}"
    )
