"""Holds `generate` to a plain eager pass of the same release, and uses nothing of logitdiff.

Usage: disagreement.py FOLDER...
For each model, prints the ways of calling that disagree, or else logits to compare releases by.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

STEPS = 8
# In logits. Healthy families stay a hundred times below it.
LIMIT = 2e-3


def prompt(length: int) -> Any:
    return torch.randint(20, 500, (length,), generator=torch.Generator().manual_seed(length))


def generate(model: Any, prompts: list[Any], **options: Any) -> Any:
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    model.generation_config.eos_token_id = None
    # A token that could be taken for padding is never picked.
    options |= {"max_new_tokens": STEPS, "suppress_tokens": list(range(20)), "pad_token_id": 0}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    return model.generate(input_ids=ids, attention_mask=(ids > 0).long(), **options)


def second_turn(model: Any) -> Any:
    first = generate(model, [prompt(10)])
    cache = {name: first[name] for name in ("cache", "past_key_values") if name in first}
    return generate(model, [torch.cat([first.sequences[0], prompt(9)])], **cache)


WAYS = {
    "one row": lambda model: generate(model, [prompt(60)]),
    "a short row": lambda model: generate(model, [prompt(6)]),
    "one token": lambda model: generate(model, [prompt(1)]),
    "padding": lambda model: generate(model, [prompt(6), prompt(39)]),
    "chunks": lambda model: generate(model, [prompt(46)], prefill_chunk_size=11),
    "second turn": second_turn,
}


@torch.no_grad()
def disagreements(folder: str) -> tuple[dict[str, Any], list[float]]:
    def load(**options: Any) -> Any:
        model = transformers.AutoModelForCausalLM
        return model.from_pretrained(folder, torch_dtype=torch.float32, **options)

    found: dict[str, Any] = {}
    for name, call in WAYS.items():
        try:
            made, plain = call(load()), load(attn_implementation="eager")
            row = made.sequences[0][made.sequences[0] > 0]
            ends = range(len(row) - STEPS, len(row))
            right = [plain(row[None, :end], use_cache=False).logits[0, -1] for end in ends]
            error = (torch.stack(made.scores)[:, 0] - torch.stack(right))[:, 20:].abs().max()
            found |= {} if error < LIMIT else {name: round(float(error), 3)}
        except Exception as failure:
            # No release promises these two for every family.
            found |= {} if name in ("chunks", "second turn") else {name: repr(failure)[:80]}
    return found, [] if found else load()(prompt(60)[None]).logits[0, -1, :32].tolist()


if __name__ == "__main__":
    print(json.dumps({Path(folder).name: disagreements(folder) for folder in sys.argv[1:]}))
