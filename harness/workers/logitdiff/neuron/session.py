"""Turns the harness's schedule into the calls that a Neuron model takes."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..description import bucket_list
from ..engine import (
    Admission,
    Capabilities,
    Description,
    Engine,
    Failure,
    Feed,
    Output,
    Padding,
    Sampling,
    Turn,
)
from .host import rounds_stochastically
from .job import Job
from .model import Model, Result, Row, widest


class NeuronEngine(Engine):
    def __init__(self, model: Model, job: Job) -> None:
        self.model = model
        self.batch = job.shape.batch
        self.tp = job.tp
        self.vocabulary = job.setup.vocabulary
        self.reporter = job.reporter
        self.live: dict[int, Row] = {}
        self.told_of_host_sampling = False
        if job.shape.longest_prompt > model.longest_prompt:
            raise Failure(
                "compile",
                f"a prompt has {job.shape.longest_prompt} tokens, "
                f"and the model was compiled for prompts of up to {model.longest_prompt}",
                "use shorter prompts, or compile with a larger bucket",
            )

    def capabilities(self) -> Capabilities:
        return Capabilities(
            forcing=True,
            continuous=self.model.continuous or self.batch == 1,
            partial_batch=True,
            known_slots=True,
            sampler=self.model.max_top_k > 0,
            hidden_states=self.model.gives_hidden_states,
            tensors=self.model.can_capture,
            library_call=self.model.has_library_call,
        )

    def describe(self) -> Description:
        model = self.model
        description = model.quantisation().describe(self.tp, rounds_stochastically())
        description.facts["cache_tokens"] = str(self.batch * model.seq_len)
        if model.buckets:
            description.facts["buckets"] = bucket_list(model.buckets)
        if model.chunk_size:
            description.facts["chunk_size"] = str(model.chunk_size)
        description.not_checked += model.not_checked
        if not model.has_library_call:
            description.not_checked.append(
                "The library's own generation call, which cannot run this mode: a fault may "
                "then lie in logitdiff's adapter"
            )
        return description

    def run_whole(self, rows: list[Admission], turn: Turn) -> bool:
        if not rows[0].serving.library:
            return False
        call = [Row(row.slot, list(row.prompt), self._for_device(row.sampling)) for row in rows]
        is_released = False

        def watch(result: Result) -> None:
            nonlocal is_released
            feeds = None if is_released else turn(self._split(result, call).values())
            is_released = feeds is None
            for index, feed in enumerate(feeds or ()):
                _force(result, index, feed.token)

        with torch.no_grad():
            self.model.generate(call, max(row.steps for row in rows), watch)
        if not is_released:
            raise Failure("crash", "it stopped before its last step")
        return True

    def prefill(self, rows: list[Admission]) -> list[Output]:
        admitted = [Row(row.slot, list(row.prompt), self._for_device(row.sampling)) for row in rows]
        self.live.update((row.slot, row) for row in admitted)
        outputs: dict[int, Output] = {}
        for call in self._prefill_calls(admitted):
            with torch.no_grad():
                outputs.update(self._split(self.model.prefill(call), call))
            width = widest(call)
            for row in call:
                left = width - len(row.tokens) if self.model.pads_left else 0
                right = self.model.padded_length(call) - left - len(row.tokens)
                outputs[row.slot].padding = Padding(left, right, self.model.pad_token)
        return [outputs[row.slot] for row in rows]

    def decode(self, rows: list[Feed]) -> list[Output]:
        call = [self.live[feed.slot] for feed in rows]
        for row, feed in zip(call, rows):
            row.tokens.append(feed.token)
        if widest(call) > self.model.seq_len:
            raise Failure(
                "crash",
                f"a row, with its padding, outgrew the compiled length of {self.model.seq_len}",
                "raise --seq-len, or lower --steps",
            )
        if not (self.model.continuous and self.model.partial_decode):
            call = self._filled(call)
        with torch.no_grad():
            outputs = self._split(self.model.decode(call), call)
        return [outputs[feed.slot] for feed in rows]

    def release(self, slots: list[int]) -> None:
        # The cache stays as it is, as in production, so that stale entries can show.
        for slot in slots:
            self.live.pop(slot, None)

    def _prefill_calls(self, rows: list[Row]) -> list[list[Row]]:
        if not self.model.continuous:
            return [self._filled(rows)]
        if self.model.joint_prefill and len({len(row.tokens) for row in rows}) == 1:
            return [rows]
        return [[row] for row in rows]

    def _filled(self, rows: list[Row]) -> list[Row]:
        """A row for every slot. Idle ones repeat the first, as the stacks' own padding does."""
        by_slot = {row.slot: row for row in rows}
        return [by_slot.get(slot) or replace(rows[0], slot=slot) for slot in range(self.batch)]

    def _for_device(self, sampling: Sampling) -> Sampling | None:
        limit = self.model.max_top_k
        if limit == 0:
            return None
        # These samplers cannot draw from the whole distribution. Their top-p also drops the token
        # that crosses the limit, which the judge would take for too low a temperature.
        if sampling.greedy or (0 < sampling.top_k <= limit and sampling.top_p == 1):
            return sampling
        takes = "is greedy" if limit == 1 else f"takes a top_k from 1 to {limit} and no top_p"
        if not self.model.gives_logits:
            message = f"the device's sampler {takes}, and this model gives no logits to pick from"
            raise Failure("crash", message, "change the scenario's sampling to fit")
        if not self.told_of_host_sampling:
            self.told_of_host_sampling = True
            gap = f"The device's sampler on some rows: it {takes}, so the host sampled the others"
            self.reporter.describe(Description(not_checked=[gap]))
        return None

    def _split(self, result: Result, call: list[Row]) -> dict[int, Output]:
        outputs = {row.slot: Output() for row in call}
        for index, row in enumerate(call):
            output = outputs[row.slot]
            if result.logits is not None:
                output.logits = result.logits[index].flatten()[: self.vocabulary]
            if row.sampling is not None:
                output.token = int(result.tokens[index])
            if result.hidden_states is not None:
                output.hidden_states = result.hidden_states[index]
            if result.tensors:
                output.tensors = [(name, values[index]) for name, values in result.tensors]
        return outputs


def _force(result: Result, index: int, token: int) -> None:
    """Makes the library go on with `token`, whether it picks or the device has."""
    if result.logits is not None:
        result.logits[index] = -1e4
        result.logits[index, ..., token] = 0
    if result.tokens is not None and not result.tokens.is_floating_point():
        result.tokens[index] = token
