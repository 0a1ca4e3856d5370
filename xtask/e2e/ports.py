"""Llama, written again as a port would be: with fused projections and names of its own."""

import json
from pathlib import Path
from typing import Any

import logitdiff
import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    stored = load_file(folder / "model.safetensors")
    weights = {k.removeprefix("model.").removesuffix(".weight"): it for k, it in stored.items()}
    return config, {"lm_head": weights["embed_tokens"], **weights}


class Norm(nn.Module):
    def __init__(self, gamma: Any, epsilon: float) -> None:
        super().__init__()
        self.gamma, self.epsilon = nn.Parameter(gamma.clone()), epsilon

    def forward(self, x: Any) -> Any:
        return functional.rms_norm(x, self.gamma.shape, self.gamma, self.epsilon)


class Dense(nn.Module):
    """Holds its weights transposed, as JAX does."""

    def __init__(self, *parts: Any) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.cat(parts).T.contiguous())
        self.widths = [len(part) for part in parts]

    def forward(self, x: Any) -> Any:
        return x @ self.kernel


class Mixer(nn.Module):
    def __init__(self, config: dict[str, Any], weights: dict[str, Any], layer: str) -> None:
        super().__init__()
        self.qkv = Dense(*(weights[f"{layer}.self_attn.{part}_proj"] for part in "qkv"))
        self.out = Dense(weights[f"{layer}.self_attn.o_proj"])
        self.size, self.base = config["head_dim"], config["rope_theta"]
        self.scale = self.size**-0.5
        self.cache: dict[int, Any] = {}

    def forward(self, x: Any, rows: list[tuple[int, int, int]]) -> Any:
        """`rows` has the slot, first position and count of the tokens that lie end to end."""
        mixed = []
        fused = self.qkv(x).split([count for *_, count in rows])
        for own, (slot, start, count) in zip(fused, rows, strict=True):
            parts = own.split(self.qkv.widths, 1)
            q, k, v = (it.unflatten(1, (-1, self.size)).transpose(0, 1) for it in parts)
            at = torch.arange(start, start + count)
            new = torch.stack([self.rotated(k, at), v])
            kv = self.cache[slot] = torch.cat([self.cache[slot], new], 2) if start else new
            visible = torch.arange(start + count) <= at[:, None]
            heads = functional.scaled_dot_product_attention(
                self.rotated(q, at), *kv, visible, scale=self.scale, enable_gqa=True
            )
            mixed.append(heads.transpose(0, 1).flatten(1))
        return self.out(torch.cat(mixed))

    def rotated(self, heads: Any, at: Any) -> Any:
        angles = at[:, None] * self.base ** -(torch.arange(0, self.size, 2) / self.size)
        cos, sin, (low, high) = angles.cos(), angles.sin(), heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(heads.dtype)


class Ffn(nn.Module):
    def __init__(self, weights: dict[str, Any], layer: str) -> None:
        super().__init__()
        self.w_in = Dense(*(weights[f"{layer}.mlp.{part}_proj"] for part in ("up", "gate")))
        self.w_out = Dense(weights[f"{layer}.mlp.down_proj"])
        self.activation: Any = functional.silu

    def forward(self, x: Any) -> Any:
        up, gate = self.w_in(x).chunk(2, -1)
        return self.w_out(self.activation(gate) * up)


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], weights: dict[str, Any], layer: str) -> None:
        super().__init__()
        self.n1 = Norm(weights[f"{layer}.input_layernorm"], config["rms_norm_eps"])
        self.n2 = Norm(weights[f"{layer}.post_attention_layernorm"], config["rms_norm_eps"])
        self.mixer, self.ffn = Mixer(config, weights, layer), Ffn(weights, layer)

    def forward(self, x: Any, rows: Any) -> Any:
        x = x + self.mixer(self.n1(x), rows)
        return x + self.ffn(self.n2(x))


