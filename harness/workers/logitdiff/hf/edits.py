"""The reference under an edit of its config or its tensors, and the outline that edits use."""

from __future__ import annotations

import json
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
import transformers

from .sides import Sides

OLDER_ROPE_KEYS = {"rope_theta", "rope_scaling", "rope_local_base_freq"}


class Editor:
    def __init__(self, sides: Sides) -> None:
        self.sides = sides
        self.rebuilt: tuple[Any, Any] = (None, None)
        """The last model with another config, after that config and its dtype."""

    def logits(self, dtype: str, row: dict[str, Any], edit: Any, start: int) -> torch.Tensor:
        """Of the row's steps, with the tokens from position `start` on under `edit`."""
        plain, steps = self.sides[dtype], len(row["tokens"]) + 1 - row["prompt_length"]
        ids = torch.tensor([row["tokens"]], device=plain.device)
        start, parts, past = min(start, ids.shape[1] - 1), [], {}
        if start:
            before = _forward(plain, ids[:, :start], start, steps, use_cache=True)
            parts, past = [before.logits[0]], {"past_key_values": before["past_key_values"]}
        with self._edited(dtype, edit) as model:
            after = _forward(model, ids[:, start:], ids.shape[1], steps, bool(past), **past)
        return torch.cat([*parts, after.logits[0]])[-steps:].cpu()

    def outline(self) -> dict[str, Any]:
        """The weights before the head in running order, and the config's unwritten values."""
        model = self.sides["f32"]
        names = {weight: name for name, weight in model.named_parameters()}
        with _FirstUses() as uses:
            _forward(model, torch.zeros(1, 4, dtype=torch.long, device=model.device), 4, 1, False)
        head = set(model.get_output_embeddings().parameters())
        head -= set(model.get_input_embeddings().parameters())
        weights = [
            {"name": names[it], "shape": list(it.shape), "offset": _offset(model, names[it])}
            for it in uses.weights
            if it in names and it not in head
        ]
        return {"weights": weights, "defaults": self._defaults(model.config)}

    def _defaults(self, config: Any) -> dict[str, Any]:
        file = json.loads(Path(self.sides.setup.model_dir, "config.json").read_text("utf-8-sig"))
        own = file.get("text_config") or file
        idle = {*transformers.PretrainedConfig().to_dict(), *own}
        values = (getattr(config, "text_config", None) or config).to_dict()
        # transformers gathers the older keys here, which adds something only where layers differ.
        if OLDER_ROPE_KEYS & set(own) and not _has_rope_by_layer(values):
            idle.add("rope_parameters")
        defaults = {key: it for key, it in values.items() if key not in idle and _is_json(it)}
        return defaults if own is file else {"text_config": defaults}

    @contextmanager
    def _edited(self, dtype: str, edit: Any) -> Iterator[Any]:
        model = self.sides[dtype]
        if edit["config"] is not None:
            if self.rebuilt[0] != (edit["config"], dtype):
                values = edit["config"]
                if _has_rope_by_layer(values):
                    values = {key: it for key, it in values.items() if key not in OLDER_ROPE_KEYS}
                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "config.json").write_text(json.dumps(values), "utf-8")
                    config = type(model.config).from_pretrained(folder)
                self.rebuilt = (edit["config"], dtype), self.sides.with_config(dtype, config)
            model = self.rebuilt[1]
        stored = self.sides.state(dtype)
        with ExitStack() as undo:
            for name, rewrite in edit["tensors"].items():
                path, _, leaf = name.rpartition(".")
                module = model.get_submodule(path)
                own = getattr(module, leaf)
                values = _rewritten(lambda it: stored[it].float(), name, rewrite).to(own.dtype)
                setattr(module, leaf, torch.nn.Parameter(values, requires_grad=False))
                undo.callback(setattr, module, leaf, own)
            yield model


class _FirstUses(torch.overrides.TorchFunctionMode):
    """Lists weights as they are computed with, which hooks on modules would not show of all."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[torch.nn.Parameter, None] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            given = [*args, *(kwargs or {}).values()]
            self.weights.update((it, None) for it in given if isinstance(it, torch.nn.Parameter))
        return result


def _forward(model: Any, ids: Any, length: int, steps: int, use_cache: bool, **past: Any) -> Any:
    """`length` counts the tokens in the cache too. The head sees only the last `steps`."""
    with ExitStack() as undo:
        if (head := model.get_output_embeddings()) is not None:
            undo.callback(head.register_forward_pre_hook(lambda _, x: x[0][:, -steps:]).remove)
        mask = ids.new_ones(1, length)
        return model(
            input_ids=ids, attention_mask=mask, use_cache=use_cache, return_dict=True, **past
        )


def _rewritten(stored: Callable[[str], torch.Tensor], name: str, rewrite: Any) -> torch.Tensor:
    """As `Rewrite` in logitdiff's data/edit.rs defines it."""
    how, own = rewrite["how"], stored(name)
    if how == "affine":
        return own * rewrite["times"] + rewrite["plus"]
    if how == "copy":
        return stored(rewrite["from"])
    if how == "transposed":
        return own.mT.contiguous()
    if how == "scaled":
        factors, size = own.new_tensor(rewrite["factors"]), own.shape[-1 - rewrite["by_row"]]
        factors = factors[torch.arange(size) * len(factors) // size]
        return own * (factors[:, None] if rewrite["by_row"] else factors)
    joined = torch.cat([torch.atleast_2d(stored(it)) for it in rewrite["from"]], -2)
    return joined[..., rewrite["rows"], :].reshape(own.shape)


def _offset(model: Any, name: str) -> float:
    """1 for a norm that multiplies by one plus its weight, and so lets its input through at 0."""
    path, _, leaf = name.rpartition(".")
    module, weight = model.get_submodule(path), model.get_parameter(name)
    if leaf == "weight" and weight.dim() == 1:
        zeros = {
            key: torch.zeros(it.shape, device=it.device) for key, it in module.named_parameters()
        }
        ramp = torch.arange(len(weight), device=weight.device).float()[None, None]
        # A module that takes other arguments is no plain norm.
        with suppress(Exception):
            return float(torch.func.functional_call(module, zeros, (ramp,)).any())
    return 0.0


def _has_rope_by_layer(config: dict[str, Any]) -> bool:
    return any(isinstance(it, dict) for it in (config.get("rope_parameters") or {}).values())


def _is_json(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return bool(json.dumps(value, allow_nan=False))
    return False
