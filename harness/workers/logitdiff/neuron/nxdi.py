"""NxD Inference."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

import torch
from neuronx_distributed_inference.models import config as configs
from neuronx_distributed_inference.utils import hf_adapter

from ..description import Quantisation
from ..engine import Failure
from ..taps import INPUT
from . import nxdi_config
from .job import Job
from .model import (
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
    sampling_params,
    slots,
    tapped,
)

# These change what a call takes or gives.
UNSUPPORTED = ("async_mode", "is_block_kv_layout", "speculation_length", "is_medusa", "lora_config")
QUANTISED_WEIGHTS = "logitdiff-quantised.pt"


def build(job: Job) -> Model:
    cls = _model_class(job.model_type)
    if job.staging is not None:
        with job.compiling() as folder:
            config = _configure(cls, job, folder)
            nxdi_config.export_fp8_variables(config.neuron_config)
            if config.neuron_config.quantized:
                _quantise(cls, job, config)
            compiling = cls(job.setup.model_dir, config)
            for graph in compiling.models:
                graph.compiler_args += f" {job.compiler_flags}"
            compiling.compile(folder)
            del compiling
    with job.loading():
        checkpoint = hf_adapter.load_pretrained_config(job.setup.model_dir)
        config = nxdi_config.load(cls.get_config_cls(), job.artifact, checkpoint)
        _check_supported(config.neuron_config)
        nxdi_config.export_fp8_variables(config.neuron_config)
        # The saved config names the folder in which the artifact was compiled.
        if (own := Path(job.artifact, QUANTISED_WEIGHTS)).exists():
            config.neuron_config.quantized_checkpoints_path = str(own)
        model = cls(job.setup.model_dir, config)
        model.load(job.artifact)
    return NxdiModel(model, job)


def _model_class(model_type: str) -> Any:
    """The library's own table of classes imports every model, vision ones included."""
    family = model_type.replace("_text", "")
    name = f"neuronx_distributed_inference.models.{family}.modeling_{family}"
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or "?"):
            raise
        message = f"this version of NxD Inference has no {model_type} model"
        raise Failure("missing", message, "upgrade it, or choose another --stack") from error
    return getattr(module, f"Neuron{family.title().replace('_', '')}ForCausalLM")


def _quantise(cls: Any, job: Job, config: Any) -> None:
    """The library loads quantised weights only from a checkpoint that was saved apart."""
    path = config.neuron_config.quantized_checkpoints_path
    if not os.path.isfile(path) and not (os.path.isdir(path) and os.listdir(path)):
        cls.save_quantized_state_dict(job.setup.model_dir, config)


def _configure(cls: Any, job: Job, folder: str) -> Any:
    capture = job.shape.hidden_states and hasattr(configs, "TensorCaptureConfig")
    settings: dict[str, Any] = {
        "tp_degree": job.tp,
        "batch_size": job.shape.batch,
        "seq_len": job.seq_len,
        "max_context_length": max(job.buckets or [job.seq_len]),
        "torch_dtype": DTYPES[job.setup.dtype],
    }
    if job.continuous:
        settings.update(is_continuous_batching=True, ctx_batch_size=1)
    # The capture's registry is emptied by the first bucket that is traced.
    if job.buckets and not capture:
        settings.update(
            enable_bucketing=True,
            context_encoding_buckets=sorted(job.buckets),
            token_generation_buckets=sorted({*job.buckets, job.seq_len}),
        )
    # Captured tensors come only beside the sampler's token, and logits only if asked for too.
    if job.device_sampler or capture:
        sampler = configs.OnDeviceSamplingConfig(dynamic=job.device_sampler)
        settings.update(on_device_sampling_config=sampler, output_logits=True)
    if job.stack_options.get("quantized"):
        settings["quantized_checkpoints_path"] = os.path.join(folder, QUANTISED_WEIGHTS)
    settings.update(nxdi_config.revived(job.stack_options))
    neuron_config = cls.get_neuron_config_cls()(**settings)
    job.check_stack_options(neuron_config)
    _check_supported(neuron_config)
    load_config = hf_adapter.load_pretrained_config(job.setup.model_dir)
    config = cls.get_config_cls()(neuron_config, load_config=load_config)
    job.read_back(neuron_config, DTYPES[job.setup.dtype])
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0
    if capture:
        neuron_config.tensor_capture_config = configs.TensorCaptureConfig(
            modules_to_capture=_captured_modules(job.model_type, config.num_hidden_layers),
            capture_inputs=True,
        )
    return config


def _captured_modules(model_type: str, layers: int) -> list[str]:
    """The residual stream enters the MLP's norm after attention, and leaves the layer after it."""
    gemma = model_type.startswith("gemma")
    norm = "pre_feedforward_layernorm" if gemma else "post_attention_layernorm"
    return [name for i in range(layers) for name in (f"layers.{i}.{norm}", f"layers.{i}")]


