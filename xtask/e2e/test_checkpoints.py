"""Quantised and wrapped checkpoints, beside what their makers' libraries read from them."""

import json
import os
import subprocess
import sys

import families
import gguf
import llama_cpp
import pytest
import tools
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from quantised import edit_config, modelopt_fp8, mxfp4_experts
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

IDS = list(range(40, 340, 5))
SCHEMES = {
    "fp8-tensor": {"type": "float", "strategy": "tensor"},
    "fp8-channel": {"type": "float", "strategy": "channel"},
    "fp8-block": {"type": "float", "strategy": "block", "block_structure": [16, 32]},
    "int8-tensor": {"type": "int", "strategy": "tensor"},
    "int8-channel": {"type": "int", "strategy": "channel", "symmetric": False},
    "int8-group": {"type": "int", "strategy": "group", "group_size": 32},
}


def ours(logitdiff, model):
    (logitdiff.cwd / "ids.json").write_text(json.dumps([IDS]))
    logitdiff("logits", "--model", model, "--prompts", "ids.json", "--out", "ours").expect(0)
    return load_file(logitdiff.cwd / "ours")["logits.0"]


def assert_sums_over_shards(logitdiff, model):
    """Three shards begin within blocks of scales."""
    flags = ["--model", model, "--dtype", "f32", "--batch", 1, "--steps", 6, "--tp", 3]
    logitdiff("run", "--backend", "sim", "--prompts", "ids.json", *flags).expect(0)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def theirs(model):
    return model(input_ids=torch.tensor([IDS])).logits[0]


@torch.no_grad()
def compress(source, folder, scheme):
    """Has compressed-tensors write `folder`, and gives the logits of its own dequantisation."""
    model, plain = load(source), load(source)
    args = QuantizationArgs(num_bits=8, **SCHEMES[scheme])
    groups = {"all": QuantizationScheme(targets=["Linear"], weights=args)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    torch.manual_seed(0)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.uniform_(0.008, 0.016)
            zero = getattr(module, "weight_zero_point", None)
            if not args.symmetric:
                zero.random_(-9, 9)
            rounded = fake_quantize(module.weight, module.weight_scale, zero, args)
            plain.get_submodule(name).weight.copy_(rounded)
    name = "float-quantized" if "fp8" in scheme else "int-quantized"
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=name)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return theirs(plain)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_are_read_as_their_library_does(logitdiff, tiny_model, tmp_path, scheme):
    expected = compress(tiny_model("mistral"), tmp_path / "model", scheme)
    stored = load_file(tmp_path / "model" / "model.safetensors")
    assert stored["model.layers.0.mlp.up_proj.weight"].element_size() == 1
    assert (ours(logitdiff, "model") - expected).abs().max() < 1e-3
    assert_sums_over_shards(logitdiff, "model")


def test_a_lying_checkpoint_and_a_scheme_that_we_lack_are_refused(logitdiff, tiny_model, tmp_path):
    folder = tmp_path / "model"
    compress(tiny_model("mistral"), folder, "fp8-channel")
    (tmp_path / "ids.json").write_text("[[1]]")

    def refusal():
        flags = ["--model", folder, "--prompts", "ids.json", "--out", "none"]
        return logitdiff("logits", *flags).expect(2).stderr

    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    save_file({**tensors, f"{name}_scale": torch.ones(7, 1)}, folder / "lying")
    del tensors[f"{name}_scale"]
    save_file(tensors, folder / "lacking")
    for file, cause in [("lying", "weight_scale is [7, 1]"), ("lacking", "has no scale")]:
        (folder / file).replace(folder / "model.safetensors")
        assert cause in refusal()
    edit_config(folder, quantization_config=None)
    assert "is stored as F8_E4M3" in refusal()
    edit_config(folder, quantization_config={"quant_method": "aqlm"})
    assert "aqlm" in refusal()


WRITE_WITH_MODELOPT = """
import json, sys, torch, transformers
torch.jit.script = lambda function: function  # This torch has dropped it.
import modelopt.torch.quantization as mtq
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from safetensors.torch import load_file, save_file

source, folder, ids = sys.argv[1], sys.argv[2], torch.tensor([json.loads(sys.argv[3])])
load = lambda: transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
model, plain = mtq.quantize(load(), mtq.FP8_DEFAULT_CFG, lambda model: model(ids)), load()
model.config.architectures = ["LlamaForCausalLM"]
export_hf_checkpoint(model, export_dir=folder)
stored = load_file(f"{folder}/model.safetensors")
for name, weights in plain.named_parameters():
    if f"{name}_scale" in stored:
        scaled = from_quantized_weight(stored[name], stored[f"{name}_scale"], "fp8", torch.float32)
        weights.data.copy_(scaled)
save_file({"logits": plain(ids).logits[0]}, f"{folder}/expected")
"""


