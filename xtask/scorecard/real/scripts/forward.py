"""The truth: each step's log-probabilities in f32, with no cache, padding or fused kernel.

Reads and writes JSON.
"""

import json
import sys
from typing import Any

import tokenizers
import torch
import transformers


@torch.no_grad()
def forward(
    folder: str, prompts: list[Any], outputs: list[list[int]], repetition_penalty: float
) -> list[list[float]]:
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompts = [tokenizer.encode(p).ids if isinstance(p, str) else p for p in prompts]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )

    def next_logprobs(ids: list[int]) -> list[float]:
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
        seen = logits[ids]
        logits[ids] = torch.minimum(seen * repetition_penalty, seen / repetition_penalty)
        return logits.log_softmax(-1).tolist()

    return [
        next_logprobs(prompt + output[:step])
        for prompt, output in zip(prompts, outputs, strict=True)
        for step in range(len(output))
    ]


if __name__ == "__main__":
    json.dump(forward(**json.load(sys.stdin)), sys.stdout)
