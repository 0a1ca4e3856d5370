"""Large models within a limit, and growth with rows and steps."""

import json
import struct
from pathlib import Path

import numpy as np

from . import speed
from .process import Bench, Usage

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WIDTH, INTERMEDIATE, VOCABULARY, KV_WIDTH = 8192, 28672, 128256, 1024


def note(bench: Bench, name: str, usage: Usage) -> None:
    bench.note(name, f"{usage.seconds:.1f} s", f"{usage.megabytes:.0f} MB")


def limited(bench: Bench) -> None:
    flags = [
        "--batch",
        32,
        "--max-memory",
        "1500MB",
        "--out",
        bench.folder / "large",
    ]
    usage = bench.logitdiff("run", "--backend", "sim", "--model", LARGE, *flags)
    note(bench, "SmolLM2-1.7B-Instruct, `run --batch 32 --max-memory 1500MB`", usage)


def growth(bench: Bench) -> None:
    for rows, steps in ((8, 32), (80, 32), (8, 320)):
        folder = bench.folder / f"growth-{rows}-{steps}"
        file = speed.scenario(
            bench.folder / "g.toml", speed.prompts(rows, 16), steps, "free", "bf16"
        )
        bench.logitdiff("record", file, "--backend", "sim", "--batch", 8, "--out", folder)
        usage = bench.logitdiff("judge", folder, "--max-memory", "500MB")
        note(
            bench, f"SmolLM2-135M, `judge --max-memory 500MB`, {rows} rows of {steps} steps", usage
        )


def longest_row(bench: Bench) -> None:
    """A row's memory does not grow with the layers, so two of SmolLM2's width stand for all."""
    model, length = bench.folder / "long-context", 32_768
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    bench.logitdiff(
        "tiny-model", model, "--config", json.dumps({**sizes, "max_position_embeddings": length})
    )
    row = {"prompt": [3 + it % 250 for it in speed.prompts(1, length - 4)[0]], "tokens": [7] * 4}
    (bench.folder / "row.jsonl").write_text(json.dumps(row))
    flags = [
        "--model",
        model,
        "--max-memory",
        "2GB",
        "--search-budget",
        0,
        "--out",
        bench.folder / "l",
    ]
    usage = bench.logitdiff("check", bench.folder / "row.jsonl", *flags, code=1)
    note(bench, "A row of 32,768 tokens, `check --max-memory 2GB`", usage)


def wide_model(folder: Path, layers: int) -> Path:
    """Llama 70B's shapes in bf16, filled from one block of random numbers."""
    shapes = {"model.embed_tokens": [VOCABULARY, WIDTH], "lm_head": [VOCABULARY, WIDTH]}
    shapes["model.norm"] = [WIDTH]
    parts = {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
    parts |= {f"self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qo"}
    parts |= {f"self_attn.{name}_proj": [KV_WIDTH, WIDTH] for name in "kv"}
    parts |= {f"mlp.{name}_proj": [INTERMEDIATE, WIDTH] for name in ("gate", "up")}
    parts["mlp.down_proj"] = [WIDTH, INTERMEDIATE]
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * int(np.prod(shape))
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 64 + 56)
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(1 << 24, np.float32) * WIDTH**-0.5
    block = (noise.view(np.uint32) >> 16).astype("<u2")
    folder.mkdir(exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            if len(shape) == 1:
                file.write(b"\x80\x3f" * WIDTH)
                continue
            for row in range(0, shape[0], 256):
                offset = rng.integers(len(block) // 2)
                file.write(block[offset : offset + min(256, shape[0] - row) * shape[1]].data)
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": INTERMEDIATE}
    config |= {"vocab_size": VOCABULARY, "num_attention_heads": 64, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": layers}))
    return folder


def wide(bench: Bench) -> None:
    file = speed.scenario(bench.folder / "wide.toml", speed.prompts(4, 8), 8, "free", "bf16")
    for layers in (1, 3):
        model = wide_model(bench.folder / "wide", layers)
        flags = ["--model", model, "--max-memory", "8GB", "--out", bench.folder / "w"]
        for state in ("first run", "second run"):
            usage = bench.logitdiff("run", file, "--backend", "sim", *flags)
            note(bench, f"Llama 70B's width, {layers} of 80 layers, {state}", usage)
