"""Layers that hold one rank's share of a weight. `share` cuts that from the whole."""

import torch
from torch import nn
from torch.nn import functional

from . import ranks


def _parameter(*shape, dtype):
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def _padding(size, allowed):
    extra = -size % ranks.group.size()
    assert allowed or not extra, f"{size} cannot be shared between {ranks.group.size()} ranks"
    return extra


def _cut(whole, dim, rank):
    size = list(whole.shape)
    size[dim] = -size[dim] % ranks.group.size()
    padded = torch.cat([whole, whole.new_zeros(size)], dim) if size[dim] else whole
    return padded.chunk(ranks.group.size(), dim)[rank]


class ColumnParallelLinear(nn.Module):
    def __init__(
        self, inputs, outputs, bias=True, gather_output=True, dtype=torch.float32, pad=False, **_
    ):
        super().__init__()
        self.outputs, self.gather_output = outputs, gather_output
        self.tensor_parallel_group = ranks.group
        extra = _padding(outputs, pad)
        # Gathering drops the padding, and leaves none for the model to mask.
        self.pad_size = 0 if gather_output else extra
        own = (outputs + extra) // ranks.group.size()
        self.weight = _parameter(own, inputs, dtype=dtype)
        self.bias = _parameter(own, dtype=dtype) if bias else None

    def share(self, name, whole, rank):
        weight, parts = self.weight, [whole]
        if getattr(weight, "fused_qkv", False):
            heads = [weight.num_attention_heads, *[weight.num_key_value_heads] * 2]
            parts = whole.split([count * weight.head_dim for count in heads])
        return torch.cat([_cut(part, 0, rank) for part in parts])

    def forward(self, hidden):
        own = functional.linear(hidden, self.weight, self.bias)
        return ranks.gather(own, -1)[..., : self.outputs] if self.gather_output else own


class RowParallelLinear(nn.Module):
    def __init__(
        self, inputs, outputs, bias, input_is_parallel, dtype=torch.float32, pad=False, **_
    ):
        super().__init__()
        assert input_is_parallel
        own = (inputs + _padding(inputs, pad)) // ranks.group.size()
        self.weight = _parameter(outputs, own, dtype=dtype)
        self.bias = _parameter(outputs, dtype=dtype) if bias else None

    def share(self, name, whole, rank):
        return _cut(whole, 1, rank) if name == "weight" else whole

    def forward(self, hidden):
        total = sum(ranks.exchange(functional.linear(hidden, self.weight)))
        return total if self.bias is None else total + self.bias


class ParallelEmbedding(nn.Module):
    """Each rank holds the whole table, since sharing it changes no number."""

    def __init__(self, vocabulary, size, padding_idx=None, dtype=torch.float32, **_):
        super().__init__()
        self.weight = _parameter(vocabulary, size, dtype=dtype)

    def forward(self, ids):
        return functional.embedding(ids, self.weight)


class SPMDRank(nn.Module):
    def __init__(self, world_size):
        super().__init__()

    def get_rank(self):
        return torch.tensor([ranks.group.local.rank], dtype=torch.int32)
