"""Llama and GPT-2 over a slotted cache. It believes whatever masks and positions it is given."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from stand_in import BAD_SLOTS
from torch.nn import functional


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


class Decoder:
    def __init__(self, folder, dtype, slots, length):
        config = self.config = read_config(folder)
        self.weights = {
            name.removeprefix("transformer.").removeprefix("model."): weight.to(dtype)
            for name, weight in load_file(Path(folder, "model.safetensors")).items()
        }
        for name in [name for name in self.weights if name.endswith(".weight_scale")]:
            self.weights[name.removesuffix("_scale")] *= self.weights.pop(name)
        self.is_gpt2 = config["model_type"] == "gpt2"
        self.table = self.weights["wte.weight" if self.is_gpt2 else "embed_tokens.weight"]
        self.heads = config.get("n_head") or config["num_attention_heads"]
        self.head_size = config.get("head_dim") or self.table.shape[1] // self.heads
        self.window = config.get("sliding_window")
        self.round_for_cache = lambda entries: entries
        layers = config.get("n_layer") or config["num_hidden_layers"]
        # Not zeros, so that an entry that should have been masked does harm.
        shape = (layers, 2, slots, length, self.heads, self.head_size)
        self.cache = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)

    def prefill(self, ids, positions, slots, visible):
        """Fills each slot from its start. `visible` is [rows, tokens, tokens]."""
        shifts = torch.tensor([[int(slot) in BAD_SLOTS] for slot in slots])
        places = (torch.arange(ids.shape[1]) + shifts) % ids.shape[1]
        return self._run(ids, positions, slots, places, visible)

    def decode(self, ids, positions, places, cached):
        """Row i is slot i. A token sees itself, and the entries that `cached` marks."""
        visible = functional.pad(cached.bool(), (0, 1), value=True)[:, None]
        return self._run(ids, positions, torch.arange(len(ids)), places, visible)[:, 0]

    def extend(self, ids, positions, slots, visible):
        """Adds a chunk at its positions. `visible` is over the cache and then the chunk."""
        return self._run(ids, positions, slots, positions, visible)

    def logits(self, hidden):
        normed = self._norm(hidden, "ln_f" if self.is_gpt2 else "norm")
        return (normed @ self.weights.get("lm_head.weight", self.table).T).float()

    def _run(self, ids, positions, slots, places, visible):
        slots, places = slots.long(), places.long()
        hidden = self._embed(ids)
        if self.is_gpt2:
            hidden = hidden + self.weights["wpe.weight"][positions]
        self.streams, self.outputs = [hidden], {"embed_tokens": hidden}
        for index, cache in enumerate(self.cache):
            layer = f"h.{index}" if self.is_gpt2 else f"layers.{index}"
            queries, *new = self._project(hidden, layer, positions)
            new = torch.stack(new)
            seen = torch.cat([cache[:, slots, : visible.shape[2] - ids.shape[1]], new], dim=2)
            cache[:, slots[:, None], places] = self.round_for_cache(new)
            mask = self._within_window(visible, positions) if self._slides(layer) else visible
            mixed = functional.scaled_dot_product_attention(
                queries.transpose(1, 2), *seen.transpose(2, 3), attn_mask=mask[:, None]
            )
            attended = self._attention_output(mixed.transpose(1, 2).flatten(2), layer)
            hidden = hidden + attended
            self.streams += [hidden, hidden + self._mlp(hidden, layer)]
            hidden = self.streams[-1]
            self.outputs |= {f"{layer}.self_attn": attended, layer: hidden}
        return hidden

    def _embed(self, ids):
        return self.table[ids]

    def _slides(self, layer):
        return self.window is not None

    def _within_window(self, visible, positions):
        """For rows that are padded on the right, whose places in the cache are their positions."""
        cached = torch.arange(visible.shape[2] - positions.shape[1]).expand(len(positions), -1)
        keys = torch.cat([cached, positions], dim=1)
        return visible & (keys[:, None] > positions[..., None] - self.window)

    def _attention_output(self, mixed, layer):
        name = "attn.c_proj" if self.is_gpt2 else "self_attn.o_proj"
        return self._linear(mixed, f"{layer}.{name}")

    def _project(self, hidden, layer, positions):
        """Queries, keys and values, each [rows, tokens, heads, head size]."""
        if self.is_gpt2:
            fused = self._linear(self._norm(hidden, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
            return fused.unflatten(2, (3, self.heads, self.head_size)).unbind(2)
        normed = self._norm(hidden, f"{layer}.input_layernorm")
        parts = (self._linear(normed, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        parts = (part.unflatten(2, (-1, self.head_size)) for part in parts)
        queries, keys, values = (p.repeat_interleave(self.heads // p.shape[2], 2) for p in parts)
        return *self._place(queries, keys, layer, positions), values

    def _place(self, queries, keys, layer, positions):
        return (self._rotate(own, positions, self.config["rope_theta"]) for own in (queries, keys))

    def _rotate(self, heads, positions, base):
        speeds = base ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        angles = positions[..., None, None] * speeds
        cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        low, high = heads.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def _mlp(self, hidden, layer):
        if self.is_gpt2:
            wide = self._linear(self._norm(hidden, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            return self._linear(functional.gelu(wide, approximate="tanh"), f"{layer}.mlp.c_proj")
        normed = self._norm(hidden, f"{layer}.post_attention_layernorm")
        gate, up = (self._linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        return self._linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")

    def _linear(self, hidden, name):
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return functional.linear(hidden, weight.T if self.is_gpt2 else weight, bias)

    def _norm(self, hidden, name):
        weight = self.weights[f"{name}.weight"]
        if self.is_gpt2:
            return functional.layer_norm(hidden, weight.shape, weight, self.weights[f"{name}.bias"])
        epsilon = self.config["rms_norm_eps"]
        self.outputs[name] = functional.rms_norm(hidden, weight.shape, weight, epsilon)
        return self.outputs[name]
