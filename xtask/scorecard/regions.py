"""Gross faults under a random condition, in an engine of its own: is the region that condition?"""

import json
import random
from functools import partial
from pathlib import Path

from .bench import Bench, Jobs, Json

FAULTS = 50
SCENARIO = """
batch = [1, 4, 8]
steps = 20

[[workloads]]
name = "together"

[[workloads]]
name = "staggered"
schedule = "staggered"
passes = ["forced"]
"""
LENGTHS = (3, 5, 8, 12, 17, 23, 30, 38, 47, 57)


def jobs(bench: Bench) -> Jobs:
    return {str(index): partial(measure, bench, index) for index in range(FAULTS)}


def draw_term(feature: str, rng: random.Random) -> Json:
    low, high = {"slot": (1, 6), "live": (2, 7), "step": (1, 15), "padding": (1, 30)}.get(
        feature, (6, 55)
    )
    first, every = rng.randint(low, high), rng.choice([2, 3, 4, 8])
    choices: list[Json] = [{"from": first}, {"from": first}, {"to": first}]
    choices += [{"from": first, "to": first + (high - low) // 3}]
    choices += [{"every": every, "offset": rng.randrange(every)}] * (
        feature in ("slot", "step", "position")
    )
    choices += [{"in": rng.sample(range(low, high + 1), 2)}] * (feature in ("slot", "live"))
    named: dict[str, Json] = {
        "batch": {"in": rng.sample([1, 4, 8], rng.randint(1, 2))},
        "pass": {"in": [rng.choice(["forced", "free"])]},
    }
    return named.get(feature) or rng.choice(choices)


def holds(region: Json, step: Json) -> bool:
    def is_met(term: Json, value: int | str) -> bool:
        if isinstance(value, str) or "in" in term:
            return value in term["in"]
        is_on_time = value % term.get("every", 1) == term.get("offset", 0)
        return is_on_time and term.get("from", 0) <= value <= term.get("to", value)

    return all(is_met(term, step[feature]) for feature, term in region.items())


def measure(bench: Bench, index: int) -> Json:
    rng, model = bench.sample.rng(f"regions-{index}"), bench.tiny("llama")
    features = ["batch", "slot", "live", "prompt_length", "position", "step", "padding", "pass"]
    prompts = [[rng.randrange(3, 500) for _ in range(length)] for length in LENGTHS]
    scenario = SCENARIO + "".join(f"\n[[prompts]]\nids = {ids}\n" for ids in prompts)
    while True:
        region = {it: draw_term(it, rng) for it in rng.sample(features, rng.randint(1, 3))}
        with bench.scratch() as folder:
            (folder / "scenario.toml").write_text(scenario)
            report, steps = run(folder, model, region, rng.uniform(0.15, 1))
        wrong = [step for step in steps if holds(region, step)]
        # A condition that nothing meets, or that everything does, has no region to find.
        if 0 < len(wrong) < len(steps):
            break
    found = [it["region"] for it in report["findings"]]
    inside = [step for step in steps if len(found) == 1 and holds(found[0], step)]
    held = sum(holds(region, step) for step in inside)
    is_right = held == len(wrong) and 20 * (len(inside) - held) <= len(steps) - len(wrong)
    summaries = [it["summary"] for it in report["findings"]]
    return {"is_right": is_right, "planted": region, "found": found, "summaries": summaries}


def run(folder: Path, model: str, region: Json, size: float) -> tuple[Json, list[Json]]:
    """The report, and the features of every step that the engine computed."""
    import logitdiff

    from .torch_engine import ONE_AT_A_TIME
    from .torch_slots import SlotEngine

    steps = []

    def damage(step: Json) -> float:
        steps.append(step)
        return size if holds(region, step) else 0

    flags: Json = {"model": model, "dtype": "bf16", "search_budget": 0, "out": folder / "run"}
    with ONE_AT_A_TIME:
        logitdiff.run(SlotEngine(model, damage), folder / "scenario.toml", quiet=True, **flags)
    return json.loads((folder / "run/report.json").read_text()), steps