@pytest.mark.slow
def test_modelopts_fp8_is_read_as_its_library_does(logitdiff, tiny_model, tmp_path):
    python = tools.venv("modelopt", ["nvidia-modelopt==0.47.0"], without=["torch", "numpy"])
    [packages] = python.parents[1].glob("lib/*/site-packages")
    folder = tmp_path / "model"
    command = [sys.executable, "-c", WRITE_WITH_MODELOPT, tiny_model(), folder, json.dumps(IDS)]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(packages)}, check=True)
    expected = load_file(folder / "expected")["logits"]
    assert (expected - theirs(load(tiny_model()))).abs().max() > 0.01
    assert (ours(logitdiff, folder) - expected).abs().max() < 1e-3
    edit_config(folder, quantization_config=None)
    assert (ours(logitdiff, folder) - expected).abs().max() < 1e-3


def test_modelopts_own_file_declares_numerics_and_stops_transformers(
    logitdiff, tiny_model, tmp_path
):
    folder = modelopt_fp8(tiny_model(), tmp_path / "model")
    run = ["run", "--model", folder, "--batch", 1, "--steps", 2, "--json", "--backend"]
    numerics = logitdiff(*run, "sim").expect(0).json["numerics"]
    assert (numerics["activations"], numerics["cache"]) == ("fp8:tensor", "fp8:tensor")
    assert "weight_scale" in logitdiff(*run, "transformers").expect(3).json["errors"][0]["message"]


def test_mxfp4_experts_are_read_as_transformers_does(logitdiff, tiny_model, tmp_path):
    folder = mxfp4_experts(tiny_model("gpt_oss"), tmp_path / "model")
    model, tensors = load(tiny_model("gpt_oss")), load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
        model.get_parameter(name).data.copy_(
            convert_moe_packed_tensors(*codes, dtype=torch.float32)
        )
    assert (ours(logitdiff, folder) - theirs(model)).abs().max() < 1e-3


def test_the_text_model_of_mistral_3_is_read(logitdiff, tiny_model, tmp_path):
    text = {**families.SIZES, "model_type": "mistral", "head_dim": 16}
    vision = {**families.VISION, "model_type": "pixtral"}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    auto_class = transformers.AutoModelForImageTextToText
    folder = families.build(config, auto_class, tmp_path / "model", tiny_model())
    expected = theirs(auto_class.from_pretrained(folder, dtype=torch.float32))
    assert (ours(logitdiff, folder) - expected).abs().max() < 1e-3


@pytest.fixture(scope="module")
def wide_llama(tiny_model, tmp_path_factory):
    """As a folder and in f32 GGUF. K-quants take rows of 256."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {**families.SIZES, "hidden_size": 256, "intermediate_size": 256, "rope_theta": 1e4}
    families.build(
        transformers.LlamaConfig(**sizes), transformers.AutoModelForCausalLM, folder, tiny_model()
    )
    edit_config(folder, rope_theta=1e4)
    llama_cpp.convert(folder, folder / "model.gguf", "f32")
    return folder


@pytest.mark.parametrize(
    "kind", ["F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
)
def test_gguf_is_read_as_its_library_does(logitdiff, wide_llama, tmp_path, kind):
    path = llama_cpp.quantise(wide_llama / "model.gguf", tmp_path / "model.gguf", kind, "--pure")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert stored["blk.0.ffn_up.weight"].tensor_type.name == kind
    model, names = load(wide_llama), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weights in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            values = values.unflatten(0, (-1, 32, 2)).transpose(1, 2)
        weights.data.copy_(values.reshape(weights.shape))
    assert (ours(logitdiff, path) - theirs(model)).abs().max() < 1e-3
    assert_sums_over_shards(logitdiff, path)

    path.write_bytes(path.read_bytes()[:-2000])
    assert "cut short" in logitdiff("record", "--backend", "sim", "--model", path).expect(2).stderr


@pytest.mark.parametrize("choice", ["long", pytest.param("short", marks=pytest.mark.slow)])
def test_transformers_takes_the_same_long_rope_factors_as_candle(logitdiff, tiny_model, choice):
    (logitdiff.cwd / "ids.json").write_text(json.dumps([IDS[:9], IDS + IDS]))
    flags = ["--model", tiny_model("phi3"), "--prompts", "ids.json", "--batch", 1, "--steps", 4]
    flags += ["--long-rope", choice, "--reference", "transformers"]
    logitdiff("run", "--backend", "sim", *flags).expect(0)
