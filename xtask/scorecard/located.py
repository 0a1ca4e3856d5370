"""Faults drawn at random in transformers: do the logits alone give the right place, or none?"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from . import planted
from .bench import GPT2, GRANITE, SMOL, Bench, Jobs, Json, outcome

TRAINED = {"SmolLM2-135M": (SMOL, 10), "gpt2": (GPT2, 8), "granite": (GRANITE, 2)}
# Families that candle lacks, which transformers replays.
STAND_INS = ("gemma2", "olmo2", "gpt_neox", "starcoder2", "olmoe")
TINY = ("llama", "gpt2", "qwen3", "gemma3", "phi3", "granite", "mixtral", "qwen3_moe")
ATTENTION = re.compile(r"attn|attention\b|input_layernorm|ln_1")
CAUSES_OF_KEYS = {"rope": "rope-config", "rotary": "rope-config", "window": "window"}
CAUSES_OF_KEYS |= {"topk": "router-weights", "routed": "router-weights"}


def jobs(bench: Bench) -> Jobs:
    counts = {name: count for name, (_, count) in TRAINED.items()}
    counts |= {f"like-{it}": 4 for it in STAND_INS} | {f"tiny-{it}": 10 for it in TINY}
    return _jobs(bench, "any", counts)


def no_edit_jobs(bench: Bench) -> Jobs:
    return _jobs(
        bench, "no-edit", {"SmolLM2-135M": 4, "gpt2": 4} | {f"tiny-{it}": 8 for it in TINY}
    )


def _jobs(bench: Bench, family: str, counts: dict[str, int]) -> Jobs:
    return {
        f"{name}-{n}": partial(measure, bench, name, family, n)
        for name, count in counts.items()
        for n in range(count)
    }


def _model(bench: Bench, name: str) -> str:
    kind, _, family = name.partition("-")
    if kind == "like":
        flags = ["--like", family, "--python", sys.executable]
        return str(bench.input(name, lambda to: bench.call("tiny-model", to, *flags)))
    return bench.tiny(family) if kind == "tiny" else TRAINED[name][0]


def measure(bench: Bench, name: str, family: str, number: int) -> Json:
    job, model = f"{family}-{name}-lot-{number}", _model(bench, name)
    rng = bench.sample.rng(job)
    lot = rng.random()

    def write(folder: Path) -> None:
        from . import torch_damage as torch

        def draw(loaded: Any) -> torch.Fault:
            if family == "any":
                # A model may have no key that matters enough.
                if lot < 0.2 and rng.random() < 0.9:
                    return torch.of_a_key(loaded, rng)
                return torch.of_a_weight(loaded, rng, [*torch.LIKE_EDITS, *torch.NO_EDITS], False)
            if lot < 0.2:
                return torch.Fault(rng.choice([*torch.OF_THE_PROMPT]))
            return torch.of_a_weight(loaded, rng, [*torch.NO_EDITS], lot < 0.65)

        folder.mkdir()
        texts = bench.sample.draw(job, len(bench.sample.texts))
        fault = torch.capture(folder, model, texts, rng, draw)
        fault["is_like_edit"] = fault["damage"] in torch.LIKE_EDITS
        (folder / "fault.json").write_text(json.dumps(fault))

    folder = bench.input(f"located-{job}", write)
    fault = json.loads((folder / "fault.json").read_text())
    flags = ["--reference-python", sys.executable]
    try:
        report = planted.check(bench, folder / "capture.safetensors", model, *flags)
    except RuntimeError as error:
        # In a capture, wrongly scaled logits cannot be told from a temperature.
        if "holds processed scores" not in str(error):
            raise
        report = {"verdict": "refused", "findings": [], "batches": [{"level": None}]}
    marks = {mark(fault, finding) for finding in report["findings"]}
    return {
        **outcome(report),
        "model": name,
        "fault": {key: it for key, it in fault.items() if key != "tensors"},
        "suspected": [finding["suspected"] for finding in report["findings"]],
        "mark": next((it for it in ("wrong", "right", "layer") if it in marks), "none"),
    }


def mark(fault: Json, finding: Json) -> str:
    """Whether the finding is "right", "wrong", right only in part ("layer"), or names "none"."""
    location, key = finding["location"] or {}, fault["config"] or ""
    causes = [cause for word, cause in CAUSES_OF_KEYS.items() if word in key]
    if finding["cause"] not in [None, *causes, *["weight-mapping"] * fault["is_like_edit"]]:
        return "wrong"
    if not location:
        return "none"
    # Two keys that act alike are both in the summary, and neither is the location.
    if key and not location["config"] and f"{key}`" in location["summary"]:
        return "layer"
    if key or location["config"]:
        is_same = key.split(".")[-1] == (location["config"] or "").split(".")[-1]
        return "right" if is_same else "wrong"
    if not fault["tensor"] or not location["module"]:
        return "wrong"
    (layer, tensor), (named_layer, module) = split(fault["tensor"]), split(location["module"])
    names = [split(name)[1] for name in fault["tensors"]]
    if layer != named_layer:
        return "wrong"
    if not module:
        return "layer"
    # A module that holds weights itself must be the very one. Anything larger is a block.
    if f"{module}.weight" in names or location["tensor"]:
        return "right" if stem(module) in stem(tensor) else "wrong"
    return "right" if is_attention(module, names) == is_attention(tensor, names) else "wrong"


def split(name: str) -> tuple[str | None, str]:
    """The layer, and the name within it."""
    found = re.search(r"\.(\d+|\*)(\.|$)(.*)", name)
    return (found[1], found[3]) if found else (None, name)


def stem(name: str) -> str:
    """transformers renames and joins the tensors of experts as it loads them."""
    name = re.sub(r"^(block_sparse_moe|mlp)\.", "", name)
    name = re.sub(r"^(experts|input_linear|output_linear).*", "experts", name)
    return re.sub(r"^(router|gate\b).*", "router", name)


def is_attention(name: str, names: list[str]) -> bool:
    follows_its_block = any("post_feedforward" in it for it in names)
    return follows_its_block if "post_attention" in name else bool(ATTENTION.search(name))
