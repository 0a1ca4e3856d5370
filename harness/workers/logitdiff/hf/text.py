"""The text that users would make of a row."""

from __future__ import annotations

import json
import traceback
from functools import lru_cache
from pathlib import Path
from typing import Any

import transformers

# These classes use tokenizer.json as it is, and so does the harness.
PLAIN = (None, "PreTrainedTokenizerFast", "TokenizersBackend")


@lru_cache(maxsize=1)
def own_tokenizer(model_dir: str) -> Any:
    """The model's tokenizer if a class of transformers rebuilds it, or else None."""
    path = Path(model_dir, "tokenizer_config.json")
    try:
        if path.is_file() and json.loads(path.read_bytes()).get("tokenizer_class") not in PLAIN:
            return transformers.AutoTokenizer.from_pretrained(model_dir, trust_remote_code=False)
    except Exception:
        # Logits can be checked without it.
        traceback.print_exc()
    return None


def decode(tokenizer: Any, tokens: list[int]) -> str | None:
    """None if an id only pads the vocabulary."""
    return tokenizer.decode(tokens) if tokens and max(tokens) < len(tokenizer) else None
