"""Tiny checkpoints in the quantised layouts that vendors publish."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

MODELOPT_FP8 = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}


def edit_config(folder: Path, **changes: Any) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))


def modelopt_fp8(source: Path, folder: Path) -> Path:
    """Only hf_quant_config.json names the scheme, as in NVIDIA's checkpoints of Llama 3."""
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].float().abs().max() / 448
        tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = scale
    save_file(tensors, folder / "model.safetensors")
    settings = {"producer": {"name": "modelopt"}, "quantization": MODELOPT_FP8}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


def mxfp4_experts(source: Path, folder: Path) -> Path:
    """The quantiser needs a GPU, so the codes are random."""
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder
