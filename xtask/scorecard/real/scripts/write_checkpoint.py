"""Writes a seeded checkpoint. Usage: write_checkpoint.py FOLDER CONFIG_JSON TOKENIZER_CLASS"""

import json
import string
import sys
from itertools import product
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}


def write_tokenizer(folder: Path, size: int, tokenizer_class: str) -> None:
    """Byte-level BPE over ASCII alone, as servers hold back a token that is half a character."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = [byte_level.pre_tokenize_str(chr(byte))[0][0] for byte in range(128)]
    tokens = [*SPECIAL_TOKENS.values(), *alphabet]
    merges = list(product(string.ascii_lowercase, repeat=2))[: size - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    saved = json.loads(tokenizer.to_str())
    # tokenizers before 0.20 reads a merge only as one string.
    saved["model"]["merges"] = [" ".join(pair) for pair in merges]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    settings = {"tokenizer_class": tokenizer_class, "unk_token": None, **SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder: Path, config: dict[str, Any], tokenizer_class: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    # Unit norms, zero biases and the usual small weights would hide many bugs.
    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():
            continue
        if tensor.squeeze().dim() > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        else:
            tensor.add_(0.2 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    # The saved config has today's key names, which old releases ignore.
    config = {**config, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").unlink()
    write_tokenizer(folder, config["vocab_size"], tokenizer_class)


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3])
