"""Builds a bug's tiny model on first use."""

import hashlib
import json
from pathlib import Path

from . import releases
from .catalogue import Bug

SCRIPTS = Path(__file__).with_name("scripts")
VOCABULARY = 512
BASE_CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "float32",
}


def checkpoint(bug: Bug) -> Path:
    """A folder as the Hugging Face hub would hold it. Its name tells nothing of the bug."""
    config = json.dumps({**BASE_CONFIG, "model_type": bug.model_type, **bug.config})
    digest = hashlib.sha256((config + bug.tokenizer_class).encode()).hexdigest()
    python = releases.transformers(releases.REFERENCE)
    return releases.made_once(
        f"models/{digest[:12]}",
        lambda to: releases.run(
            *python, SCRIPTS / "write_checkpoint.py", to, config, bug.tokenizer_class
        ),
    )


def gguf(bug: Bug) -> Path:
    """The checkpoint in f32, as llama.cpp's own converter writes it."""
    source = checkpoint(bug)

    def make(folder: Path) -> None:
        folder.mkdir()
        releases.run(
            *releases.transformers(releases.REFERENCE),
            *(SCRIPTS / "write_gguf.py", releases.llama_cpp_source(), source),
            *("--outtype", "f32", "--outfile", folder / "model.gguf"),
        )

    return releases.made_once(f"gguf/{source.name}", make) / "model.gguf"
