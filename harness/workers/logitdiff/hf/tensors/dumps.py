"""Reads the tensors that vllm-neuron, NxD Inference and SGLang write."""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import Path
from typing import Any, Callable, List, NamedTuple, Tuple

import torch

from ...engine import Failure
from ...taps import INPUT, PARAMETER, outputs_of
from .shown import Stretch

Named = List[Tuple[str, torch.Tensor]]
# One request's tensors. Given a prompt's length, it gives each way in which they may be that row's.
Sequence = Callable[[int], List[List[Stretch]]]

NXDI_FILE = re.compile(r"captured_tensors_(?:cte|tkg)_step_(\d+)_module_(.+)_(output|input)s?\.pt")
NEURON_PASS = "*_meta.json"
SGLANG_BATCH = "model.forward_batch_info."


class Span(NamedTuple):
    """A request's tokens within one forward pass."""

    request: str | None
    first: int
    position: int
    length: int

    def stretch(self, tensors: Named) -> Stretch:
        rows = slice(self.first, self.first + self.length)
        own = [
            (name, it[rows].flatten(1))
            for name, it in tensors
            if it.dim() > 1 and it.is_floating_point() and len(it) >= rows.stop
        ]
        return Stretch(self.position + self.length, own)


def unpadded(steps: list[Named], prompt_length: int) -> list[list[Stretch]]:
    """A row's steps, with any padding taken from the left and then from the right."""
    counts = [prompt_length] + [1] * (len(steps) - 1)

    def cut(from_left: bool) -> list[Stretch]:
        def own(name: str, values: torch.Tensor, count: int) -> torch.Tensor:
            if name.endswith(PARAMETER):
                return values
            return values[-count:] if from_left else values[:count]

        return [
            Stretch(prompt_length + index, [(name, own(name, it, count)) for name, it in step])
            for index, (step, count) in enumerate(zip(steps, counts))
        ]

    tensors = (it for name, it in steps[0] if not name.endswith(PARAMETER))
    return (
        [cut(True), cut(False)] if any(len(it) > prompt_length for it in tensors) else [cut(True)]
    )


def read(folder: Path) -> list[Sequence]:
    readers = {
        "captured_tensors_*.pt": _nxdi,
        NEURON_PASS: _vllm_neuron,
        "Pass*.pt": _sglang_hooks,
        "*___name=*.pt": _sglang_dumper,
    }
    for pattern, reader in readers.items():
        if files := sorted(folder.rglob(pattern), key=_naturally):
            try:
                return reader(files)
            except (KeyError, IndexError, ValueError, TypeError, AttributeError) as error:
                message = f"the dump in {folder} is incomplete: {type(error).__name__}: {error}"
                raise Failure("missing", message, "give all the files of one run") from error
    raise Failure(
        "missing",
        f"{folder} holds no dump of vllm-neuron, NxD Inference or SGLang",
        "give the folder that the engine was told to write its tensors in",
    )


def _naturally(path: Any) -> list[Any]:
    return [int(it) if it.isdigit() else it for it in re.split(r"([0-9]+)", str(path))]


def _load(path: Path) -> Any:
    """A dump may be someone else's, so no code in it runs."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        message = f"{path} is damaged, or holds more than tensors"
        raise Failure("missing", message, "write the dump again") from error


def _nxdi(files: list[Path]) -> list[Sequence]:
    """Each tensor is [batch, padded length, width]."""
    steps: dict[int, Named] = {}
    for file in files:
        if found := NXDI_FILE.fullmatch(file.name):
            name = found[2] + (INPUT if found[3] == "input" else "")
            steps.setdefault(int(found[1]), []).append((name, _load(file)))
    # A decode step's position is known only from the steps before it.
    ordered = [steps[step] for step in sorted(steps) if all(n in steps for n in range(1, step + 1))]

    def of(row: int) -> Sequence:
        own = [
            [(name, it[row].flatten(1)) for name, it in step if it.dim() > 2] for step in ordered
        ]
        return partial(unpadded, own)

    return [of(row) for row in range(len(ordered[0][0][1]))]


def neuron_pass(file: Path) -> tuple[list[Span], Named]:
    """One forward pass of vllm-neuron. A prefill's padding repeats its last position."""
    meta = json.loads(file.read_bytes())
    requests, positions = meta["req_ids"], meta["positions"]
    spans = [Span(name, n, at, 1) for n, (name, at) in enumerate(zip(requests, positions))]
    if file.name.startswith("prefill"):
        spans = [Span(requests[0], 0, positions[0], max(positions) + 1 - positions[0])]
    tensors: Named = []
    for module in sorted(filter(Path.is_dir, file.parent.iterdir()), key=_naturally):
        ranks = [_load(it) for it in sorted(module.glob("rank*.pt"), key=_naturally)]
        # A prefill may be split between the ranks by token.
        is_split = ranks[1:] and len(ranks[0]) * len(ranks) == len(positions)
        tensors += [(module.name, it) for it in ([torch.cat(ranks)] if is_split else ranks)]
    return spans, tensors


