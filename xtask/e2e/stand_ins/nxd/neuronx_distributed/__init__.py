"""NxD, on which optimum-neuron builds its models. PyPI has only an empty placeholder."""

import enum

import torch
from stand_in import publish, publish_unused

from . import builder, driver, layers, ranks


def divide(total, parts):
    assert total % parts == 0, f"{total} is not divisible by {parts}"
    return total // parts


def topk(tensor, k, dim, gather_dim, **_):
    return ranks.gather(tensor, gather_dim).topk(k, dim)


def _publish(name, **members):
    publish_unused(f"{__name__}.{name}")
    publish(f"{__name__}.{name}", **members)


_publish(
    "parallel_layers.layers",
    ColumnParallelLinear=layers.ColumnParallelLinear,
    RowParallelLinear=layers.RowParallelLinear,
    ParallelEmbedding=layers.ParallelEmbedding,
    SPMDRank=layers.SPMDRank,
)
_publish(
    "parallel_layers.parallel_state",
    model_parallel_is_initialized=lambda: True,
    get_tensor_model_parallel_group=lambda: ranks.group,
    get_tensor_model_parallel_size=lambda: ranks.group.size(),
)
_publish("parallel_layers.utils", divide=divide)
_publish("parallel_layers.pad", get_number_of_extra_heads=lambda heads, tp: -heads % tp)
_publish(
    "parallel_layers.mappings",
    _gather_along_dim=lambda tensor, partition_dim: ranks.gather(tensor, partition_dim),
)
_publish("operators.topk", topk=topk)
_publish("utils.utils", hardware=enum.Enum("hardware", {"TRN1": "trn1", "TRN2": "trn2"}))
_publish("trace.model_builder", ModelBuilder=builder.ModelBuilder, BaseModelInstance=object)
_publish("trace.hlo_utils", NXD_LAYOUT_TRANSFORMATION_OPTIONS="NXD_LAYOUT_TRANSFORMATION_OPTIONS")
_publish("operators.argmax")
for _name in ["expert_mlps", "expert_mlps_v2", "model", "moe_configs", "routing", "shared_experts"]:
    _publish(f"modules.moe.{_name}")

# A traced model is TorchScript, and this one is not.
torch.jit.save, torch.jit.load = builder.save, builder.load
torch.distributed.get_world_size = lambda group: group.size()
driver.plug_in()
