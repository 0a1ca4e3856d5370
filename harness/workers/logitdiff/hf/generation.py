"""Rows through `generate`, the call that users make."""

from __future__ import annotations

import inspect
from contextlib import ExitStack, suppress
from typing import Any

import torch
import transformers

from ..engine import Admission, Failure, Output, Padding, Turn
from .blocks import Blocks
from .options import DRAFTING
from .sampling import Sampler

# Unlike minus infinity, this does not make `generate` drop the drafts that hold other tokens.
RULED_OUT = -1e30


class _Released(BaseException):
    """Leaves `generate` before its last step."""


def pad_token(model: Any) -> int:
    """The one that users would pad with."""
    config = getattr(model.config, "text_config", None) or model.config
    ids = [getattr(config, key, None) for key in ("pad_token_id", "eos_token_id")]
    ids = [id[0] if isinstance(id, list) and id else id for id in ids]
    size = model.get_input_embeddings().num_embeddings
    return next((id for id in ids if isinstance(id, int) and 0 <= id < size), 0)


def cache_keyword(model: Any) -> str | None:
    """An outdated name would be swallowed by **kwargs, and the cache lost in silence."""
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


def left_padded(prompts: list[list[int]], token: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the attention mask."""
    width = max(map(len, prompts))
    ids = torch.tensor([[token] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= width - torch.tensor(list(map(len, prompts)))[:, None]
    return ids, mask.long()


class Generation:
    def __init__(self, blocks: Blocks, model: Any, options: dict[str, Any], streams: bool) -> None:
        """`options` are the user's keywords for `generate`. `streams` asks for hidden states."""
        self.blocks, self.model, self.options, self.streams = blocks, model, options, streams
        self.pad = pad_token(model)
        self.can_resume = not options and bool(cache_keyword(model))
        self.kept: tuple[torch.Tensor, Any] | None = None
        """The ids that the last call's cache holds, and that cache."""

    def run(self, rows: list[Admission], turn: Turn) -> None:
        model, serving = self.model, rows[0].serving
        ids, mask = left_padded([row.prompt for row in rows], self.pad)
        steps = _Steps(rows, ids.shape[1], self.pad, turn, 2 * len(self.blocks.blocks))
        steps.penalty = self.options.get("repetition_penalty", 1)
        options = {
            key: value
            for key, value in self.options.items()
            if len(rows) == 1 or key not in DRAFTING
        }
        options.update({"prefill_chunk_size": serving.chunk} if serving.chunk else {})
        if any(key in options for key in DRAFTING):
            # Some releases cannot draft without an end token. No row reaches this one.
            options["eos_token_id"] = model.get_input_embeddings().num_embeddings
        kept, self.kept = self.kept, None
        if (
            kept
            and serving.prompt_cache
            and torch.equal(kept[0], ids[:, :-1][:, : kept[0].shape[1]])
        ):
            options[str(cache_keyword(model))] = kept[1]
        del kept
        with ExitStack() as undo, suppress(_Released):
            undo.enter_context(self.blocks.observed(steps.keep if self.streams else None))
            undo.callback(setattr, model, "generation_config", model.generation_config)
            model.generation_config = _plain(model.generation_config)
            if steps.shared:
                is_cuda = model.device.type == "cuda"
                undo.enter_context(torch.random.fork_rng([model.device] if is_cuda else []))
                torch.manual_seed(rows[0].sampling.seed)
            result = model.generate(
                input_ids=ids.to(model.device),
                attention_mask=mask.to(model.device),
                logits_processor=transformers.LogitsProcessorList([steps]),
                streamer=steps,
                max_new_tokens=steps.count,
                pad_token_id=self.pad,
                return_dict_in_generate=True,
                **{**options, **steps.shared},
            )
            if not steps.is_released:
                raise Failure(
                    "missing",
                    f"`generate` ended after {steps.done} of {steps.count} steps",
                    "leave out any --engine-option that stops it",
                )
            cache = result.get(cache_keyword(model))
            if serving.prompt_cache and self.can_resume and cache is not None:
                self.kept = result.sequences[:, :-1].cpu(), cache


def _plain(own: Any) -> Any:
    """A model's own settings may hold penalties, or stop at end-of-text."""
    plain = transformers.GenerationConfig()
    plain.cache_implementation = getattr(own, "cache_implementation", None)
    return plain


class _Steps:
    """A logits processor that notes logits and forces tokens, and a streamer that reports a step.

    Under assisted decoding, the processor also sees drafts. The model's own logits for a step are
    the last that it sees before the step's token is streamed.
    """

    def __init__(self, rows: list[Admission], width: int, pad: int, turn: Turn, depth: int) -> None:
        self.rows, self.width, self.pad, self.turn, self.depth = rows, width, pad, turn, depth
        self.count = max(row.steps for row in rows)
        self.done = -1
        """The steps that were reported. The prompt is streamed first."""
        self.is_released = False
        self.penalty = 1.0
        self.seen: dict[int, list[Output]] = {}
        self.residuals: list[torch.Tensor] = []
        settings = {(it.temperature, it.top_k, it.top_p) for it in (row.sampling for row in rows)}
        self.samplers = [Sampler(row.sampling) for row in rows] if len(settings) > 1 else []
        self.shared: dict[str, Any] = {}
        """The keywords with which `generate` samples, where all rows want the same."""
        if not self.samplers and not rows[0].sampling.greedy:
            temperature, top_k, top_p = settings.pop()
            self.shared = {"do_sample": True, "top_k": top_k}
            self.shared.update(temperature=float(temperature), top_p=float(top_p))

    def keep(self, stream: torch.Tensor) -> None:
        self.residuals.append(stream[:, -1].to("cpu", copy=True))

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self.penalty != 1:
            scores = self._without_penalty(ids, scores)
        step, logits = ids.shape[1] - self.width, scores.to("cpu", copy=True)
        self.seen[step] = [Output(own) for own in logits]
        if self.residuals:
            for output, states in zip(
                self.seen[step], torch.stack(self.residuals[-self.depth :], 1)
            ):
                output.hidden_states = states
            self.residuals.clear()
        if self.rows[0].forced:
            picks = [row.forced_tokens[min(step, row.steps - 1)] for row in self.rows]
        elif self.samplers:
            picks = [sampler.pick(own) for sampler, own in zip(self.samplers, logits)]
        elif self.shared and not logits.softmax(-1).isfinite().all():
            # These are for the judge to report, and would make the sampler raise.
            return scores.nan_to_num(nan=0.0, posinf=0.0)
        else:
            return scores
        chosen = torch.tensor(picks, device=scores.device)[:, None]
        return torch.full_like(scores, RULED_OUT, dtype=torch.float32).scatter_(1, chosen, 0.0)

    def _without_penalty(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Undoes it for each row's own tokens, so that a penalty on any other shows as an error."""
        is_repeat = torch.zeros_like(scores, dtype=torch.bool)
        for index, row in enumerate(self.rows):
            is_repeat[index, ids[index, self.width - len(row.prompt) :]] = True
        plain = torch.where(scores > 0, scores * self.penalty, scores / self.penalty)
        return torch.where(is_repeat, plain, scores)

    def put(self, tokens: torch.Tensor) -> None:
        if self.done < 0:
            self.done = 0
            return
        for picks in tokens.reshape(len(self.rows), -1).T.tolist():
            if not self.is_released:
                self._report(picks)

    def end(self) -> None:
        pass

    def _report(self, picks: list[int]) -> None:
        outputs = self.seen.pop(self.done)
        for row, output, pick in zip(self.rows, outputs, picks):
            output.token = int(output.logits.argmax()) if row.forced else pick
            if self.done == 0:
                output.padding = Padding(self.width - len(row.prompt), 0, self.pad)
        self.done += 1
        feeds = self.turn(outputs)
        self.is_released = feeds is None
        if feeds is None and self.done < self.count:
            raise _Released
        for row, feed, pick in zip(self.rows, feeds or (), picks):
            if self.done < row.steps and (feed.slot, feed.token) != (row.slot, pick):
                raise Failure("protocol", f"`generate` went on with {pick}, and not with {feed}")
