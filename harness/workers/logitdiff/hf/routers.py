"""The choices between experts, found wherever a model calls `topk`, or takes the best of them."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .stand_in.keys import first, is_experts

TOP_K = (torch.topk, torch.Tensor.topk)
TOP_1 = (torch.max, torch.Tensor.max, torch.argmax, torch.Tensor.argmax)


class Routers(TorchFunctionMode):
    """Notes each choice that is made once for every one of `tokens`."""

    def __init__(self, tokens: int, config: Any) -> None:
        super().__init__()
        experts = first(vars(config), is_experts)
        self.tokens, self.experts = tokens, experts if experts != 1 else None
        self.choices: list[torch.Tensor] = []
        """For each call and token: the logit of the last expert chosen and of the first rejected,
        the spread of all, and how many were chosen."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in TOP_K and args and args[0].is_floating_point():
            scores, (*rows, chosen) = args[0], result.indices.shape
            is_choice = tuple(rows) == scores.shape[:-1] and chosen < scores.shape[-1]
            if is_choice and scores[..., 0].numel() == self.tokens:
                self._note(scores.float().reshape(self.tokens, -1), chosen)
        elif func in TOP_1 and args and args[0].shape == (self.tokens, self.experts):
            self._note(args[0].float(), 1)
        return result

    def _note(self, scores: torch.Tensor, chosen: int) -> None:
        logits = scores
        if scores.min() >= 0 and scores.max() <= 1:
            # Probabilities hide their logits' mean, which is taken to be 0.
            logits = scores.log() - scores.log().nan_to_num(neginf=torch.nan).nanmean(-1, True)
        last, following = logits.topk(chosen + 1).values[:, -2:].unbind(-1)
        # Masked experts have no part in the spread.
        spread = torch.where(logits.isfinite(), logits, last[:, None]).std(-1, correction=0)
        count = torch.full_like(last, chosen)
        self.choices.append(torch.stack([last, following, spread, count], -1).cpu())
