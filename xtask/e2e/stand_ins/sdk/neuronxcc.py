"""The compiler's package, with torch in place of its kernels."""

from importlib import metadata

import torch
from stand_in import publish, publish_unused

__version__ = metadata.version("neuronx-cc")


def attention_isa_kernel(queries, keys, values, scale, out, kernel_name):
    """All but `values` are [heads, head size, length]."""
    assert kernel_name.startswith("Causal")
    heads = (t[None].contiguous() for t in (queries.mT, keys.mT, values))
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale)
    out.copy_(mixed[0].mT)


def cumsum(tensor, out, axis):
    out.copy_(tensor.cumsum(axis))


publish("neuronxcc.nki._private_kernels.attention", attention_isa_kernel=attention_isa_kernel)
publish("neuronxcc.nki._private_kernels.cumsum", cumsum=cumsum)
publish_unused("neuronxcc.nki.language")
