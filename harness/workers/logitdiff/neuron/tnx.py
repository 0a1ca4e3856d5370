"""transformers-neuronx."""

from __future__ import annotations

import importlib
import inspect
import tempfile
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from transformers_neuronx import config as configs

from .job import Job
from .model import (
    Model,
    Result,
    Row,
    Watch,
    greedy,
    library_batch,
    newest,
    pad_left,
    pad_right,
    slots,
    tapped,
    widest,
)

CLASSES = {"llama": "LlamaForSampling", "gpt2": "GPT2ForSampling"}
# The stack options that the model takes. Its NeuronConfig takes the rest, and refuses strangers.
MODEL_OPTIONS = ("n_positions", "context_length_estimate", "unroll", "context_unroll")


def build(job: Job) -> Model:
    job.export_compiler_flags()
    module = importlib.import_module(f"transformers_neuronx.{job.model_type}.model")
    cls = getattr(module, CLASSES[job.model_type])
    with _checkpoint(cls, job) as checkpoint:
        if job.staging is None:
            with job.loading():
                model = _configure(cls, checkpoint, job)
                model.load(job.artifact)
                model.to_neuron()
        # The versions of mid-2023 cannot save what they compile.
        elif not hasattr(cls, "save"):
            with job.compiling_unsaved():
                model = _configure(cls, checkpoint, job)
                model.to_neuron()
        else:
            with job.compiling() as folder:
                model = _configure(cls, checkpoint, job)
                model.to_neuron()
                model.save(folder)
    # A new cache can hold NaN, which no mask hides.
    model.reset()
    return TnxModel(model, job)


@contextmanager
def _checkpoint(cls: Any, job: Job) -> Iterator[str]:
    """Before SDK 2.18, the library reads only checkpoints that it has split itself."""
    if hasattr(cls, "load_safetensors"):
        yield job.setup.model_dir
        return
    with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
        with job.reporter.phase("load", "Splitting the checkpoint"):
            from transformers import AutoModelForCausalLM
            from transformers_neuronx.module import save_pretrained_split

            save_pretrained_split(AutoModelForCausalLM.from_pretrained(job.setup.model_dir), folder)
        yield folder


def _configure(cls: Any, checkpoint: str, job: Job) -> Any:
    settings = {k: v for k, v in job.stack_options.items() if k not in MODEL_OPTIONS}
    if job.continuous:
        settings["continuous_batching"] = configs.ContinuousBatchingConfig(
            batch_size_for_shared_caches=job.shape.batch
        )
    if job.device_sampler:
        settings["on_device_generation"] = configs.GenerationConfig(
            max_length=job.seq_len, do_sample=False
        )
    arguments: dict[str, Any] = {"n_positions": job.seq_len}
    # GPT-2 has no prefill graph, and so no buckets for one.
    if job.model_type != "gpt2":
        # By default the prefill buckets stop at half the length.
        buckets = sorted({*(job.buckets or []), job.seq_len})
        arguments.update(n_positions=buckets, context_length_estimate=list(buckets))
    arguments.update({k: v for k, v in job.stack_options.items() if k in MODEL_OPTIONS})
    return cls.from_pretrained(
        checkpoint,
        batch_size=job.shape.batch,
        tp_degree=job.tp,
        amp=job.setup.dtype,
        neuron_config=configs.NeuronConfig(**settings),
        **arguments,
    )


def prefill_bucket(model: Any, width: int) -> int:
    fitting = (bucket for bucket in getattr(model, "context_buckets", []) if bucket >= width)
    return next(fitting, width)


def graph_lengths(model: Any) -> list[int]:
    return [*getattr(model, "context_buckets", []), *getattr(model, "token_buckets", [])]


class TnxModel(Model):
    """`start_ids` is each row's slot under continuous batching, and else its first real token."""

    def __init__(self, model: Any, job: Job) -> None:
        self.model = model
        self.continuous = job.continuous
        self.pads_left = not job.continuous
        self.seq_len = getattr(model, "token_buckets", [job.seq_len])[-1]
        self.serial_prefill = job.model_type == "gpt2"
        self.longest_prompt = model.context_buckets[-1] if job.continuous else self.seq_len
        # The sampler's settings are compiled in, and its token takes the place of the logits.
        self.gives_logits = not job.device_sampler
        self.max_top_k = int(job.device_sampler)
        # Older versions cannot join the tokens of several prefills.
        self.joint_prefill = self.gives_logits
        self.buckets = graph_lengths(model)
        self.setup = job.setup
        # `sample` moves all rows at one pace, and the adapter for `generate` takes only logits.
        self.has_library_call = not job.continuous or (self.gives_logits and _adapts_ragged_rows())
        if not self.serial_prefill and "context_length_estimate" not in job.stack_options:
            self.not_checked = [
                "transformers-neuronx's own buckets, which finish a long prompt token by token: "
                "give n_positions and context_length_estimate in stack_options"
            ]

    def prefill(self, rows: list[Row]) -> Result:
        if self.continuous:
            # A call that is one token wide would be taken for a decode step.
            ids, _, positions = pad_right(rows, max(widest(rows), 2), self.pad_token)
            return self._forward(ids, positions, slots(rows))
        width = widest(rows)
        places = torch.arange(width, dtype=torch.int32) if self.serial_prefill else None
        return self._forward(pad_left(rows, width)[0], places, _starts(rows))

    def decode(self, rows: list[Row]) -> Result:
        tokens, positions = newest(rows)
        if self.continuous:
            return self._forward(tokens, positions, slots(rows))
        shared_position = torch.tensor([widest(rows) - 1], dtype=torch.int32)
        return self._forward(tokens, shared_position, _starts(rows))

    def generate(self, rows: list[Row], steps: int, watch: Watch) -> None:
        with tapped(self.model, "forward", lambda it: watch(self._read(it))):
            if self.continuous:
                from transformers import AutoConfig

                adapter = _adapter()(AutoConfig.from_pretrained(self.setup.model_dir), self.model)
                settings = greedy(steps, self.pad_token, self.setup.vocabulary)
                adapter.generate(**library_batch(rows, self.pad_token), generation_config=settings)
            else:
                ids, starts = pad_left(rows, widest(rows))[0], _starts(rows)
                self.model.sample(ids, widest(rows) + steps, start_ids=starts, top_k=1)

    def padded_length(self, rows: list[Row]) -> int:
        return prefill_bucket(self.model, widest(rows))

    def _forward(
        self, ids: torch.Tensor, cache_ids: torch.Tensor | None, start_ids: torch.Tensor
    ) -> Result:
        return self._read(self.model.forward(ids, cache_ids=cache_ids, start_ids=start_ids))

    def _read(self, outputs: torch.Tensor) -> Result:
        return Result(logits=outputs) if self.gives_logits else Result(tokens=outputs)


def _adapter() -> Any:
    from transformers_neuronx.generation_utils import HuggingFaceGenerationModelAdapter

    return HuggingFaceGenerationModelAdapter


def _adapts_ragged_rows() -> bool:
    try:
        return "use_2d_cache_ids" in inspect.getsource(_adapter().prepare_inputs_for_generation)
    except (ImportError, OSError):
        return False


def _starts(rows: list[Row]) -> torch.Tensor:
    return widest(rows) - torch.tensor([len(row.tokens) for row in rows])
