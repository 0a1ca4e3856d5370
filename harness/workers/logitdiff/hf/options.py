"""The user's `--engine-option`s, of which `generate` takes some and `from_pretrained` the rest."""

from __future__ import annotations

import re
from typing import Any

import transformers

from ..engine import Failure

# Of `generate`'s options, those that leave a row's logits as they are, or that we can take out.
CHECKABLE = re.compile(
    r"cache|chunk|compile|assistant|prompt_lookup|matching_ngram|mtp|^repetition"
)
# These turn on assisted decoding, which takes one row at a time.
DRAFTING = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


def for_loading(options: dict[str, Any]) -> dict[str, Any]:
    known = {*vars(transformers.GenerationConfig()), *DRAFTING, "prefill_chunk_size"}
    return {key: it for key, it in options.get("engine_options", {}).items() if key not in known}


def for_generate(options: dict[str, Any], model: Any) -> dict[str, Any]:
    others = for_loading(options)
    given = {key: it for key, it in options.get("engine_options", {}).items() if key not in others}
    known = {*vars(transformers.GenerationConfig()), "assistant_model"}
    for key in given:
        if key not in known or not CHECKABLE.search(key):
            release = f"transformers {transformers.__version__}"
            why = "logitdiff cannot check rows with" if key in known else f"{release} has no"
            raise Failure(
                "missing",
                f"{why} the option {key}",
                "give sampling with --temperature, --top-k and --top-p, and otherwise options such "
                "as cache_implementation, prefill_chunk_size or prompt_lookup_num_tokens",
            )
    if isinstance(given.get("assistant_model"), str):
        assistant = transformers.AutoModelForCausalLM.from_pretrained(given["assistant_model"])
        given["assistant_model"] = assistant.to(model.device, model.dtype)
    return given
