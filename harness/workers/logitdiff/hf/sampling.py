"""Picks for rows whose settings differ, which one call of `generate` cannot make."""

from __future__ import annotations

import torch
import transformers

from ..engine import Sampling


class Sampler:
    """One row's settings, applied by transformers' own warpers."""

    def __init__(self, sampling: Sampling) -> None:
        self.generator = torch.Generator().manual_seed(sampling.seed)
        self.warpers = []
        if not sampling.greedy:
            self.warpers.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
            if sampling.top_k > 0:
                self.warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
            if sampling.top_p < 1:
                self.warpers.append(transformers.TopPLogitsWarper(sampling.top_p))

    def pick(self, logits: torch.Tensor) -> int:
        if self.warpers:
            scores = logits.float()[None]
            for warper in self.warpers:
                scores = warper(None, scores)
            chances = scores[0].softmax(-1)
            # Non-finite logits are for the judge to report, and would make `multinomial` raise.
            if chances.isfinite().all():
                return int(torch.multinomial(chances, 1, generator=self.generator))
        return int(logits.argmax())
