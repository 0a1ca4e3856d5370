"""What the search for a cause adds to a `check`, for faults planted in transformers."""

import json
from collections.abc import Callable
from typing import Any

from scorecard.prompts import REPORT

from .nights import LONG_ROW, LONG_STEPS, ratio
from .process import Bench
from .speed import MODEL

Plant = Callable[[Any], object]


def compare(bench: Bench, prompts: list[str], steps: int, faults: dict[str, Plant]) -> None:
    from scorecard.torch_engine import capture

    def check(code: int, plant: Plant) -> tuple[float, Any]:
        path, out = bench.folder / "search.safetensors", bench.folder / "search"
        capture(path, MODEL, prompts, steps, attention="sdpa", plant=plant, threads=2)
        flags = ["--model", MODEL, "--out", out]
        seconds = bench.logitdiff("check", path, *flags, code=code).seconds
        return seconds, json.loads((out / "report.json").read_text())["findings"]

    healthy, _ = check(0, lambda engine: None)
    for name, plant in faults.items():
        seconds, (first, *_) = check(1, plant)
        answer = first["cause"] or (first["location"] or {}).get("module") or "no answer"
        ratio(bench, f"`check` with {name} ({answer}), against a healthy one", seconds, healthy)


def wrong_tensors(bench: Bench) -> None:
    def changed(name: str, change: Callable[[Any], Any]) -> Plant:
        def plant(engine: Any) -> None:
            weight = engine.model.get_parameter(f"model.layers.{name}.weight")
            weight.copy_(change(weight).clone())

        return plant

    faults = {
        "a transposed matrix": changed("20.self_attn.o_proj", lambda it: it.T),
        "a matrix's rows rolled": changed("14.mlp.up_proj", lambda it: it.roll(7, 0)),
        "noise in a matrix": changed("9.mlp.up_proj", lambda it: it + 0.3 * it.flip(0, 1)),
    }
    compare(bench, [*REPORT], 32, faults)


def damaged_cache(bench: Bench) -> None:
    def plant(engine: Any) -> None:
        def damage(inputs: dict[str, Any]) -> None:
            for layer in inputs["cache"].layers[20:] if engine.step == 6 else []:
                layer.values.mul_(0.5)

        engine.before_step = damage

    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(" ".join(REPORT) * 20).input_ids[: LONG_ROW - LONG_STEPS]
    faults: dict[str, Plant] = {"a long row's cache halved in ten layers": plant}
    compare(bench, [str(tokenizer.decode(ids))], LONG_STEPS, faults)
