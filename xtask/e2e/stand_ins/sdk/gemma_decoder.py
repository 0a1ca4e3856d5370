"""Gemma 3 over the same slotted cache."""

from cached_decoder import Decoder
from torch.nn import functional


class GemmaDecoder(Decoder):
    def _embed(self, ids):
        return self.table[ids] * self.table.new_tensor(self.table.shape[1] ** 0.5)

    def _slides(self, layer):
        return (int(layer.split(".")[1]) + 1) % self.config["sliding_window_pattern"] != 0

    def _place(self, queries, keys, layer, positions):
        config = self.config
        base = config["rope_local_base_freq" if self._slides(layer) else "rope_theta"]
        positions = positions / (1 if self._slides(layer) else config["rope_scaling"]["factor"])
        queries = self._norm(queries, f"{layer}.self_attn.q_norm")
        queries = queries * (self.head_size / config["query_pre_attn_scalar"]) ** 0.5
        keys = self._norm(keys, f"{layer}.self_attn.k_norm")
        return (self._rotate(own, positions, base) for own in (queries, keys))

    def _attention_output(self, mixed, layer):
        output = super()._attention_output(mixed, layer)
        return self._norm(output, f"{layer}.post_attention_layernorm")

    def _mlp(self, hidden, layer):
        normed = self._norm(hidden, f"{layer}.pre_feedforward_layernorm")
        gate, up = (self._linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        wide = functional.gelu(gate, approximate="tanh") * up
        output = self._linear(wide, f"{layer}.mlp.down_proj")
        return self._norm(output, f"{layer}.post_feedforward_layernorm")

    def _norm(self, hidden, name):
        weight = 1 + self.weights[f"{name}.weight"].float()
        normed = functional.rms_norm(
            hidden.float(), weight.shape, weight, self.config["rms_norm_eps"]
        )
        return normed.to(hidden.dtype)
