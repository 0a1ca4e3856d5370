"""Writes healthy engines' steps, for the judge's tests to resample."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from .bench import GPT2, GRANITE, SMOL, Bench, Jobs, Json, short

FIXTURE = Path(__file__).resolve().parents[2] / "golden/statistics/healthy-steps.safetensors"
ROWS, STEPS = 32, 32
# Small faults whose direction a healthy error is held against: a gain on each module of that name.
GAINS = ("v_proj|c_attn", "k_proj|ln_1", "o_proj|attn.c_proj", "post_attention_layernorm|ln_2")


def jobs(bench: Bench) -> Jobs:
    return {"fixture": partial(write, bench)}


def write(bench: Bench) -> Json:
    """Each engine is [row, step, 19]: error and noise in three channels, the spread, the near-tie,
    the pick as it is without logits, and the cosines with GAINS."""
    engines = [(SMOL, "eager", "bf16"), (GPT2, "sdpa", "bf16"), (GRANITE, "sdpa", "bf16")]
    engines += [(bench.tiny(it), "sdpa", "bf16") for it in ("llama", "gemma3", "mixtral-4")]
    engines += [(bench.tiny(it), "sdpa", "bf16") for it in ("mixtral-8", "qwen3_moe-64")]
    engines += [(bench.tiny(it), "sdpa", "f16") for it in ("qwen2", "mixtral-top1")]
    FIXTURE.parent.mkdir(exist_ok=True)
    save_file({f"{short(it[0])}-{it[2]}": of_engine(bench, *it) for it in engines}, FIXTURE)
    return {}


def of_engine(bench: Bench, model: str, kernel: str, dtype: str) -> Any:
    from safetensors.torch import load_file
    from safetensors.torch import save_file as save_tensors

    from . import torch_engine

    name = f"{short(model)}-{kernel}-{dtype}"
    rng = bench.sample.rng(name)
    prompts = [" ".join(rng.sample(bench.sample.texts, 1 + row % 2)) for row in range(ROWS)]
    make = partial(torch_engine.capture, model=model, prompts=prompts, steps=STEPS, dtype=dtype)
    path = bench.input(f"{name}.safetensors", partial(make, attention=kernel))
    capture = load_file(path)

    def steps(file: Path) -> list[list[Json]]:
        with bench.scratch() as out:
            bench.call("check", file, "--model", model, "--dtype", dtype, "--out", out)
            [stats] = out.glob("stats/*")
            with safe_open(stats, "numpy") as stored:
                return [it["steps"] for it in json.loads(bytes(stored.get_tensor("json")))["rows"]]

    with bench.scratch() as folder:
        save_tensors({k: it for k, it in capture.items() if k != "logits"}, folder / "tokens")
        rows = zip(steps(path), steps(folder / "tokens"), cosines(model, capture), strict=True)
    whole = [list(map(_values, *row)) for row in rows]
    return np.array([row for row in whole if len(row) == STEPS], np.float16)


def _values(step: Json, alone: Json, cosines: list[float]) -> list[float]:
    gauges = [step["errors"][c][k] for c in ("head", "plain", "peak") for k in ("error", "noise")]
    tie, pick = step.get("near_tie", {"margin": 0, "swing": 0}), alone["pick"]
    picked = [pick["shortfall"], pick["noise"], *pick["others"]]
    return [*gauges, step["spread"], tie["margin"], tie["swing"], *picked, *cosines]


def cosines(model: str, capture: Json) -> list[list[list[float]]]:
    """By row, step and gain, in the column space of the head."""
    import torch
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    head = loaded.get_output_embeddings().weight.detach()
    basis = torch.linalg.qr(head - head.mean(0)).Q
    ids = torch.cat([capture["input_ids"], capture["tokens"][:, :-1]], 1)
    mask = torch.nn.functional.pad(capture["attention_mask"], (0, STEPS - 1), value=1)

    def logits(is_changed: Callable[[str], bool]) -> Any:
        changed = [it for name, it in loaded.named_modules() if is_changed(name)]
        hooks = [it.register_forward_hook(lambda _, __, out: 1.02 * out) for it in changed]
        with torch.no_grad():
            positions = (mask.cumsum(-1) - 1).clamp(min=0)
            out = loaded(ids, attention_mask=mask, position_ids=positions, logits_to_keep=STEPS)
        for hook in hooks:
            hook.remove()
        return out.logits @ basis

    exact = logits(lambda name: False)
    error = capture["logits"].float() @ basis - exact
    effects = [logits(partial(_ends_with, gain.split("|"))) - exact for gain in GAINS]
    return torch.stack([torch.cosine_similarity(error, it, -1) for it in effects], -1).tolist()


def _ends_with(endings: list[str], name: str) -> bool:
    return name.endswith(tuple(endings))