def _check_supported(neuron_config: Any) -> None:
    used = [name for name in UNSUPPORTED if getattr(neuron_config, name, None)]
    if neuron_config.padding_side != "right":
        used.append("left padding")
    if used:
        raise Failure(
            "missing",
            f"the NxD Inference adapter cannot drive a model with {', '.join(used)}",
            "compile without that, or serve the model with vLLM and use --backend openai",
        )


class NxdiModel(Model):
    not_checked = (
        "NxD Inference's async mode, block cache, prefix caching, speculation and LoRA: "
        "check a server that has them with --backend openai",
    )

    def __init__(self, model: Any, job: Job) -> None:
        settings = model.neuron_config
        sampler = settings.on_device_sampling_config
        self.model = model
        self.prefill_buckets = model.context_encoding_model.neuron_config.buckets
        self.buckets = [*self.prefill_buckets, *model.token_generation_model.neuron_config.buckets]
        self.continuous = settings.is_continuous_batching
        self.seq_len = settings.max_length
        self.longest_prompt = self.prefill_buckets[-1]
        self.pad_token = model.context_encoding_model.config.pad_token_id or 0
        self.gives_logits = sampler is None or getattr(settings, "output_logits", False)
        # Not every version can pad the batch of a graph with several outputs.
        self.partial_decode = sampler is None or not self.gives_logits
        modules = _captured_modules(job.model_type, model.config.num_hidden_layers)
        capture = getattr(settings, "tensor_capture_config", None)
        self.gives_hidden_states = bool(
            job.shape.hidden_states and capture and capture.modules_to_capture == modules
        )
        self.can_capture = hasattr(configs, "TensorCaptureConfig")
        self.captured_names = [module + end for module in modules for end in ("", INPUT)]
        if sampler is not None and (job.device_sampler or not self.gives_hidden_states):
            self.max_top_k = sampler.global_topk if sampler.dynamic else 1

    def quantisation(self) -> Quantisation:
        return nxdi_config.quantisation(
            self.model.neuron_config, self.model.config.num_hidden_layers
        )

    def prefill(self, rows: list[Row]) -> Result:
        width = nxd_prefill_width(rows, self.longest_prompt)
        ids, mask, positions = pad_right(rows, width, self.pad_token)
        return self._forward(rows, ids, mask, positions)

    def decode(self, rows: list[Row]) -> Result:
        tokens, positions = newest(rows)
        # The mask covers cached entries only: one for the new token would expose a stale entry.
        mask = (torch.arange(int(positions.max())) < positions).long()
        return self._forward(rows, tokens, mask, positions)

    def generate(self, rows: list[Row], steps: int, watch: Watch) -> None:
        settings = greedy(steps, self.pad_token, self.model.config.vocab_size)
        # The adapter keeps the `forward` that it finds.
        with tapped(self.model, "forward", lambda it: watch(Result(it.logits, it.tokens))):
            hf_adapter.HuggingFaceGenerationAdapter(self.model).generate(
                **library_batch(rows, self.pad_token), generation_config=settings
            )

    def padded_length(self, rows: list[Row]) -> int:
        width = nxd_prefill_width(rows, self.longest_prompt)
        return next((size for size in self.prefill_buckets if width < size), self.longest_prompt)

    def _forward(
        self, rows: list[Row], ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor
    ) -> Result:
        outputs = self.model(
            input_ids=ids,
            seq_ids=slots(rows),
            attention_mask=mask,
            position_ids=positions,
            sampling_params=sampling_params(rows),
        )
        if not self.gives_hidden_states:
            return Result(outputs.logits, outputs.tokens)
        hidden = self._hidden_states(outputs.captured_tensors, positions)
        named = list(zip(self.captured_names, outputs.captured_tensors))
        # In running order, a layer's input comes first and its output last.
        layers = (named[start : start + 4] for start in range(0, len(named), 4))
        ordered = [layer[place] for layer in layers for place in (3, 1, 0, 2)]
        return Result(outputs.logits, outputs.tokens, hidden, ordered)

    def _hidden_states(self, captured: list[torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
        """Each module gives its output and then its input."""
        streams = [t for i in range(0, len(captured), 4) for t in captured[i + 1 : i + 3]]
        if any(t.dim() != 3 or t.shape[1] < positions.shape[1] for t in streams):
            raise Failure(
                "crash",
                "NxD Inference captured only part of the residual stream",
                "turn off fused kernels and sequence parallelism in [backend.stack_options]",
            )
        rows, ends = torch.arange(len(positions)), positions.argmax(dim=1)
        return torch.stack([stream[rows, ends] for stream in streams], dim=1)
