"""A stand-in's tokenizer: byte-level BPE, of which every token is valid UTF-8 by itself.

A random model picks any token, and some servers refuse to send text that is not valid.
"""

from __future__ import annotations

import itertools
import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .shrink import SPECIAL_TOKENS

END, UNKNOWN = "<|endoftext|>", "<|unknown|>"
COMMON_LETTERS = "etaoinshrdlcumwfgypbvk"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write(folder: Path, size: int) -> None:
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)

    def spelt(text: str) -> str:
        return byte_level.pre_tokenize_str(text)[0][0]

    special = [END, *(f"<|special_{id}|>" for id in range(1, SPECIAL_TOKENS)), UNKNOWN]
    single = [spelt(character) for character in string.printable]
    pairs = itertools.product([spelt(" "), *COMMON_LETTERS], COMMON_LETTERS)
    merges = list(itertools.islice(pairs, size - len(special) - len(single)))
    tokens = [*special, *single, *map("".join, merges)]
    ids = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "unk_token": UNKNOWN,
        "chat_template": CHAT_TEMPLATE,
        "logitdiff_stand_in": True,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
