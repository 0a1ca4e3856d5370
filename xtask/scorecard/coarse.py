"""Healthy devices that round coarsely: declared, recognised and accepted."""

import json
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import planted
from .bench import SMOL, Bench, Jobs, Json, outcome, short

if TYPE_CHECKING:
    from .torch_engine import Engine

BROKEN_SLOT, BROKEN_STEP = 5, 12
LLAMA_CPP = {
    "q8_0": ("--numerics llama-cpp-q8_0", "Q8_0", []),
    "q4_k_m": ("--numerics llama-cpp-q4_k_m", "Q4_K_M", []),
    "q8_0-cache": ("--kv-cache int8:32", None, ["-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on"]),
}
Plant = Callable[["Engine"], object]


def jobs(bench: Bench) -> Jobs:
    from .torch_numerics import EMULATED, REAL

    tiny = bench.tiny("llama")
    cases = [(tiny, name) for name in EMULATED | REAL] + [(SMOL, name) for name in REAL]
    found: Jobs = {f"{short(m)}-{name}": partial(in_torch, bench, m, name) for m, name in cases}
    for name in LLAMA_CPP:
        found[f"{short(SMOL)}-llama-server-{name}"] = partial(in_llama_server, bench, name)
    return found


def break_slot(engine: "Engine") -> None:
    earlier = engine.before_step

    def destroy(inputs: dict[str, Any]) -> None:
        earlier(inputs)
        for layer in inputs["cache"].layers if engine.step == BROKEN_STEP else []:
            layer.values[BROKEN_SLOT] = layer.values[BROKEN_SLOT].roll(1, -1)

    engine.before_step = destroy


def capture(
    bench: Bench, job: str, model: str, *plants: Plant, dtype: str = "bf16", drawn_as: str = ""
) -> Path:
    from . import torch_engine

    prompts = bench.sample.draw(drawn_as or job, planted.ROWS)
    make = partial(torch_engine.capture, model=model, prompts=prompts, steps=planted.STEPS)
    make = partial(make, dtype=dtype, plant=lambda engine: [plant(engine) for plant in plants])
    return bench.input(f"{job}.safetensors", make)


def is_placed(report: Json) -> bool:
    own = [finding["rows"] for finding in report["findings"] if not finding["uniform"]]
    return any(
        [row["slot"] for row in rows] == [BROKEN_SLOT] and abs(rows[0]["step"] - BROKEN_STEP) <= 1
        for rows in own
    )


def declared_and_not(judge: Callable[[list[str]], Json], flags: str) -> Json:
    """`judge` gives the report under some flags, with the dtype always declared."""
    undeclared = judge([])
    offers = [it.get("declare") for it in undeclared["findings"]]
    offered = next(filter(None, offers), None)
    return {
        "declared": outcome(judge(flags.split())),
        "undeclared": outcome(undeclared),
        "offered": offered and {"flags": " ".join(offered), **outcome(judge(offered))},
    }


def in_torch(bench: Bench, model: str, name: str) -> Json:
    from .torch_numerics import EMULATED, REAL

    device, job = (EMULATED | REAL)[name], f"{short(model)}-{name}"

    def judge(path: Path, flags: list[str]) -> Json:
        dtype = [] if "--dtype" in flags else ["--dtype", device.dtype]
        return planted.check(bench, path, model, *dtype, *flags)

    healthy = capture(bench, job, model, device.plant, dtype=device.dtype)
    broken = capture(bench, f"{job}-broken", model, device.plant, break_slot, dtype=device.dtype)
    result = declared_and_not(partial(judge, healthy), device.flags)
    return {**result, "is_real": name in REAL, "slot_placed": is_placed(judge(broken, []))}


