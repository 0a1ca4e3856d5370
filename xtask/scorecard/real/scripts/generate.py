"""Calls transformers' `generate` on one left-padded batch. Reads and writes JSON."""

import json
import sys
from typing import Any

import torch
import transformers


def generate(
    folder: str, prompts: list[Any], steps: int, options: dict[str, Any]
) -> list[list[dict[str, Any]]]:
    """A prompt is text or token ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(p) if isinstance(p, str) else p for p in prompts]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options.get("load", {}))
    pad = model.config.pad_token_id
    width = max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    output = model.generate(
        input_ids=ids,
        attention_mask=(ids != pad).long(),
        max_new_tokens=steps,
        do_sample=False,
        pad_token_id=pad,
        return_dict_in_generate=True,
        output_scores=True,
        **options.get("generate", {}),
    )

    def until_end(tokens: list[int]) -> list[int]:
        end = model.config.eos_token_id
        return tokens[: tokens.index(end) + 1] if end in tokens else tokens

    logprobs = torch.stack(output.scores, dim=1).log_softmax(-1).tolist()
    return [
        [
            {"token": token, "logprobs": list(enumerate(step))}
            for token, step in zip(until_end(tokens), row, strict=False)
        ]
        for tokens, row in zip(output.sequences[:, width:].tolist(), logprobs, strict=True)
    ]


if __name__ == "__main__":
    json.dump(generate(**json.load(sys.stdin)), sys.stdout)
