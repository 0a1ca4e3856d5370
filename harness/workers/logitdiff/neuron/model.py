"""What the session needs of a loaded model, and the tensors that several stacks share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Callable, Sequence
from unittest.mock import patch

import torch

from ..description import Quantisation
from ..engine import Sampling

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
CAST_TYPES = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}


@dataclass(frozen=True)
class Row:
    slot: int
    tokens: list[int]
    """The prompt and all that was fed since. In a decode call, only the last is not cached."""
    sampling: Sampling | None
    """How the device should pick, or None if its pick is not used."""


@dataclass(frozen=True)
class Result:
    """Tensors with one entry for each row of the call."""

    logits: Any = None
    tokens: Any = None
    hidden_states: Any = None
    tensors: Sequence[tuple[str, Any]] = ()
    """Each is [rows, padded tokens, width]."""


# Sees each step of a library's own loop, and may overwrite its tensors before the library does.
Watch = Callable[[Result], None]


class Model(ABC):
    """Rows come in ascending slots. Without continuous batching, they fill the batch."""

    continuous = False
    partial_decode = True
    """Under continuous batching, a decode call may leave slots out."""
    joint_prefill = False
    """Under continuous batching, prompts of one length are prefilled in one call."""
    pads_left = False
    pad_token = 0
    gives_logits = True
    gives_hidden_states = False
    can_capture = False
    """The stack gives tensors once it is compiled for `layers`."""
    max_top_k = 0
    """The widest top-k that the device's sampler honours; 0 if it is not used."""
    seq_len: int
    longest_prompt: int
    buckets: Sequence[int] = ()
    """The lengths at which another graph takes over."""
    chunk_size = 0
    """Of a prefill chunk; 0 if a prompt is prefilled whole."""
    has_library_call = True
    """`generate` works as this model was compiled."""
    not_checked: Sequence[str] = ()
    """The stack's defaults that the adapter overrides, and its modes that it cannot drive."""

    def quantisation(self) -> Quantisation:
        return Quantisation()

    @abstractmethod
    def prefill(self, rows: list[Row]) -> Result: ...

    @abstractmethod
    def decode(self, rows: list[Row]) -> Result: ...

    @abstractmethod
    def generate(self, rows: list[Row], steps: int, watch: Watch) -> None:
        """Runs a full batch greedily through the call that the library's users make."""

    @abstractmethod
    def padded_length(self, rows: list[Row]) -> int:
        """The length at which the device prefills these rows."""


def tapped(model: Any, method: str, see: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Shows `see` what each call of a method returns."""
    own = getattr(model, method)

    def call(*arguments: Any, **keywords: Any) -> Any:
        outputs = own(*arguments, **keywords)
        see(outputs)
        return outputs

    return patch.object(model, method, call)


def greedy(steps: int, pad_token: int, vocabulary: int) -> Any:
    """A generation config that stops after `steps` alone. Some libraries need an end token."""
    from transformers import GenerationConfig

    ends = {"eos_token_id": vocabulary, "pad_token_id": pad_token}
    return GenerationConfig(max_new_tokens=steps, do_sample=False, top_k=1, **ends)


def library_batch(rows: list[Row], token: int) -> dict[str, torch.Tensor]:
    """Padded on the right, as a tokenizer would."""
    ids, mask, _ = pad_right(rows, widest(rows), token)
    return {"input_ids": ids, "attention_mask": mask}


def widest(rows: list[Row]) -> int:
    return max(len(row.tokens) for row in rows)


def slots(rows: list[Row]) -> torch.Tensor:
    return torch.tensor([row.slot for row in rows])


def newest(rows: list[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's last token and its position, both [rows, 1]."""
    tokens = torch.tensor([row.tokens[-1:] for row in rows])
    return tokens, torch.tensor([[len(row.tokens) - 1] for row in rows])


def pad_left(rows: list[Row], width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their mask, both [rows, width]."""
    ids = torch.tensor([[0] * (width - len(row.tokens)) + row.tokens for row in rows])
    starts = torch.tensor([[width - len(row.tokens)] for row in rows])
    return ids, (torch.arange(width) >= starts).long()


def pad_right(
    rows: list[Row], width: int, token: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Token ids, their mask and their positions, all [rows, width].

    Padding gets position 0, since the graphs take a row's highest position as its end. In a
    one-token prompt all positions then tie, so it is padded with itself: any of them will do.
    """

    def padded(tokens: list[int]) -> list[int]:
        return tokens * width if len(tokens) == 1 else tokens + [token] * (width - len(tokens))

    ids = torch.tensor([padded(row.tokens) for row in rows])
    mask = (torch.arange(width) < torch.tensor([[len(row.tokens)] for row in rows])).long()
    return ids, mask, torch.arange(width) * mask


def nxd_prefill_width(rows: list[Row], largest_bucket: int) -> int:
    """The width to hand to a stack built on NxD.

    These pad with position 1, which would pass for the end of a one-token prompt, and tie with
    that of a two-token one. They add nothing to a call that already fills the largest bucket.
    """
    return largest_bucket if any(len(row.tokens) <= 2 for row in rows) else widest(rows)


def sampling_params(rows: list[Row]) -> torch.Tensor:
    """[rows, 3]: top-k, top-p and temperature. Ones are greedy."""
    params = torch.ones(len(rows), 3)
    for index, row in enumerate(rows):
        if row.sampling is not None and not row.sampling.greedy:
            params[index] = torch.tensor(
                [row.sampling.top_k, row.sampling.top_p, row.sampling.temperature]
            )
    return params


def sample_on_host(logits: torch.Tensor, rows: list[Row]) -> torch.Tensor:
    """What the device's sampler would do, for a graph that lacks it."""
    tokens = []
    for own, (top_k, _, temperature) in zip(logits, sampling_params(rows)):
        best, ids = own.flatten().topk(int(top_k))
        tokens.append(ids[(best / temperature).softmax(0).multinomial(1)])
    return torch.cat(tokens)
