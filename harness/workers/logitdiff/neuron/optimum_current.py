"""optimum-neuron from 0.2, which has its own models on top of NxD."""

from __future__ import annotations

import inspect
import itertools
from contextlib import ExitStack
from typing import Any

import torch
from optimum.neuron import NeuronModelForCausalLM
from optimum.neuron.models.auto_model import get_neuron_model_class
from transformers import AutoConfig

from .job import Job
from .model import (
    CAST_TYPES,
    DTYPES,
    Model,
    Result,
    Row,
    Watch,
    greedy,
    library_batch,
    newest,
    nxd_prefill_width,
    pad_right,
    sample_on_host,
    sampling_params,
    slots,
    tapped,
    widest,
)


def build(job: Job) -> Model:
    if job.staging is not None:
        with job.compiling() as folder:
            _export(job, folder)
    with job.loading():
        return OptimumModel(NeuronModelForCausalLM.from_pretrained(job.artifact))


def _export(job: Job, folder: str) -> None:
    config = AutoConfig.from_pretrained(job.setup.model_dir).get_text_config()
    # The Neuron config takes its dtype from here, and fails on a checkpoint that names none.
    config.torch_dtype = DTYPES[job.setup.dtype]
    cls = get_neuron_model_class(config.model_type, task="text-generation", mode="inference")
    cls = _with_flags(cls, job.compiler_flags)
    shape: dict[str, Any] = {
        "batch_size": job.shape.batch,
        "sequence_length": job.seq_len,
        "tensor_parallel_size": job.tp,
    }
    if "auto_cast_type" in inspect.signature(cls.get_neuron_config).parameters:
        shape["auto_cast_type"] = CAST_TYPES[job.setup.dtype]
    neuron_config = cls.get_neuron_config(job.setup.model_dir, config=config, **shape)
    job.check_stack_options(neuron_config)
    settings = {
        "continuous_batching": job.continuous,
        "max_context_length": max(job.buckets or [job.seq_len]),
        "on_device_sampling": job.device_sampler,
        "output_logits": job.device_sampler,
    }
    for name, value in {**settings, **job.stack_options}.items():
        setattr(neuron_config, name, value)
    job.read_back(neuron_config, DTYPES[job.setup.dtype])
    model = cls.export(
        model_id=job.setup.model_dir, config=config, neuron_config=neuron_config, load_weights=False
    )
    model.save(folder)
    job.link_checkpoint(folder)


def _with_flags(cls: Any, flags: str) -> Any:
    """The model class passes its own flags to the compiler, and reads none from outside."""

    def get_compiler_args(_: Any, neuron_config: Any) -> str:
        return f"{cls.get_compiler_args(neuron_config)} {flags}"

    if not flags:
        return cls
    return type(cls.__name__, (cls,), {"get_compiler_args": classmethod(get_compiler_args)})


class OptimumModel(Model):
    def __init__(self, model: Any) -> None:
        settings = model.neuron_config
        self.model = model
        self.continuous = settings.continuous_batching
        self.seq_len = settings.sequence_length
        self.chunk_size = getattr(settings, "prefill_chunk_size", 0)
        self.longest_prompt = self.seq_len if self.chunk_size else settings.max_context_length
        self.buckets = [] if self.chunk_size else [self.longest_prompt]
        self.pad_token = model.token_generation_model.config.pad_token_id or 0
        self.gives_logits = not settings.on_device_sampling or settings.output_logits
        self.max_top_k = settings.max_topk if settings.on_device_sampling else 0
        # The library pads and reorders a batch only for a graph with a single output.
        self.partial_decode = not settings.output_logits
        # Its loop takes a graph's whole result for the tokens, and the last chunk for every row's.
        is_chunked_batch = self.chunk_size and settings.batch_size > 1
        self.has_library_call = not (settings.output_logits or is_chunked_batch)
        self.not_checked = []
        if not settings.on_device_sampling:
            self.not_checked.append(
                "Sampling on the device, which optimum-neuron turns on for most models: "
                "pass --device-sampler"
            )
        if getattr(settings, "speculation_length", 0):
            self.not_checked.append("The graph for speculation, which is compiled and never run")

    def prefill(self, rows: list[Row]) -> Result:
        if self.chunk_size:
            return self._prefill_in_chunks(rows)
        width = nxd_prefill_width(rows, self.longest_prompt)
        ids, _, positions = pad_right(rows, width, self.pad_token)
        return self._forward(rows, ids, positions)

    def decode(self, rows: list[Row]) -> Result:
        return self._forward(rows, *newest(rows))

    def generate(self, rows: list[Row], steps: int, watch: Watch) -> None:
        settings = greedy(steps, self.pad_token, self.model.config.vocab_size)
        chunks = itertools.count(1)

        def see_chunk(logits: torch.Tensor) -> None:
            if next(chunks) * self.chunk_size >= widest(rows):
                watch(Result(logits, sample_on_host(logits, rows)))

        with ExitStack() as undo:
            undo.enter_context(tapped(self.model, "forward", lambda it: watch(self._read(it))))
            if self.chunk_size:
                undo.enter_context(tapped(self.model, "prefill_chunk", see_chunk))
            self.model.generate(**library_batch(rows, self.pad_token), generation_config=settings)

    def padded_length(self, rows: list[Row]) -> int:
        return widest(rows) if self.chunk_size else self.longest_prompt

    def _prefill_in_chunks(self, rows: list[Row]) -> Result:
        """A row that has ended repeats its last token and position, as the library's padding does.

        That rewrites one cache entry with its own value, and gives the row's logits again.
        """
        width = widest(rows)
        lasts = torch.tensor([[len(row.tokens) - 1] for row in rows])
        positions = torch.minimum(torch.arange(width), lasts)
        ids = pad_right(rows, width, self.pad_token)[0].gather(1, positions)
        for start in range(0, width, self.chunk_size):
            chunk = slice(start, start + self.chunk_size)
            outputs = self.model.prefill_chunk(
                input_ids=ids[:, chunk],
                position_ids=positions[:, chunk],
                seq_ids=slots(rows),
                sampling_params=sampling_params(rows),
            )
        # This graph has no sampler, even where the one for decoding does.
        logits = outputs[0] if isinstance(outputs, (list, tuple)) else outputs
        return Result(logits if self.gives_logits else None, sample_on_host(logits, rows))

    def _forward(self, rows: list[Row], ids: torch.Tensor, positions: torch.Tensor) -> Result:
        outputs = self.model.forward(
            input_ids=ids,
            position_ids=positions,
            seq_ids=slots(rows),
            sampling_params=sampling_params(rows),
        )
        return self._read(outputs)

    def _read(self, outputs: Any) -> Result:
        # Before 0.4.4 the graph's result comes wrapped, and `tokens` holds it whatever it is.
        outputs = getattr(outputs, "tokens", outputs)
        if isinstance(outputs, (list, tuple)):
            return Result(tokens=outputs[0], logits=outputs[1])
        return Result(logits=outputs) if self.gives_logits else Result(tokens=outputs)