def _vllm_neuron(files: list[Path]) -> list[Sequence]:
    """Its names give no order, but each request's positions do."""
    return _sequences([neuron_pass(file) for file in files])


def _sglang_hooks(files: list[Path]) -> list[Sequence]:
    passes: dict[str, list[tuple[str, Any]]] = {}
    for file in files:
        own = _load(file).items()
        passes.setdefault(file.name, []).extend((k.replace(SGLANG_BATCH, ""), it) for k, it in own)
    return _sequences([_sglang_pass(passes[name]) for name in sorted(passes)])


def _sglang_dumper(files: list[Path]) -> list[Sequence]:
    passes: dict[int, list[tuple[str, Any]]] = {}
    tagged = [
        (dict(it.partition("=")[::2] for it in file.stem.split("___")), file) for file in files
    ]
    for tags, file in sorted(tagged, key=lambda it: (int(it[0]["rank"]), int(it[0]["dump_index"]))):
        name, saved = tags["name"].replace("non_intrusive__", ""), _load(file)
        name = re.sub(r"\.output(\.0)?$", "", name).replace(".output.", ":")
        name = re.sub(r"\.inputs?\.", INPUT + "_", name)
        name = f"{name}@{tags['layer_id']}" if "layer_id" in tags and "." not in name else name
        value = saved["value"] if isinstance(saved, dict) else saved
        passes.setdefault(int(tags["step"]), []).append((name, value))
    return _sequences([_sglang_pass(passes[step]) for step in sorted(passes)])


def _sglang_pass(values: list[tuple[str, Any]]) -> tuple[list[Span], Named]:
    """Every request's new tokens lie end to end, and its last one fills it to its length."""
    batch = dict(values)
    positions, spans, first = batch["positions"].tolist(), [], 0
    lengths = batch["seq_lens"].tolist()
    for request, length in zip(batch.get("rids") or [None] * len(lengths), lengths):
        spans.append(Span(request, first, positions[first], length - positions[first]))
        first += spans[-1].length
    tensors = [pair for name, it in values for pair in outputs_of(name, it)]
    return spans, [(name, it) for name, it in tensors if len(it) == len(positions)]


def _sequences(passes: list[tuple[list[Span], Named]]) -> list[Sequence]:
    """A span with no request continues the one sequence that ends where it begins."""
    named: dict[str, list[Stretch]] = {}
    unnamed: list[list[Stretch]] = []
    for spans, tensors in passes:
        ends = [(own[-1].end, own) for own in unnamed]
        for span in spans:
            (request, _, position, length), stretch = span, span.stretch(tensors)
            before = [it for end, it in ends if end == position]
            if request is not None:
                named.setdefault(request, []).append(stretch)
            elif len(before) == 1 and sum(it.position == position for it in spans) == 1:
                before[0].append(stretch)
            elif position == 0 or length > 1:
                unnamed.append([stretch])

    def of(stretches: list[Stretch]) -> Sequence:
        return lambda length: [stretches] if length in (it.end for it in stretches) else []

    return [of(sorted(own, key=lambda it: it.end)) for own in [*named.values(), *unnamed]]
