"""vllm-neuron's own tensor capture, since it runs no model eagerly on a device."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch

from ..hf.tensors import dumps

# A layer's direct parts are whole on every rank, where deeper ones may be fused away.
MODULES = [r".*\.(embed_tokens|norm)", r".*\.layers\.\d+(\.\w+)?"]


class Capture:
    """Serves as `Hooks` does. The plugin writes every pass, which is read and then removed."""

    def __init__(self, engine: Any, folder: Path) -> None:
        self.engine, self.folder = engine, folder
        self.wanted: dict[str, dict[int, dumps.Named]] = {}
        """By request, and by the position at which they end, the tensors not yet given."""

    def follow(self, request: str) -> None:
        self.wanted[request] = {}

    def leave(self, request: str) -> None:
        self.wanted.pop(request, None)

    def note_step(self, _scheduled: Any, _requests: list[str]) -> None:
        self.engine.collective_rpc(_wait)
        for file in list(self.folder.rglob(dumps.NEURON_PASS)):
            spans, tensors = dumps.neuron_pass(file) if self.wanted else ([], [])
            for span in spans:
                if span.request in self.wanted:
                    end, own = span.stretch(tensors)
                    self.wanted[span.request][end] = own
            shutil.rmtree(file.parent)

    def take(self, request: str, length: int, _is_first: bool) -> dumps.Named:
        held = self.wanted[request]
        chunks = [held.pop(end) for end in sorted(held) if end <= length]
        return [(same[0][0], torch.cat([it for _, it in same])) for same in zip(*chunks)]


def _wait(_worker: Any) -> None:
    """Once every rank has run this, each has written its files."""
