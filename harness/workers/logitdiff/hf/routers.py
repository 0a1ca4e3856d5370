"""Near-ties between experts, found wherever a model calls `topk`."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Routers(TorchFunctionMode):
    """Notes each choice whose margin is below `tie`. Entered again on the same tokens, it settles
    each of those the other way."""

    def __init__(self, tie: float) -> None:
        super().__init__()
        self.tie = tie
        self.margins: list[torch.Tensor] = []
        """For each call, the relative error of its input that would typically change the choice."""
        self._rivals: list[torch.Tensor] = []
        """For each call, the last expert that was chosen and the first that was not."""
        self._replayed: int | None = None

    def has_ties(self) -> bool:
        return any(bool((margins < self.tie).any()) for margins in self.margins)

    def contrary(self) -> Routers:
        self._replayed = 0
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or not args:
            return result
        scores, chosen = args[0], result.indices.shape[-1]
        is_choice = result.indices.shape[:-1] == scores.shape[:-1] and chosen < scores.shape[-1]
        if not is_choice or not scores.is_floating_point():
            return result
        if self._replayed is None:
            self._note(scores.float(), chosen)
            return result
        margins, rivals = self.margins[self._replayed], self._rivals[self._replayed]
        self._replayed += 1
        last, following = rivals[..., :1], rivals[..., 1:]
        is_tied = (margins < self.tie)[..., None] & (result.indices != following).all(-1, True)
        indices = torch.where(is_tied & (result.indices == last), following, result.indices)
        return type(result)((scores.gather(-1, indices), indices))

    def _note(self, scores: torch.Tensor, chosen: int) -> None:
        values, indices = scores.topk(chosen + 1)
        last, following = values[..., -2], values[..., -1]
        # Masked experts have no part in the spread.
        spread = torch.where(scores.isfinite(), scores, last[..., None]).std(-1)
        reach = torch.hypot(2**0.5 * spread, last / 2)
        self.margins.append(((last - following) / reach).nan_to_num(nan=torch.inf))
        self._rivals.append(indices[..., -2:])
