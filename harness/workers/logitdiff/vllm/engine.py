"""Follows the harness's schedule through vLLM's own scheduler.

The scheduler decides which rows share a step, and with chunked prefill or speculation some run
ahead of others. So each row's outputs wait in a queue until they are asked for.
"""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from ..engine import Admission, Capabilities, Description, Engine, Failure, Feed, Output, Sampling
from .forcing import Forcing
from .job import Job
from .platform import Platform

# A row decodes past its last step until it is released, so that the batch stays full while
# later rows catch up. The limit lets it end if they are waiting for its cache blocks.
MOST_EXTRA_STEPS = 256


@dataclass
class Row:
    name: str
    admission: Admission
    sampling: Sampling
    """As the engine's sampler was asked."""
    tokens: list[int] = field(default_factory=list)
    """All that vLLM has generated."""
    waiting: deque[Output] = field(default_factory=deque)
    given: int = 0


class VllmEngine(Engine):
    def __init__(self, job: Job, engine: Any, platform: Platform, forcing: Forcing | None) -> None:
        self.job = job
        self.engine = engine
        self.config = engine.vllm_config
        self.platform = platform
        self.forcing = forcing
        self.vocabulary = self.config.model_config.get_vocab_size()
        self.gives_logits = platform.gives_logits(self.config)
        self.numbers = itertools.count()
        self.rows: dict[int, Row] = {}
        self.by_request: dict[str, Row] = {}
        self.neighbours: list[str] = []
        self.widest_step = 0
        self.scheduler = engine.engine_core.engine_core.scheduler
        self.update_scheduler = self.scheduler.update_from_output
        self.scheduler.update_from_output = self._intercept
        # Drafts pass through the model too, and cannot be told from a row's own tokens.
        self.shows_tensors = self.config.speculative_config is None
        is_hooked = self.shows_tensors and job.shape.hidden_states
        self.hooks = platform.hooks(engine, self.scheduler) if is_hooked else None

    def capabilities(self) -> Capabilities:
        return Capabilities(
            forcing=self.forcing is not None,
            forcing_apart=self.forcing is None,
            continuous=self.job.continuous,
            known_slots=False,
            sampler=True,
            tensors=self.shows_tensors,
        )

    def prefill(self, rows: list[Admission]) -> list[Output]:
        was_empty = not self.rows
        admitted = [self._admit(row) for row in rows]
        if was_empty:
            self._admit_neighbours(rows[0].prompt)
        outputs = self._next(admitted)
        for row, output in zip(admitted, outputs):
            if row.sampling != row.admission.sampling:
                output.sampling = row.sampling
                self._not_checked(
                    "Sampling that the device's sampler cannot do: such rows ran with the nearest "
                    "settings that it has"
                )
        return outputs

    def decode(self, rows: list[Feed]) -> list[Output]:
        live = [self.rows[feed.slot] for feed in rows]
        for row, feed in zip(live, rows):
            if row.given < row.admission.steps and row.tokens[row.given - 1] != feed.token:
                raise Failure(
                    "crash",
                    f"vLLM went on with token {row.tokens[row.given - 1]}, not {feed.token}, "
                    "so forcing does not work on this platform",
                    'set `passes = ["free"]` in the scenario',
                )
        outputs = self._next(live)
        if self.widest_step < sum(not output.ended for output in outputs):
            self._not_checked(
                f"A full batch of {self.job.shape.batch}: vLLM's scheduler held rows back; "
                "give it more cache, or a larger max_num_batched_tokens"
            )
        return outputs

    def release(self, slots: list[int]) -> None:
        names = [self.rows.pop(slot).name for slot in slots]
        for request, row in self.by_request.items():
            if self.hooks and row.name in names:
                self.hooks.leave(request)
        self.by_request = {k: row for k, row in self.by_request.items() if row.name not in names}
        if not self.rows:
            names, self.neighbours = [*names, *self.neighbours], []
        self.engine.abort_request(names)

    def _admit(self, admission: Admission) -> Row:
        sampling = self.platform.nearest_sampling(self.config, admission.sampling)
        room = self.config.model_config.max_model_len - len(admission.prompt)
        steps = min(admission.steps + MOST_EXTRA_STEPS, room)
        params = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "seed": None if sampling.greedy else sampling.seed % 2**63,
            # vllm-neuron takes -1, vLLM's way to ask for all, as none.
            "logprobs": self.vocabulary if self.gives_logits else None,
        }
        if self.forcing and admission.forced_tokens:
            tokens = itertools.islice(itertools.cycle(admission.forced_tokens), steps)
            params.update(self.forcing.params(list(tokens)))
        name, request = self._submit(admission.prompt, steps, self.job.lora.adapter, params)
        row = self.rows[admission.slot] = self.by_request[request] = Row(name, admission, sampling)
        if self.hooks and admission.tensor_steps:
            self.hooks.follow(request)
        return row

    def _admit_neighbours(self, prompt: list[int]) -> None:
        """With a judged row's own prompt, a prefix cache that ignores adapters shows too."""
        room = self.config.model_config.max_model_len - len(prompt)
        steps = min(self.job.shape.longest_row + MOST_EXTRA_STEPS, room)
        for adapter in self.job.lora.neighbours:
            self.neighbours.append(self._submit(prompt, steps, adapter, {"temperature": 0})[0])

    def _submit(
        self, prompt: list[int], steps: int, adapter: str | None, params: dict[str, Any]
    ) -> tuple[str, str]:
        """Our name for the request, and the scheduler's."""
        name = f"row-{next(self.numbers)}"
        number = self.job.lora.adapters.index(adapter) + 1 if adapter else 0
        renamed = self.engine.add_request(
            name,
            {"prompt_token_ids": prompt},
            SamplingParams(max_tokens=steps, ignore_eos=True, detokenize=False, **params),
            lora_request=LoRARequest(f"adapter-{number}", number, adapter) if adapter else None,
        )
        return name, renamed or name

    def _next(self, rows: list[Row]) -> list[Output]:
        outputs = []
        for row in rows:
            while not row.waiting and row.given < row.admission.steps and self._is_running(row):
                self.engine.step()
                self.job.reporter.heartbeat()
            outputs.append(row.waiting.popleft() if row.waiting else Output(ended=True))
            row.given = min(row.given + 1, len(row.tokens))
        return outputs

    def _is_running(self, row: Row) -> bool:
        return any(self.by_request.get(request) is row for request in self.scheduler.requests)

    def _intercept(self, scheduled: Any, result: Any, *rest: Any, **named: Any) -> Any:
        """Takes each step's logits on their way to the scheduler.

        Further on, vLLM would make a Python object of every one, and lose the order of the batch.
        """
        requests = {name: self.scheduler.requests.get(name) for name in result.req_ids}
        scores, result.logprobs = result.logprobs, None
        update = self.update_scheduler(scheduled, result, *rest, **named)
        if self.hooks:
            self.hooks.note_step(scheduled, result.req_ids)
        decoded = 0
        for index, name in enumerate(result.req_ids):
            row, request = self.by_request.get(name), requests[name]
            if row is None or request is None:
                continue
            # The scheduler's list is the truth: it drops tokens of a prefill chunk or a stale step.
            new = request.output_token_ids[len(row.tokens) :]
            decoded += bool(new)
            for offset, token in enumerate(new):
                if len(row.tokens) < row.admission.steps:
                    output = self._scores(scores, index, offset)
                    output.token = self._pick(row, token, output)
                    output.slot = index if row.tokens else None
                    if self.hooks and len(row.tokens) < row.admission.tensor_steps:
                        length = len(row.admission.prompt) + len(row.tokens)
                        output.tensors = self.hooks.take(name, length, not row.tokens)
                    elif self.hooks:
                        self.hooks.leave(name)
                    row.waiting.append(output)
                row.tokens.append(token)
        self.widest_step = max(self.widest_step, decoded)
        return update

    def _scores(self, scores: Any, index: int, offset: int) -> Output:
        if scores is None:
            return Output()
        starts = getattr(scores, "cu_num_generated_tokens", None)
        line = (index if starts is None else starts[index]) + offset
        # The first column repeats the pick, and the others are sorted by value.
        ids, values = np.asarray(scores.logprob_token_ids[line][1:]), scores.logprobs[line][1:]
        order = np.argsort(ids)[: np.count_nonzero(ids < self.vocabulary)]
        logits = np.asarray(values, dtype=np.float32)[order]
        # Columns that pad a sharded head can take the place of some tokens.
        return Output(logits, None if len(order) == self.vocabulary else ids[order].tolist())

    def _pick(self, row: Row, emitted: int, output: Output) -> int:
        """A forced row emits our token, so its own pick is its largest logit."""
        if not row.admission.forced:
            return emitted
        if output.logits is None:
            raise Failure("crash", "vLLM returned no logits for a forced row")
        best = int(output.logits.argmax())
        return output.ids[best] if output.ids else best

    def _not_checked(self, gap: str) -> None:
        self.job.reporter.describe(Description(not_checked=[gap]))