class TorchPort:
    """An engine with a `module`. Every row's tokens lie end to end."""

    def __init__(self, folder: Path, dtype: Any) -> None:
        config, weights = _read(folder)
        layers = (f"layers.{index}" for index in range(config["num_hidden_layers"]))
        parts = {
            "tokens": nn.Embedding.from_pretrained(weights["embed_tokens"].clone()),
            "blocks": nn.ModuleList(Block(config, weights, layer) for layer in layers),
            "last": Norm(weights["norm"], config["rms_norm_eps"]),
            "unembed": Dense(weights["lm_head"]),
        }
        self.module = nn.ModuleDict(parts).to(dtype).requires_grad_(False)

    def prefill(self, rows: list[logitdiff.Admission]) -> Any:
        ids = [token for row in rows for token in row.prompt]
        return self._forward(ids, [(row.slot, 0, len(row.prompt)) for row in rows])

    def decode(self, rows: list[logitdiff.Feed]) -> Any:
        return self._forward([it.token for it in rows], [(it.slot, it.position, 1) for it in rows])

    def release(self, slots: list[int]) -> None:
        pass

    def _forward(self, ids: list[int], rows: list[tuple[int, int, int]]) -> Any:
        x = self.module.tokens(torch.tensor(ids))
        for block in self.module.blocks:
            x = block(x, rows)
        newest = torch.tensor([count for *_, count in rows]).cumsum(0) - 1
        return self.module.unembed(self.module.last(x)[newest])


class NumpyPort:
    """An engine that taps its tensors, and runs one row at a time in f32."""

    def __init__(self, folder: Path) -> None:
        self.config, weights = _read(folder)
        self.weights = {name: it.float().numpy() for name, it in weights.items()}
        self.cache: dict[tuple[int, int], Any] = {}

    def prefill(self, rows: list[logitdiff.Admission]) -> Any:
        return [self._forward(row.slot, row.prompt, 0) for row in rows]

    def decode(self, rows: list[logitdiff.Feed]) -> Any:
        return [self._forward(row.slot, [row.token], row.position) for row in rows]

    def release(self, slots: list[int]) -> None:
        pass

    def _forward(self, slot: int, ids: list[int], start: int) -> Any:
        tap, at = logitdiff.tap, np.arange(start, start + len(ids))
        x = tap("embedded", self.weights["embed_tokens"][ids])
        for index in range(self.config["num_hidden_layers"]):

            def dense(x: Any, name: str, index: int = index) -> Any:
                return x @ self.weights[f"layers.{index}.{name}_proj"].T

            normed = tap(f"L{index}/ln_a", self._norm(x, f"layers.{index}.input_layernorm"))
            parts = (tap(f"L{index}/{it}", dense(normed, f"self_attn.{it}")) for it in "qkv")
            mixed = tap(f"L{index}/mixed", self._attend((slot, index), at, *parts))
            x = tap(f"L{index}/mid", x + dense(mixed, "self_attn.o"))
            normed = self._norm(x, f"layers.{index}.post_attention_layernorm")
            gate, up = (dense(tap("ln_b", normed), f"mlp.{it}") for it in ("gate", "up"))
            wide = tap(f"L{index}/wide", gate / (1 + np.exp(-gate)) * up)
            x = tap(f"L{index}/end", x + tap(f"L{index}/ffn", dense(wide, "mlp.down")))
        return self._norm(x, "norm")[-1] @ self.weights["lm_head"].T

    def _norm(self, x: Any, name: str) -> Any:
        squares = (x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]
        return x / np.sqrt(squares) * self.weights[name]

    def _attend(self, key: tuple[int, int], at: Any, *parts: Any) -> Any:
        size = self.config["head_dim"]
        q, k, v = (it.reshape(len(at), -1, size).swapaxes(0, 1) for it in parts)
        turns = np.exp(1j * at[:, None] * self.config["rope_theta"] ** -(np.r_[:size:2] / size))
        q, k = ((it[..., : size // 2] + 1j * it[..., size // 2 :]) * turns for it in (q, k))
        if at[0]:
            k, v = (np.concatenate(it, 1) for it in zip(self.cache[key], (k, v), strict=True))
        self.cache[key] = k, v
        k, v = (it.repeat(len(q) // len(it), 0) for it in (k, v))
        scores = (q @ k.conj().swapaxes(1, 2)).real / size**0.5
        weights = np.exp(scores - scores.max(-1, keepdims=True)) * (
            np.r_[: at[-1] + 1] <= at[:, None]
        )
        mixed = weights / weights.sum(-1, keepdims=True) @ v
        return mixed.swapaxes(0, 1).reshape(len(at), -1).astype(np.float32)