def in_llama_server(bench: Bench, name: str) -> Json:
    import llama_cpp

    flags, quantisation, server_flags = LLAMA_CPP[name]
    model = llama_cpp.quantised(SMOL, quantisation) if quantisation else llama_cpp.converted(SMOL)
    with bench.scratch() as folder:
        (folder / "prompts.json").write_text(json.dumps(bench.sample.draw(name, 8)))
        with llama_cpp.server(model, *server_flags, log=folder / "server.log") as url:
            run: list[object] = ["run", "--backend", "openai", "--url", url, "--model", SMOL]
            run += ["--batch", 4, "--steps", 16, "--prompts", folder / "prompts.json"]

            def judge(more: list[str]) -> Json:
                dtype = [] if "--dtype" in more else ["--dtype", "f16"]
                return bench.report(*run, "--out", folder / "run", *dtype, *more)

            return {**declared_and_not(judge, flags), "is_real": True, "slot_placed": None}


def uniform_jobs(bench: Bench) -> Jobs:
    from .torch_uniform import FAULTS

    sizes = [1.4 * 14 ** (index / 19) for index in range(20)]
    bench.sample.rng("uniform").shuffle(sizes)
    cases = enumerate(zip([*FAULTS] * 2, sizes, strict=True))
    return {
        f"{name}-{n}": partial(uniform, bench, f"{name}-{n}", name, it) for n, (name, it) in cases
    }


def uniform(bench: Bench, job: str, name: str, times: float) -> Json:
    from .torch_uniform import sized

    model = bench.tiny("llama")
    report = planted.check(bench, capture(bench, job, model, sized(model, name, times)), model)
    excuses = [it for it in report["findings"] if it["cause"] == "rounding" or it.get("declare")]
    return {**outcome(report), "excused": bool(excuses)}


def accepted_jobs(bench: Bench) -> Jobs:
    return {"truncation": partial(truncation, bench), "int4": partial(int4_weights, bench)}


def accept(bench: Bench, label: str, path: Path, model: str) -> float:
    with bench.scratch() as out:
        report = bench.report("check", path, "--model", model, "--label", label, "--out", out)
        bench.call("golden", "accept", out, "--reason", "Checked by other means", "--replace")
    return outcome(report)["level"]


def truncation(bench: Bench) -> Json:
    from .torch_numerics import TRUNCATION
    from .torch_uniform import sized

    model, label = bench.tiny("llama"), ["--label", "truncation"]
    nights = [capture(bench, f"truncation-{seed}", model, TRUNCATION) for seed in range(21)]
    level = accept(bench, "truncation", nights[0], model)
    result: Json = {"level": level}
    result["passed"] = sum(
        planted.check(bench, it, model, *label)["verdict"] == "pass" for it in nights[1:]
    )
    for name, fault in {"slot": break_slot, "rows": sized(model, "mlp-scale", 2 * level)}.items():
        broken = capture(bench, f"truncation-{name}", model, TRUNCATION, fault)
        with bench.scratch() as folder:
            for version, path in enumerate([*nights[1:4], broken, broken]):
                (folder / str(version)).symlink_to(path)
            check = [bench.binary, "check", "--model", model, *label, "--out", folder / "run"]
            test = f"{shlex.join(map(str, [*check, folder]))}/{{version}}"
            search = ["--versions", "0,1,2,3,4", "--test", test, "--out", folder / "search"]
            result[f"bisected_{name}"] = bench.report("bisect", *search)["first_bad"] == "3"
    return result


def int4_weights(bench: Bench) -> Json:
    from .torch_numerics import EMULATED
    from .torch_uniform import FAULTS, sized

    model, plant = bench.tiny("llama"), EMULATED["weights-int4:32"].plant
    level = accept(bench, "int4", capture(bench, "int4", model, plant), model)

    def caught(name: str) -> bool:
        fault = sized(model, name, level / 5)
        path = capture(bench, f"int4-{name}", model, plant, fault, drawn_as="int4")
        return planted.check(bench, path, model, "--label", "int4")["verdict"] == "fail"

    return {"level": level, "caught": sum(map(caught, FAULTS)), "faults": len(FAULTS)}
