"""Coarse but healthy devices in PyTorch: real quantisers, and emulations from the formats' papers.

Nothing here shares code with the twin.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .torch_engine import Engine

Rounder = Callable[[Any], Any]
Plant = Callable[[Engine], object]
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def grouped(round_groups: Rounder, size: int | None = None) -> Rounder:
    """Groups lie along the last axis, and with no size are all of it."""
    return lambda x: torch.cat([round_groups(it) for it in x.split(size or x.shape[-1], -1)], -1)


def whole(round_groups: Rounder) -> Rounder:
    return lambda x: round_groups(x.flatten()).view_as(x)


def blocks(round_groups: Rounder, size: int) -> Rounder:
    return lambda x: torch.cat([grouped(whole(round_groups), size)(it) for it in x.split(size)])


def peak(x: Any) -> Any:
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-30)


def scaled(cast: Rounder, largest: float) -> Rounder:
    return lambda x: cast(x * (largest / peak(x))) * (peak(x) / largest)


def shared_exponent(cast: Rounder, headroom: int) -> Rounder:
    def round_groups(x: Any) -> Any:
        unit = 2 ** (peak(x).log2().floor() - headroom)
        return cast(x / unit) * unit

    return round_groups


def integer(largest: int) -> Rounder:
    return lambda x: x.round().clamp(-largest, largest)


def as_type(dtype: Any, largest: float) -> Rounder:
    return lambda x: x.clamp(-largest, largest).to(dtype).float()


def as_fp4(x: Any) -> Any:
    return FP4[(x.abs()[..., None] - FP4).abs().argmin(-1)] * x.sign()


def as_nvfp4(x: Any) -> Any:
    outer = x.abs().max() / (6 * 448)

    def round_groups(group: Any) -> Any:
        unit = E4M3(peak(group) / 6 / outer).clamp(min=2**-9) * outer
        return as_fp4(group / unit) * unit

    return grouped(round_groups, 16)(x)


def as_uint4(x: Any) -> Any:
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    unit = (high - low) / 15
    zero = (-low / unit).round()
    return (((x / unit).round() + zero).clamp(0, 15) - zero) * unit


def as_tf32(x: Any) -> Any:
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


E4M3, E4M3_240 = as_type(torch.float8_e4m3fn, 448), as_type(torch.float8_e4m3fn, 240)
INT8, FP8, FP8_240 = scaled(integer(127), 127), scaled(E4M3, 448), scaled(E4M3_240, 240)
BFP8, BFP4 = (grouped(shared_exponent(integer(2**n - 1), n - 1), 16) for n in (7, 3))
MXFP8 = grouped(shared_exponent(E4M3, 8), 32)


def linears(engine: Engine) -> list[tuple[str, Any]]:
    modules = engine.model.model.layers.named_modules()
    return [(name, it) for name, it in modules if isinstance(it, torch.nn.Linear)]


def quantised(
    weights: Rounder | None = None,
    activations: Rounder | None = None,
    cache: Rounder | None = None,
    head: Rounder | None = None,
    gate_and_up: Rounder | None = None,
) -> Plant:
    def applied(rounder: Rounder | None, x: Any) -> Any:
        return rounder(x.float()).to(x.dtype) if rounder else x

    def store_rounded(inputs: dict[str, Any]) -> None:
        update = type(inputs["cache"]).update

        def rounded(keys: Any, values: Any, *rest: Any, **more: Any) -> Any:
            by_token = [it.transpose(1, 2) for it in (keys, values)]
            both = [applied(cache, it.flatten(2)).view(it.shape).transpose(1, 2) for it in by_token]
            return update(inputs["cache"], *both, *rest, **more)

        inputs["cache"].update = rounded

    def plant(engine: Engine) -> None:
        for name, linear in linears(engine):
            own = gate_and_up if name.endswith(("gate_proj", "up_proj")) else None
            linear.weight.copy_(applied(own or weights, linear.weight))
            linear.register_forward_pre_hook(lambda _, given: applied(activations, given[0]))
        output = engine.model.lm_head
        output.weight = torch.nn.Parameter(applied(head, output.weight).clone())
        if cache:
            engine.before_step = store_rounded

    return plant


def ring_sums(shards: int) -> Plant:
    def forward(linear: Any) -> Callable[[Any], Any]:
        parts = linear.weight.tensor_split(shards, -1)
        return lambda x: sum(
            a @ b.T for a, b in zip(x.tensor_split(shards, -1), parts, strict=True)
        )

    def plant(engine: Engine) -> None:
        for name, linear in linears(engine):
            if name.endswith(("o_proj", "down_proj")):
                linear.forward = forward(linear)

    return plant


class OtherRounding(TorchDispatchMode):
    """Redoes bf16 arithmetic in f32, and drops the spare bits after adding `nudge` to them."""

    OPERATIONS = ("mm", "bmm", "addmm", "add", "mul", "silu", "_to_copy")

    def __init__(self, nudge: Rounder) -> None:
        super().__init__()
        self.nudge = nudge

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.__name__.partition(".")[0]
        if name not in self.OPERATIONS or result.dtype != torch.bfloat16:
            return result
        wide = [it.float() if isinstance(it, torch.Tensor) else it for it in args]
        exact = wide[0] if name == "_to_copy" else op(*wide, **kwargs or {})
        bits = exact.contiguous().view(torch.int32)
        return ((bits + self.nudge(bits)) & ~0xFFFF).view(torch.float32).bfloat16()


def rounding(nudge: Rounder) -> Plant:
    return lambda engine: engine.patches.enter_context(OtherRounding(nudge))


def computing_in_bf16(engine: Engine) -> None:
    frequencies = engine.model.model.rotary_emb.inv_freq.clone()
    engine.model.bfloat16().model.rotary_emb.inv_freq = frequencies
    engine.model.lm_head.float().register_forward_pre_hook(lambda _, given: given[0].float())
    engine.model.model.embed_tokens.register_forward_hook(lambda *seen: seen[2].bfloat16())


def torchao(config: str) -> Plant:
    def plant(engine: Engine) -> None:
        from torchao import quantization

        quantization.quantize_(engine.model.model.layers, getattr(quantization, config)())

    return plant


def onnx_runtime(engine: Engine, weight_type: str = "QInt8") -> None:
    """Each product is a graph that ONNX Runtime quantises and runs, for one row at a time."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    def forward(linear: Any, path: Path) -> Callable[[Any], Any]:
        x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in "xy")
        weight = onnx.numpy_helper.from_array(linear.weight.detach().T.numpy(), "w")
        product = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
        graph = onnx.helper.make_graph([product], "linear", [x], [y], [weight])
        opsets = [onnx.helper.make_opsetid("", 17)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
        quantize_dynamic(model, path, weight_type=QuantType[weight_type])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(path, options)

        def run(rows: Any) -> Any:
            result = rows.new_zeros(*rows.shape[:2], linear.out_features)
            for slot, row in enumerate(rows):
                length = 1 if engine.step else int(engine.mask[slot].sum())
                [own] = session.run(None, {"x": row[-length:].numpy()})
                result[slot, -length:] = torch.from_numpy(own)
            return result

        return run

    with tempfile.TemporaryDirectory() as folder:
        for _, linear in linears(engine):
            linear.forward = forward(linear, Path(folder) / "linear.onnx")


@dataclass
class Device:
    flags: str
    """What declares it, besides the dtype."""
    plant: Plant
    dtype: str = "bf16"


WEIGHTS = {
    "int8": INT8,
    "int8:tensor": whole(INT8),
    "int4:32": grouped(scaled(integer(7), 7), 32),
    "uint4:32": grouped(as_uint4, 32),
    "fp8": FP8,
    "fp8:128x128": blocks(FP8, 128),
    "fp8-240": FP8_240,
    "fp8-e5m2": scaled(as_type(torch.float8_e5m2, 57344), 57344),
    "bfp8": BFP8,
    "bfp4": BFP4,
    "mxfp8": MXFP8,
    "mxfp4": grouped(shared_exponent(as_fp4, 2), 32),
    "nvfp4": as_nvfp4,
}
PRESETS = {
    "neuron": ring_sums(2),
    "neuron-int8": quantised(whole(INT8), head=whole(INT8)),
    "neuron-fp8": quantised(FP8_240, FP8_240, E4M3_240),
    "tenstorrent-accuracy": quantised(BFP8, cache=BFP8, head=BFP8),
    "tenstorrent-performance": quantised(BFP8, cache=BFP8, head=BFP8, gate_and_up=BFP4),
    "vllm-fp8": quantised(whole(FP8), FP8),
}
F16 = as_type(torch.float16, 65504)
EMULATED = {
    **{
        f"weights-{name}": Device(f"--weights {name}", quantised(it))
        for name, it in WEIGHTS.items()
    },
    **{name: Device(f"--numerics {name}", plant) for name, plant in PRESETS.items()},
    "activations-mxfp8": Device("--activations mxfp8", quantised(activations=MXFP8)),
    "cache-fp8": Device("--kv-cache fp8:none", quantised(cache=E4M3)),
    "cache-int8-blocks": Device("--kv-cache int8:32", quantised(cache=grouped(INT8, 32)), "f16"),
    "tf32": Device("--weights tf32 --activations tf32", quantised(as_tf32, as_tf32), "f32"),
    "f16-products": Device("--weights f16 --activations f16", quantised(F16, F16), "f32"),
    "bf16-inside": Device("--dtype bf16", computing_in_bf16, "f32"),
    "shards-64": Device("--tp 64", ring_sums(64)),
    "stochastic": Device(
        "--stochastic-rounding", rounding(lambda it: torch.randint_like(it, 2**16))
    ),
}
REAL = {
    "torchao-int8": Device("--weights int8", torchao("Int8WeightOnlyConfig")),
    "torchao-w8a8": Device(
        "--weights int8 --activations int8", torchao("Int8DynamicActivationInt8WeightConfig")
    ),
    "onnxruntime-int8": Device(
        "--weights int8:tensor --activations uint8:tensor", onnx_runtime, "f32"
    ),
    "onnxruntime-uint8": Device(
        "--weights uint8:tensor --activations uint8:tensor",
        lambda engine: onnx_runtime(engine, "QUInt8"),
        "f32",
    ),
}
TRUNCATION = rounding(torch.zeros_like)
