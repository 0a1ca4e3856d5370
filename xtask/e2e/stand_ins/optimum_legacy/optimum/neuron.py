"""optimum-neuron 0.0.21 to 0.1.0 as a caller sees it, on the transformers-neuronx stand-in."""

import json
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers_neuronx as tnx
from cached_decoder import read_config
from stand_in import generate


class Config(dict):
    __getattr__ = dict.__getitem__

    def save_pretrained(self, folder):
        Path(folder, "config.json").write_text(json.dumps(self))


class NeuronModelForCausalLM:
    @classmethod
    def from_pretrained(cls, model_id, export=False, **shape):
        """Trap: an older compiler's artifact loads without a word."""
        config = Config(read_config(model_id))
        if export:
            return cls._export(model_id, config, **shape)
        return cls(config, Path(model_id, "checkpoint"), Path(model_id, "compiled"))

    @classmethod
    def _export(cls, model_id, config, batch_size, sequence_length, num_cores, auto_cast_type):
        assert auto_cast_type in ("fp32", "fp16", "bf16")
        config["neuron"] = {
            "batch_size": batch_size,
            "sequence_length": sequence_length,
            "num_cores": num_cores,
            "auto_cast_type": auto_cast_type,
            "compiler_version": metadata.version("neuronx-cc"),
            "checkpoint_id": None,
        }
        return cls(config, model_id)

    def __init__(self, config, checkpoint_dir, compiled_dir=None):
        shape = config["neuron"]
        self.config, self.max_length = config, shape["sequence_length"]
        batch, is_llama = shape["batch_size"], config["model_type"] == "llama"
        arguments = {"n_positions": self.max_length}
        if is_llama and batch > 1:
            shared = tnx.ContinuousBatchingConfig(batch_size_for_shared_caches=batch)
            arguments = {
                "n_positions": [self.max_length],
                "context_length_estimate": [self.max_length],
                "neuron_config": tnx.NeuronConfig(continuous_batching=shared),
            }
        self.model = (tnx.LlamaForSampling if is_llama else tnx.GPT2ForSampling).from_pretrained(
            checkpoint_dir,
            batch_size=batch,
            tp_degree=shape["num_cores"],
            amp=shape["auto_cast_type"].replace("p", ""),
            **arguments,
        )
        if compiled_dir:
            self.model.load(compiled_dir)
        self.model.to_neuron()
        self.continuous_batching = self.model.neuron_config.continuous_batching

    def forward(self, input_ids, cache_ids, start_ids=None):
        return SimpleNamespace(logits=self.model.forward(input_ids, cache_ids, start_ids)[:, None])

    def generate(self, input_ids, attention_mask, generation_config):
        assert generation_config.eos_token_id is not None
        slots = torch.arange(len(input_ids))

        def then(tokens, step):
            mask = torch.nn.functional.pad(attention_mask, (0, step), value=1)
            return self.forward(**self.prepare_inputs_for_decode(tokens, mask, slots)).logits

        inputs = self.prepare_inputs_for_prefill(input_ids, attention_mask, slots)
        generate(lambda: self.forward(**inputs).logits, then, generation_config)

    def prepare_inputs_for_prefill(self, input_ids, attention_mask, seq_ids=None):
        """Takes padding on the left. Continuous batching moves it to the right."""
        pads = self._pads(attention_mask)
        if not self.continuous_batching:
            return {"input_ids": input_ids, "cache_ids": None, "start_ids": pads}
        ids = torch.stack([row.roll(-int(pad)) for row, pad in zip(input_ids, pads, strict=True)])
        real = attention_mask.flip(1)
        places = torch.arange(ids.shape[1]) * real
        return {"input_ids": ids * real, "cache_ids": places, "start_ids": seq_ids}

    def prepare_inputs_for_decode(self, input_ids, attention_mask, seq_ids=None):
        """Trap: unlike NxD Inference's, this mask covers the new token."""
        pads, last = self._pads(attention_mask), attention_mask.shape[1] - 1
        if self.continuous_batching:
            places, starts = (last - pads)[:, None], seq_ids
        else:
            places, starts = torch.tensor([last], dtype=torch.int32), pads
        return {"input_ids": input_ids[:, -1:], "cache_ids": places, "start_ids": starts}

    @staticmethod
    def _pads(mask):
        assert torch.equal(mask, mask.sort(dim=1).values), "the padding is not on the left"
        return mask.argmax(dim=1)
