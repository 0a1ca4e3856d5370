"""optimum-neuron from 0.2, which has its own models on top of NxD."""

from __future__ import annotations

import inspect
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
    newest,
    nxd_prefill_width,
    pad_right,
    sampling_params,
    slots,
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
    if hasattr(neuron_config, "prefill_chunk_size"):
        # `forward` refuses to prefill a model that was compiled for chunks.
        settings["prefill_chunk_size"] = 0
    for name, value in {**settings, **job.stack_options}.items():
        setattr(neuron_config, name, value)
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
        self.longest_prompt = settings.max_context_length
        self.pad_token = model.context_encoding_model.config.pad_token_id or 0
        self.gives_logits = not settings.on_device_sampling or settings.output_logits
        self.max_top_k = settings.max_topk if settings.on_device_sampling else 0
        # The library pads and reorders a batch only for a graph with a single output.
        self.partial_decode = not settings.output_logits

    def prefill(self, rows: list[Row]) -> Result:
        width = nxd_prefill_width(rows, self.longest_prompt)
        ids, _, positions = pad_right(rows, width, self.pad_token)
        return self._forward(rows, ids, positions)

    def decode(self, rows: list[Row]) -> Result:
        return self._forward(rows, *newest(rows))

    def padded_length(self, rows: list[Row]) -> int:
        return self.longest_prompt

    def _forward(self, rows: list[Row], ids: torch.Tensor, positions: torch.Tensor) -> Result:
        outputs = self.model.forward(
            input_ids=ids,
            position_ids=positions,
            seq_ids=slots(rows),
            sampling_params=sampling_params(rows),
        )
        # Before 0.4.4 the graph's result comes wrapped, and `tokens` holds it whatever it is.
        outputs = getattr(outputs, "tokens", outputs)
        if isinstance(outputs, (list, tuple)):
            return Result(tokens=outputs[0], logits=outputs[1])
        return Result(logits=outputs) if self.gives_logits else Result(tokens=outputs)
