"""The device's own operations, in torch."""

import torch
from stand_in import BAD_SLOTS, publish, publish_unused


class RmsNorm:
    @staticmethod
    def apply(hidden, weight, epsilon, dim):
        return hidden * torch.rsqrt(hidden.square().mean(dim, keepdim=True) + epsilon) * weight


def update_slice(cache, update, *starts):
    """Both are [slots, heads, length, head size]."""
    starts = [int(start) for start in starts] or [0] * cache.dim()
    region = cache[tuple(slice(s, s + size) for s, size in zip(starts, update.shape, strict=True))]
    for row, entries in enumerate(update):
        region[row] = entries.roll(1, dims=1) if starts[0] + row in BAD_SLOTS else entries
    return cache


def xla_hlo_call(function):
    """The real one builds a graph from the function's body. Here its name picks an equivalent."""
    equivalents = {
        "fill_prefix": update_slice,
        "xla_dynamic_update_slice": update_slice,
        "rand_like": torch.rand_like,
    }
    return lambda *arguments: equivalents[function.__name__](*arguments)


publish(
    "torch_neuronx.xla_impl.ops",
    RmsNorm=RmsNorm,
    xla_hlo_call=xla_hlo_call,
    nki_jit=lambda: lambda kernel: kernel,
)
publish("torch_neuronx.utils", get_platform_target=lambda: "trn1")
publish_unused("torch_neuronx")
