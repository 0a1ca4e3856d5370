"""How faint a fault each rule catches. Strength is halved until the fault is lost to all."""

import json
from functools import partial

from . import peers, planted, rows
from .bench import SMOL, Bench, Jobs, Json, outcome, short

HEALTHY_RUNS = {"tiny": 30, "real": 4}
# The first strength, and how many halvings follow.
TINY = {
    "pad-leak": (2**-4, 7),
    "row-stride": (2**-3, 7),
    "kv-scale:values": (2**-2, 7),
    "kv-scale:keys": (2**-2, 7),
    "decode-position": (2**-1, 7),
    "rope-config": (2**-2, 8),
    "rope-switch:at=24": (2**-4, 8),
    "rope-precision:angles": (2**4, 7),
    "attn-precision": (2**3, 6),
    # Below this, the junk is smaller than the live values.
    "idle-row-bleed": (2**-6, 5),
}
REAL = {
    "row-stride": (2**-4, 5),
    "kv-scale:values": (2**-2, 5),
    "decode-position": (2**-1, 5),
    "rope-config": (2**-2, 5),
}


def jobs(bench: Bench) -> Jobs:
    jobs: Jobs = {}
    for size, model, faults in (("tiny", bench.tiny("llama"), TINY), ("real", SMOL, REAL)):
        for turn in range(HEALTHY_RUNS[size]):
            job = f"{size}-healthy-{turn}"
            jobs[job] = partial(measure, bench, job, model, None, 0)
        for fault, (first, count) in faults.items():
            # A limit that fails these prompts without the fault would seem to catch any strength.
            control = partial(measure, bench, f"{size}-{fault}", model, fault, 0)
            jobs[f"{size}-{fault.replace(':', '-')}-absent"] = control
            for strength in (first / 2**halvings for halvings in range(count)):
                # All strengths of a fault meet the same prompts.
                run = partial(measure, bench, f"{size}-{fault}", model, fault, strength)
                jobs[f"{size}-{fault.replace(':', '-')}-{strength}"] = run
    return jobs


def measure(bench: Bench, draw: str, model: str, fault: str | None, strength: float) -> Json:
    """One free pass, shaped like the captures from transformers."""
    schedule = "partial" if fault == "idle-row-bleed" else "ragged"
    lines = [f"steps = {planted.STEPS}", "[[workloads]]", 'passes = ["free"]']
    lines += [f'schedule = "{schedule}"']
    for text in bench.sample.draw(draw, planted.ROWS):
        lines += ["[[prompts]]", f"text = {json.dumps(text, ensure_ascii=False)}"]
    with bench.scratch() as folder:
        (folder / "scenario.toml").write_text("\n".join(lines))
        flags = [
            "--model",
            model,
            "--batch",
            planted.ROWS,
            "--keep-traces",
            "--out",
            folder / "run",
        ]
        if fault and strength:
            flags += ["--inject", f"{fault}{',' if ':' in fault else ':'}strength={strength}"]
        report = bench.report("run", folder / "scenario.toml", "--backend", "sim", *flags)
        given = rows.add_reference(bench, rows.from_run(folder / "run"), model, "bf16")
    result = {"model": short(model), "fault": fault if strength else None, "strength": strength}
    return {**result, **outcome(report), "peers": peers.judge(given)}
