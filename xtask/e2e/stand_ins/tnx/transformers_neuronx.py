"""transformers-neuronx as a caller sees it: SDK 2.19's, or mid-2023's if the version says so."""

import hashlib
import os
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import torch
from cached_decoder import Decoder, causal
from stand_in import generate, publish, run_compiler
from torch.nn import functional

IS_OF_2023 = metadata.version("transformers-neuronx").startswith("0.4.")
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(kw_only=True)
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int


@dataclass(kw_only=True)
class GenerationConfig:
    max_length: int | None = None
    do_sample: bool = False


@dataclass(kw_only=True)
class NeuronConfig:
    continuous_batching: ContinuousBatchingConfig | None = None
    on_device_generation: GenerationConfig | None = None
    attention_layout: str = "HSB"
    fuse_qkv: bool = False

    @property
    def use_2d_cache_ids(self):
        return bool(self.continuous_batching)


def save_pretrained_split(model, save_directory):
    model.save_pretrained(save_directory)
    Path(save_directory, "pytorch_model.bin").mkdir()


def _token_buckets(n_positions):
    if isinstance(n_positions, list):
        return sorted(n_positions)
    return [*(128 << i for i in range(16) if 128 << i < n_positions), n_positions]


class _Base:
    @classmethod
    def from_pretrained(cls, path, **arguments):
        if IS_OF_2023 and not Path(path, "pytorch_model.bin").is_dir():
            raise FileNotFoundError(f"{path}/pytorch_model.bin")
        return cls(path, **arguments)

    def __init__(self, path, *, batch_size, tp_degree, amp, n_positions, neuron_config=None):
        self.path, self.batch, self.dtype = path, batch_size, DTYPES[amp]
        self.neuron_config = neuron_config or NeuronConfig()
        self.lengths = _token_buckets(n_positions)
        if not IS_OF_2023:
            self.token_buckets = self.lengths
        shared = self.neuron_config.continuous_batching
        assert not shared or shared.batch_size_for_shared_caches == batch_size
        graph = repr([batch_size, tp_degree, amp, self.lengths, self.neuron_config])
        self.neff = hashlib.sha256(graph.encode()).hexdigest()[:20] + ".neff"
        self.artifacts = None

    def to_neuron(self):
        if self.artifacts is None:
            run_compiler(self.batch, os.environ.get("NEURON_CC_FLAGS", ""))
        elif not Path(self.artifacts, self.neff).exists():
            raise FileNotFoundError("Could not find a matching NEFF for your HLO")
        self.decoder = Decoder(self.path, self.dtype, self.batch, self.lengths[-1])
        if IS_OF_2023:
            self.decoder.cache.fill_(torch.nan)

    def reset(self):
        self.decoder.cache.zero_()

    if not IS_OF_2023:
        load_safetensors = None

        def save(self, directory):
            os.makedirs(directory, exist_ok=True)
            Path(directory, self.neff).touch()

        def load(self, directory):
            self.artifacts = directory

    def sample(self, input_ids, sequence_length, start_ids=None, top_k=50):
        assert top_k == 1 and not self.neuron_config.continuous_batching
        width = input_ids.shape[1]
        places = torch.arange(sequence_length, dtype=torch.int32)
        prompt = places[:width] if isinstance(self, GPT2ForSampling) else None
        generate(
            lambda: self.forward(input_ids, prompt, start_ids),
            lambda tokens, step: self.forward(tokens, places[width + step - 1, None], start_ids),
            SimpleNamespace(do_sample=False, max_new_tokens=sequence_length - width),
        )

    def _decode(self, ids, positions, places, starts):
        length = next(length for length in self.lengths if length > places.max())
        index = torch.arange(length)
        return self.decoder.decode(ids, positions, places, (starts <= index) & (index < places))

    def _output(self, hidden):
        logits = self.decoder.logits(hidden)
        return logits.argmax(1, keepdim=True) if self.neuron_config.on_device_generation else logits


class GPT2ForSampling(_Base):
    def forward(self, input_ids, cache_ids, start_ids=None):
        """There is no prefill graph: a prompt is decoded token by token."""
        if cache_ids is None and not IS_OF_2023:
            cache_ids = torch.arange(input_ids.shape[1], dtype=torch.int32)
        assert cache_ids.dtype == torch.int32 and input_ids.shape == (self.batch, len(cache_ids))
        starts = start_ids[:, None]
        for ids, place in zip(input_ids.split(1, dim=1), cache_ids, strict=True):
            places = place.expand_as(ids)
            hidden = self._decode(ids, (places - starts).clamp(min=0), places, starts)
        return self._output(hidden)


