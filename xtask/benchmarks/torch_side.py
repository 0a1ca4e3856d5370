"""What transformers does for the same job, as a process of its own. Prints its seconds of work."""

import json
import sys
import time
import timeit
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file


def load(model: str, dtype: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


def score(model: str, path: str, dtype: Any = torch.float32) -> float:
    """Rows of one length go together, so nothing is padded and the head sees only the steps."""
    loaded, groups = load(model, dtype), defaultdict(list)
    for ids, steps in json.loads(Path(path).read_text()):
        groups[len(ids), steps].append(ids)
    loaded(torch.tensor([[1] * 64]))
    started = time.perf_counter()
    for (_, steps), rows in groups.items():
        loaded(torch.tensor(rows), logits_to_keep=steps, use_cache=False)
    return time.perf_counter() - started


def score_twice(model: str, path: str) -> float:
    return score(model, path) + score(model, path, torch.bfloat16)


def least_seconds(model: str, path: str) -> float:
    """For the products of a row's two passes, at a square product's best rate in each dtype."""
    config = transformers.AutoConfig.from_pretrained(model)
    [(ids, _)] = json.loads(Path(path).read_text())
    queries, keys = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    # Each token meets half of the row, once for its scores and once for its values.
    operations = 2 * config.num_hidden_layers * len(ids) * (weights + len(ids) * queries)
    square = torch.randn(2048, 2048)
    # On AMD's CPUs, numpy's f32 products are far faster than torch's.
    rates = [best_rate(it) for it in (square.bfloat16(), square, square.numpy())]
    return operations / max(rates[1:]) + operations / max(rates)


def best_rate(square: Any) -> float:
    return 2 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=8))


def generate_rows(model: str, path: str) -> float:
    """Each row's steps in both dtypes, left-padded in batches of its own batch size."""
    by_batch, seconds = defaultdict(list), 0.0
    for batch, ids, steps in json.loads(Path(path).read_text()):
        by_batch[batch].append((ids, steps))
    groups = [rows[at : at + n] for n, rows in by_batch.items() for at in range(0, len(rows), n)]
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    for dtype in (torch.float32, torch.bfloat16):
        loaded, started = load(model, dtype), time.perf_counter()
        for group in groups:
            width, steps = max(len(ids) for ids, _ in group), max(steps for _, steps in group)
            padded = torch.tensor([[-1] * (width - len(ids)) + ids for ids, _ in group])
            mask = padded >= 0
            loaded.generate(padded * mask, attention_mask=mask, max_new_tokens=steps, **options)
        seconds += time.perf_counter() - started
    return seconds


def generate(model: str, path: str, steps: str = "64") -> float:
    """Both dtypes, step by step. The bf16 run is saved as a capture beside the prompts."""
    ids, seconds = torch.tensor(json.loads(Path(path).read_text())), 0.0
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    for dtype in (torch.float32, torch.bfloat16):
        loaded, started = load(model, dtype), time.perf_counter()
        out = loaded.generate(
            ids,
            attention_mask=ids >= 0,
            max_new_tokens=int(steps),
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        seconds += time.perf_counter() - started
    tokens, logits = out.sequences[:, ids.shape[1] :].contiguous(), torch.stack(out.logits, 1)
    capture = {"input_ids": ids, "tokens": tokens, "logits": logits.bfloat16()}
    save_file(capture, Path(path).with_name("capture.safetensors"))
    return seconds


def rescore(model: str, path: str) -> float:
    """A capture's logits in f32 and in bf16, in one pass each, loading included."""
    started, capture = time.perf_counter(), load_file(path)
    ids = torch.cat([capture["input_ids"], capture["tokens"][:, :-1]], 1)
    for dtype in (torch.float32, torch.bfloat16):
        load(model, dtype)(ids, logits_to_keep=capture["tokens"].shape[1], use_cache=False)
    return time.perf_counter() - started


if __name__ == "__main__":
    with torch.inference_mode():
        tasks: dict[str, Any] = {"score": score, "generate": generate, "rescore": rescore}
        tasks |= {"score-twice": score_twice, "generate-rows": generate_rows}
        tasks["least-seconds"] = least_seconds
        tasks["load"] = lambda model: load(model, torch.bfloat16).dtype
        print(tasks[sys.argv[1]](*sys.argv[2:]))
