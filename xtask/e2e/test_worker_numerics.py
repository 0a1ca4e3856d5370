"""The numerics that workers derive from their engines' settings."""

from types import SimpleNamespace as Settings

import pytest
import torch
from logitdiff.neuron import nxdi_config
from logitdiff.vllm import numerics, read_back
from quantised import MODELOPT_FP8

INT8 = {"quantized": True, "quantization_dtype": "int8"}
FP8_BY_CHANNEL = {"quantization_dtype": "f8e4m3", "quantization_type": "per_channel_symmetric"}


def cache(dtype, direct_cast):
    return {"kv_quant_config": Settings(quant_dtype=dtype, direct_cast=direct_cast)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (FP8_BY_CHANNEL, {}),
        (INT8 | {"quantization_type": "per_tensor_symmetric"}, {"weights": "int8:tensor"}),
        (INT8 | {"quantization_type": "per_channel_symmetric"}, {"weights": "int8:row"}),
        (
            INT8
            | {"quantization_type": "blockwise_symmetric", "quantization_block_size": [64, 64]},
            {"weights": "int8:64x64"},
        ),
        (
            FP8_BY_CHANNEL | {"activation_quantization_type": "static"},
            {"weights": "fp8-240:row", "activations": "fp8-240:tensor"},
        ),
        (
            FP8_BY_CHANNEL | {"quantized_mlp_kernel_enabled": True},
            {"weights": "fp8-240:row", "activations": "fp8-240:row"},
        ),
        (cache(torch.float8_e4m3fn, True), {"kv_cache": "fp8-240:none"}),
        (cache(torch.int8, False), {"kv_cache": "int8:tensor"}),
        ({"kv_cache_quant": True}, {"kv_cache": "fp8-240:none"}),
        ({"kv_cache_quant": True, "kv_quant_config": None}, {}),
    ],
)
def test_nxd_inference(settings, expected):
    assert nxdi_numerics(modules_to_not_convert=["lm_head"], **settings) == expected


def nxdi_numerics(**settings):
    return nxdi_config.quantisation(Settings(**settings), layers=2).describe(1, False).numerics


def test_nxd_inference_quantises_the_head_and_leaves_out_what_every_layer_leaves_out():
    listed = ["layers.0.self_attn", "layers.1.self_attn", "layers.0.mlp"]
    found = nxdi_numerics(quantized=True, modules_to_not_convert=listed, **FP8_BY_CHANNEL)
    assert found["modules"] == dict.fromkeys("qkvo", "none") | {"head": "fp8-240:row"}


def describe(method=None, checkpoint=None, cache="auto", fp8="fp8"):
    config = Settings(
        model_config=Settings(hf_config=Settings(quantization_config=checkpoint)),
        cache_config=Settings(cache_dtype=cache),
    )
    platform = Settings(
        quantization=lambda _: method,
        quantises_activations=lambda: True,
        fp8=lambda: fp8,
        mxfp4_activations=lambda: None,
        job=Settings(checkpoint={"quantization_config": checkpoint}),
    )
    return numerics.derive(config, platform).describe(1, False)


W8A8 = {
    "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "input_activations": {"num_bits": 8, "type": "int", "strategy": "token"},
}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {}),
        ({"method": "gpt_oss_mxfp4", "checkpoint": {"quant_method": "mxfp4"}}, {}),
        ({"method": "mxfp4"}, {"weights": "mxfp4", "modules": dict.fromkeys("qkvo", "none")}),
        ({"cache": "fp8"}, {"kv_cache": "fp8:none"}),
        (
            {"method": "modelopt", "checkpoint": {"quantization": MODELOPT_FP8}}
            | {"cache": "fp8", "fp8": "fp8-240"},
            dict.fromkeys(["weights", "activations", "kv_cache"], "fp8-240:tensor"),
        ),
        (
            {"method": "fp8", "checkpoint": {"weight_block_size": [128, 128]}},
            {"weights": "fp8:128x128", "activations": "fp8:128"},
        ),
        (
            {
                "method": "awq_marlin",
                "checkpoint": {
                    "quant_method": "awq",
                    "bits": 4,
                    "group_size": 64,
                    "zero_point": True,
                },
            },
            {"weights": "uint4:64"},
        ),
        (
            {"method": "compressed-tensors", "checkpoint": {"config_groups": {"0": W8A8}}},
            {"weights": "int8:row", "activations": "int8:row"},
        ),
    ],
)
def test_vllm(given, expected):
    assert describe(**given).numerics == expected


def test_a_method_that_the_flags_cannot_spell_is_listed_and_not_guessed():
    description = describe("bitsandbytes")
    assert description.numerics == {} and "bitsandbytes" in description.not_checked[0]


def test_an_engine_option_that_vllm_replaced_is_not_taken_as_checked():
    config = Settings(**dict.fromkeys(read_back.SECTIONS, Settings()))
    config.cache_config = Settings(enable_prefix_caching=False, block_size=32)
    job = Settings(engine_options={"enable_prefix_caching": True, "block_size": 32, "other": 1})
    assert read_back.overruled(config, job) == [
        "The engine option enable_prefix_caching=True: vLLM ran with False"
    ]
