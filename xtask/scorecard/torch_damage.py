"""Faults drawn at random in transformers: a tensor or a config key, and what happens to it."""

import copy
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from .bench import Json
from .torch_engine import ONE_AT_A_TIME

PROMPT_TOKENS, STEPS = 6, 20
# As a multiple of bf16's error.
LEAST_SIZE = 2.0
LAYER = re.compile(r"\.(\d+)\.")
# Each gets the tensor in f32, the same one of a neighbouring layer, and the draws.
Damage = Callable[[Any, Any, random.Random], Any]


def _without(weight: Any, axis: int, share: int) -> Any:
    kept = torch.arange(weight.shape[axis]) < weight.shape[axis] * (share - 1) // share
    return (weight.movedim(axis, -1) * kept).movedim(-1, axis)


def _first_axis(weight: Any) -> int:
    return -min(weight.dim(), 2)


# Some edit of logitdiff's can repeat these, at least for some shapes.
LIKE_EDITS: dict[str, Damage] = {
    "scaled": lambda w, _, rng: w * rng.choice([0.5, 0.7, 0.85, 1.2, 1.4, 2]),
    "neighbour": lambda _, other, __: other,
    "initial": lambda w, *_: torch.ones_like(w) if w.dim() == 1 else 0.02 * torch.randn_like(w),
    "transposed": lambda w, *_: w.mT.reshape(w.shape) if w.dim() > 1 else w + 1,
    "half-missing": lambda w, _, rng: _without(w, rng.choice([-1, _first_axis(w)]), 2),
}
NO_EDITS: dict[str, Damage] = {
    "eighth-missing": lambda w, *_: _without(w, -1, 8),
    "rolled": lambda w, *_: w.roll(w.shape[_first_axis(w)] // 4, _first_axis(w)),
    "noisy": lambda w, *_: w + 0.3 * w.std() * torch.randn_like(w),
    "clipped": lambda w, *_: w.clamp(w.mean() - w.std(), w.mean() + w.std()),
    "bleeding": lambda w, *_: w + 0.3 * w.roll(1, -1),
}
# The device is given other tokens than it reports, so no place in the model is at fault.
OF_THE_PROMPT: dict[str, Callable[[Any], Any]] = {
    "token-before": lambda ids: torch.cat([torch.full_like(ids[:, :2], 11), ids], 1),
    "token-lost": lambda ids: ids[:, 1:],
    "token-replaced": lambda ids: ids.index_fill(1, torch.tensor([2]), 17),
}
KEYS = re.compile(
    "theta|factor$|_eps|epsilon|multiplier|scal|cap|_act|activation|topk_prob|parallel|window$"
)


@dataclass
class Fault:
    damage: str
    tensor: str | None = None
    """With `*` for the layer, in all of them."""
    config: str | None = None
    value: Any = None
    size: float = 0.0


@lru_cache(maxsize=1)
def _loaded(model: str) -> Any:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return _load(model, torch.bfloat16)


def _load(model: str, dtype: Any, **more: Any) -> Any:
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(model, dtype=dtype, attn_implementation="eager", **more).eval()


def of_a_weight(loaded: Any, rng: random.Random, damages: list[str], everywhere: bool) -> Fault:
    names = [it for it, _ in loaded.named_parameters() if LAYER.search(it) and "bias" not in it]
    name = rng.choice(names)
    return Fault(rng.choice(damages), LAYER.sub(".*.", name, 1) if everywhere else name)


def of_a_key(loaded: Any, rng: random.Random) -> Fault:
    values = loaded.config.to_dict()
    for key, value in (values.get("rope_parameters") or {}).items():
        values[f"rope_parameters.{key}"] = value
    usable = [k for k, it in values.items() if KEYS.search(k) and it is not None and it != 0]
    key = rng.choice([it for it in usable if not isinstance(values[it], (dict, list))])
    value = values[key]
    if isinstance(value, (bool, str)):
        other = rng.choice(["relu", "gelu", "silu"]) if isinstance(value, str) else not value
        return Fault("misread", config=key, value=other)
    return Fault("misread", config=key, value=type(value)(value * rng.choice([0.1, 0.5, 2, 10])))


@contextmanager
def _planted(model: str, fault: Fault, seed: int) -> Iterator[Any]:
    loaded = _loaded(model)
    if fault.config:
        config = copy.deepcopy(loaded.config)
        outer, _, key = fault.config.rpartition(".")
        (getattr(config, outer) if outer else vars(config))[key] = fault.value
        loaded = _load(model, torch.bfloat16, config=config)
    torch.manual_seed(seed)
    weights = {name: it.data for name, it in loaded.named_parameters()}
    with ExitStack() as undo:
        for name, weight in loaded.named_parameters():
            if fault.tensor in (name, LAYER.sub(".*.", name, 1)):
                beside = LAYER.sub(lambda it: f".{abs(int(it[1]) - 1)}.", name, 1)
                damage, own = (LIKE_EDITS | NO_EDITS)[fault.damage], weights[name]
                values = damage(own.float(), weights.get(beside, own), random.Random(seed))
                undo.callback(setattr, weight, "data", own)
                weight.data = values.to(own.dtype).contiguous()
        yield loaded


@lru_cache(maxsize=1)
def _healthy(model: str) -> tuple[Any, Any, float]:
    """Some tokens, their right logits, and bf16's error in them."""
    text = "The harbour was quiet that morning, and only two of the boats had gone out to sea."
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(model)(text).input_ids[:40]])
    exact = _load(model, torch.float32)(ids).logits[0]
    return ids, exact, _distance(_loaded(model), ids, exact)


def _distance(loaded: Any, ids: Any, exact: Any) -> float:
    return float((loaded(ids).logits[0].float() - exact)[-len(exact) // 2 :].std(-1).median())


def capture(
    folder: Path, model: str, texts: list[str], rng: random.Random, draw: Callable[[Any], Fault]
) -> Json:
    """Draws until a fault is large enough, saves what is then generated, and describes it."""
    with ONE_AT_A_TIME, torch.no_grad():
        torch.set_num_threads(1)
        ids, exact, noise = _healthy(model)
        rows = transformers.AutoTokenizer.from_pretrained(model)(texts).input_ids
        rows = [row[: 2 * PROMPT_TOKENS] for row in rows if len(row) >= PROMPT_TOKENS][:6]
        prompts = torch.tensor([row[: min(map(len, rows))] for row in rows])
        while True:
            fault = draw(_loaded(model))
            change = OF_THE_PROMPT.get(fault.damage)
            try:
                with _planted(model, fault, rng.randrange(2**31)) as loaded:
                    fault.size = _distance(loaded, ids, exact) / noise
                    if change or LEAST_SIZE <= fault.size < torch.inf:
                        outputs = _generated(loaded, change(prompts) if change else prompts)
                        break
            except (RuntimeError, ValueError):
                # Some keys fix a tensor's shape.
                if not fault.config:
                    raise
        names = [name for name, _ in _loaded(model).named_parameters()]
    given = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
    save_file({**given, **outputs}, folder / "capture.safetensors")
    return {**asdict(fault), "tensors": [name for name in names if ".0." in name]}


def _generated(loaded: Any, prompts: Any) -> dict[str, Any]:
    loaded.generation_config = transformers.GenerationConfig()
    made = loaded.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=STEPS,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = made.sequences[:, prompts.shape[1] :].contiguous()
    return {"tokens": tokens, "logits": torch.stack(made.logits, 1).bfloat16()}
