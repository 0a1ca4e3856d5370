"""Writes a model's tensors as each engine's dump would hold them, on two ranks."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

BUCKET = 32
Tensors = dict[str, Any]


def _by_rank(model: Any, tokens: list[int]) -> list[Tensors]:
    """Each module's output, with projections fused and sharded as vLLM's and SGLang's are."""
    own: Tensors = {}

    def keep(name: str, result: Any) -> None:
        own[name] = (result[0] if isinstance(result, tuple) else result)[0]

    hooks = [
        module.register_forward_hook(lambda _, __, result, name=name: keep(name, result))
        for name, module in model.named_modules()
        if name.count(".") and not name.endswith(("act_fn", "rotary_emb"))
    ]
    model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    ranks: list[Tensors] = [{}, {}]
    fused = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "gate_up", "up": "gate_up"}
    for rank, tensors in enumerate(ranks):
        for name, values in own.items():
            parent, _, leaf = name.rpartition(".")
            if whole := fused.get(leaf.removesuffix("_proj")):
                name, shard = f"{parent}.{whole}_proj", values.chunk(2, 1)[rank]
                values = torch.cat([tensors.get(name, shard[:, :0]), shard], 1)
            tensors[name] = values
    return ranks


def _save(value: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def vllm_neuron(folder: Path, ranks: list[Tensors], step: int, at: list[int]) -> None:
    """The width is padded with zeros, and a prefill's tokens with its last one."""
    name = f"decode_b2_{step - 1}" if step else f"prefill_s{BUCKET}_0"
    at = at + at[-1:] * ((2 if step else BUCKET) - len(at))
    for rank, tensors in enumerate(ranks):
        for module, values in tensors.items():
            padded = torch.nn.functional.pad(values[at], (0, 8))
            _save(padded, folder / "dp0" / name / module / f"rank{rank}.pt")
    meta = {"req_ids": ["request-0"], "positions": at, "dp_rank": 0}
    (folder / "dp0" / name / f"{name}_meta.json").write_text(json.dumps(meta))


def nxdi(folder: Path, ranks: list[Tensors], step: int, at: list[int]) -> None:
    """It holds no ranks. Slot 0 has another row."""
    at = at if step else at + [0] * (BUCKET - len(at))
    stem = f"captured_tensors_{'tkg' if step else 'cte'}_step_{step + 1}_module_"
    for module, values in ranks[0].items():
        if not module.endswith(("qkv_proj", "gate_up_proj")):
            name = f"{stem}{module.removeprefix('model.')}_output.pt"
            _save(torch.stack([values[at].flip(1), values[at]]), folder / name)


def _with_a_neighbour(tensors: Tensors, at: list[int]) -> tuple[Tensors, Tensors]:
    """Another request's decode step comes first."""
    batch = {"positions": torch.tensor([99, *at]), "seq_lens": torch.tensor([100, at[-1] + 1])}
    return batch, {name: torch.cat([it[:1].flip(1), it[at]]) for name, it in tensors.items()}


def sglang_hooks(folder: Path, ranks: list[Tensors], step: int, at: list[int]) -> None:
    for rank, tensors in enumerate(ranks):
        batch, own = _with_a_neighbour(tensors, at)
        leaves = {k: it for k, it in own.items() if not any(o.startswith(k + ".") for o in own)}
        leaves = {k: [it, None] if k.endswith("proj") else it for k, it in leaves.items()}
        leaves |= {f"model.forward_batch_info.{name}": it for name, it in batch.items()}
        _save(leaves, folder / f"TP{rank}_PP0_Rank{rank}_pid7{rank}" / f"Pass{step:05}.pt")


def sglang_dumper(folder: Path, ranks: list[Tensors], step: int, at: list[int]) -> None:
    for rank, tensors in enumerate(ranks):
        batch, own = _with_a_neighbour(tensors, at)
        named = batch | {"rids": ["other", "ours"]}
        named |= {f"non_intrusive__{name}.output": it for name, it in own.items()}
        for index, (name, value) in enumerate(named.items(), 1000 * step):
            file = f"step={step}___rank={rank}___dump_index={index}___name={name}.pt"
            _save({"value": value, "meta": {"name": name}}, folder / file)


def write(
    engine: Callable[..., None], folder: Path, model: Any, prompt: list[int], fed: list[int]
) -> None:
    ranks = _by_rank(model, prompt + fed)
    engine(folder, ranks, 0, list(range(len(prompt))))
    for step in range(1, len(fed) + 1):
        engine(folder, ranks, step, [len(prompt) + step - 1])
