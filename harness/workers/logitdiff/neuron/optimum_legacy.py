"""optimum-neuron 0.0.21 to 0.1.0, which wraps transformers-neuronx."""

from __future__ import annotations

import os
from typing import Any

from optimum.neuron import NeuronModelForCausalLM

from .job import Job
from .model import CAST_TYPES, Model, Result, Row, Watch, greedy, pad_left, slots, tapped, widest
from .tnx import graph_lengths, prefill_bucket


def build(job: Job) -> Model:
    job.export_compiler_flags()
    if job.staging is None:
        with job.loading():
            return LegacyModel(NeuronModelForCausalLM.from_pretrained(job.artifact))
    with job.compiling() as folder:
        model = NeuronModelForCausalLM.from_pretrained(
            job.setup.model_dir,
            export=True,
            batch_size=job.shape.batch,
            sequence_length=job.seq_len,
            num_cores=job.tp,
            auto_cast_type=CAST_TYPES[job.setup.dtype],
        )
        model.config.save_pretrained(folder)
        model.model.save(os.path.join(folder, "compiled"))
        job.link_checkpoint(folder)
    return LegacyModel(model)


class LegacyModel(Model):
    """The library's helpers take left-padded rows in both batching modes."""

    joint_prefill = True

    def __init__(self, model: Any) -> None:
        self.model = model
        self.continuous = bool(model.continuous_batching)
        self.pads_left = not self.continuous
        self.seq_len = self.longest_prompt = model.max_length
        self.buckets = graph_lengths(model.model)

    def prefill(self, rows: list[Row]) -> Result:
        # A call that is one token wide would be taken for a decode step.
        width = max(widest(rows), 2) if self.continuous else widest(rows)
        inputs = self.model.prepare_inputs_for_prefill(*pad_left(rows, width), seq_ids=slots(rows))
        return Result(logits=self.model.forward(**inputs).logits)

    def decode(self, rows: list[Row]) -> Result:
        ids, mask = pad_left(rows, widest(rows))
        inputs = self.model.prepare_inputs_for_decode(ids, mask, seq_ids=slots(rows))
        return Result(logits=self.model.forward(**inputs).logits)

    def generate(self, rows: list[Row], steps: int, watch: Watch) -> None:
        settings = greedy(steps, self.pad_token, self.model.config.vocab_size)
        with tapped(self.model, "forward", lambda it: watch(Result(it.logits))):
            self.model.generate(*pad_left(rows, widest(rows)), generation_config=settings)

    def padded_length(self, rows: list[Row]) -> int:
        return prefill_bucket(self.model.model, widest(rows))