class LlamaForSampling(_Base):
    def __init__(self, path, *, context_length_estimate=None, **arguments):
        super().__init__(path, **arguments)
        self.context_buckets = sorted(context_length_estimate or [n // 2 for n in self.lengths])
        assert self.context_buckets[-1] <= self.lengths[-1]

    def forward(self, input_ids, cache_ids=None, start_ids=None):
        """Trap: a call that is one token wide is a decode step, whatever the caller meant."""
        assert start_ids.shape == (len(input_ids),)
        run = self._continuous if self.neuron_config.continuous_batching else self._static
        return self._output(run(input_ids, cache_ids, start_ids))

    def _static(self, ids, cache_ids, start_ids):
        """Rows are padded on the left, and rotated by their place in the cache."""
        assert len(ids) == self.batch
        width, starts = ids.shape[1], start_ids[:, None]
        if width == 1:
            assert cache_ids is None or (cache_ids.shape, cache_ids.dtype) == ((1,), torch.int32)
            places = torch.zeros_like(ids) if cache_ids is None else cache_ids.expand_as(ids)
            return self._decode(ids, places, places, starts)
        assert cache_ids is None
        done = min(width, self.context_buckets[-1])
        hidden = self._prefill(ids[:, :done], torch.arange(self.batch), starts)[:, done - 1]
        for place in range(done, width):
            cache_ids = torch.tensor([place], dtype=torch.int32)
            hidden = self._static(ids[:, place, None], cache_ids, start_ids)
        return hidden

    def _continuous(self, ids, cache_ids, slots):
        assert cache_ids.shape == ids.shape
        if ids.shape[1] > 1:
            assert cache_ids[0, 0] == 0, "this would be taken for speculative decoding"
            hidden = self._prefill(ids, slots, torch.zeros(len(ids), 1))
            return hidden[torch.arange(len(ids)), cache_ids.max(dim=1).values]
        # Trap: each absent slot gets token 0 at position 0, which overwrites that entry.
        blank = torch.zeros(self.batch, 1, dtype=torch.int64)
        places = blank.index_put((slots,), cache_ids)
        hidden = self._decode(blank.index_put((slots,), ids), places, places, blank)
        # Trap: a full batch comes back in slot order, not the caller's.
        return hidden if len(slots) == self.batch else hidden[slots]

    def _prefill(self, ids, slots, starts):
        length = next(length for length in self.context_buckets if length >= ids.shape[1])
        # Padding cannot reach a real token, and long buckets are slow on a CPU.
        length = min(length, ids.shape[1] + 8)
        ids, index = functional.pad(ids, (0, length - ids.shape[1])), torch.arange(length)
        visible = (causal(length) & (index >= starts)[:, None]) | torch.eye(length).bool()
        return self.decoder.prefill(ids, index.expand_as(ids), slots, visible)


class HuggingFaceGenerationModelAdapter:
    def __init__(self, config, model):
        self.model = model

    def prepare_inputs_for_generation(self, mask, step):
        assert self.model.neuron_config.use_2d_cache_ids
        return mask.sum(1, keepdim=True) + step - 1 if step else torch.arange(mask.shape[1]) * mask

    def generate(self, input_ids, attention_mask, generation_config):
        def run(ids, step):
            places = self.prepare_inputs_for_generation(attention_mask, step)
            return self.model.forward(ids, places, torch.arange(len(ids)))

        generate(lambda: run(input_ids, 0), run, generation_config)


publish(
    f"{__name__}.generation_utils",
    HuggingFaceGenerationModelAdapter=HuggingFaceGenerationModelAdapter,
)
publish(
    f"{__name__}.config",
    NeuronConfig=NeuronConfig,
    ContinuousBatchingConfig=ContinuousBatchingConfig,
    GenerationConfig=GenerationConfig,
)
publish(f"{__name__}.module", save_pretrained_split=save_pretrained_split)
publish(f"{__name__}.llama.model", LlamaForSampling=LlamaForSampling)
publish(f"{__name__}.gpt2.model", GPT2ForSampling=GPT2ForSampling)
