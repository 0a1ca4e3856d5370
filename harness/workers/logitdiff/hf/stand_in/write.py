"""Writes a stand-in."""

from __future__ import annotations

import copy
import json
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers

from ...engine import Failure
from ..loading import empty_weights
from . import families, keys, vocabulary, weights
from .shrink import Values, shrink

MOST_PARAMETERS = 500e6
# A stand-in has plain weights, and no code of its own.
DROPPED = ("quantization_config", "compression_config", "auto_map")


def answer(job: dict[str, Any]) -> dict[str, Any]:
    """Lists the families, or writes one model. A model's failure does not end the process."""
    if "folder" not in job:
        versions = [torch.__version__, transformers.__version__]
        return {"families": families.names(), "versions": versions}
    transformers.logging.disable_progress_bar()
    others = Path(job["folder"]), job.get("seed", 0), job.get("changes", {})
    try:
        like(job["config"], *others) if "config" in job else of_family(job["family"], *others)
    except Failure as failure:
        return {"error": str(failure), "remedy": failure.remedy}
    except Exception as error:
        traceback.print_exc()
        why = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return {
            "error": f"transformers {transformers.__version__} fails on its small config: {why}",
            "remedy": "mend the key at fault with --config, or use another transformers",
        }
    return {}


def like(published: Values, folder: Path, seed: int, changes: Values) -> None:
    given = {key: value for key, value in published.items() if key not in DROPPED}
    small = {**shrink(given, _config(given)), **changes}
    model = _model(small, seed)
    _save(model, folder)
    # Engines read the published file, which transformers would rewrite in its own dialect.
    small["architectures"] = small.get("architectures") or [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(small, indent=2) + "\n")


def of_family(name: str, folder: Path, seed: int, changes: Values) -> None:
    default = _config({"model_type": name})
    given = {"model_type": name, **families.numbers(default)}

    def small(switches: Values) -> Values:
        return {**shrink({**given, **switches}, _config({**given, **switches})), **changes}

    def keeps_tensors(switch: Values) -> bool:
        """An engine refuses tensors that it does not expect, and would then check nothing."""
        try:
            return _shapes(small(switch)) == shapes
        except Exception:
            return False

    shapes = _shapes(small({}))
    switches = [it for it in families.switches(default).items() if keeps_tensors(dict([it]))]
    while True:
        try:
            return _save(_model(small(dict(switches)), seed), folder)
        except Exception:
            # Some switches have no working code behind them.
            if not switches:
                raise
            switches.pop()


def _save(model: Any, folder: Path) -> None:
    # Its settings for generating are not what is checked, and transformers refuses some of them.
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    text = getattr(model.config, "text_config", None) or model.config
    vocabulary.write(folder, getattr(text, "unpadded_vocab_size", None) or text.vocab_size)


def _config(values: Values) -> Any:
    kind = values.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise Failure(
            "missing",
            f"transformers {transformers.__version__} does not know the model type {kind!r}",
            "check its spelling, or install a newer transformers",
        )
    return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(values))


def _build(values: Values) -> Any:
    """A wrapper is built whole, towers included, as its checkpoints are."""
    config = _config(values)
    wrappers = getattr(transformers, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", ())
    if keys.parts(config) and type(config) in wrappers:
        return transformers.AutoModelForImageTextToText.from_config(config).float()
    return transformers.AutoModelForCausalLM.from_config(config).float()


def _shapes(values: Values) -> dict[str, Any]:
    with empty_weights():
        return {name: tensor.shape for name, tensor in _build(values).named_parameters()}


def _model(values: Values, seed: int) -> Any:
    shapes = _shapes(values)
    if sum(shape.numel() for shape in shapes.values()) > MOST_PARAMETERS:
        largest = max(shapes, key=lambda name: shapes[name].numel())
        raise Failure(
            "missing",
            f"it would stay large: {largest} has the shape {list(shapes[largest])}",
            "lower the key that sets this size with --config",
        )
    torch.manual_seed(seed)
    model = _build(values).eval()
    weights.draw(model)
    return model.to(torch.bfloat16)
