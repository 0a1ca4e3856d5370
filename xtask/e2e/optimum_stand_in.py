"""Stands in for `optimum.neuron` 0.0.2x in the wheels that `bisect` is tested with.

It is a Llama in f32, with one kernel and a compiler that come from two other stand-in wheels.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import neuronxcc
import torch
import transformers_neuronx
from safetensors.torch import load_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu


class NeuronModelForCausalLM:
    continuous_batching = True

    def __init__(self, folder: Path, length: int) -> None:
        self.max_length = length
        self.settings = json.loads((folder / "config.json").read_text())
        self.weights = {k: v.float() for k, v in load_file(folder / "model.safetensors").items()}
        self.config = SimpleNamespace(save_pretrained=lambda _: None)
        self.model = SimpleNamespace(save=lambda _: None)
        self.prompt_lengths: dict[int, int] = {}

    @classmethod
    def from_pretrained(cls, folder: str, *, sequence_length: int, **_: Any) -> Any:
        neuronxcc.compile_graph(transformers_neuronx.GRAPH_FORMAT)
        return cls(Path(folder), sequence_length)

    def prepare_inputs_for_prefill(self, ids: Any, mask: Any, seq_ids: Any) -> dict[str, Any]:
        self.prompt_lengths.update(zip(seq_ids.tolist(), mask.sum(1).tolist(), strict=True))
        return self.prepare_inputs_for_decode(ids, mask, seq_ids)

    def prepare_inputs_for_decode(self, ids: Any, mask: Any, seq_ids: Any) -> dict[str, Any]:
        return {
            "rows": [row[real == 1] for row, real in zip(ids, mask, strict=True)],
            "slots": seq_ids.tolist(),
        }

    def forward(self, rows: list[Any], slots: list[int]) -> Any:
        return SimpleNamespace(logits=torch.stack([*map(self._last_logits, rows, slots)]))

    def _last_logits(self, ids: Any, slot: int) -> Any:
        embedding = self.weights["model.embed_tokens.weight"]
        width = embedding.shape[1] // self.settings["num_attention_heads"]
        positions = torch.arange(len(ids))
        positions[self.prompt_lengths[slot] :] += transformers_neuronx.decode_offset(slot)
        rates = self.settings["rope_theta"] ** (-torch.arange(0, width, 2) / width)
        angles = (positions[:, None] * rates).repeat(1, 2)

        def rotate(x: Any) -> Any:
            low, high = x.chunk(2, -1)
            return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

        def norm(x: Any, name: str) -> Any:
            gain = self.weights[f"model.{name}.weight"]
            return rms_norm(x, gain.shape, gain, self.settings["rms_norm_eps"])

        def linear(x: Any, name: str) -> Any:
            return x @ self.weights[f"model.{name}_proj.weight"].T

        stream = embedding[ids]
        for layer in map("layers.{}".format, range(self.settings["num_hidden_layers"])):
            x = norm(stream, f"{layer}.input_layernorm")
            q, k, v = (
                linear(x, f"{layer}.self_attn.{part}").unflatten(1, (-1, width)).transpose(0, 1)
                for part in "qkv"
            )
            mixed = scaled_dot_product_attention(
                rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
            )
            stream = stream + linear(mixed.transpose(0, 1).flatten(1), f"{layer}.self_attn.o")
            x = norm(stream, f"{layer}.post_attention_layernorm")
            inner = silu(linear(x, f"{layer}.mlp.gate")) * linear(x, f"{layer}.mlp.up")
            stream = stream + linear(inner, f"{layer}.mlp.down")
        return norm(stream[-1:], "norm") @ embedding.T
