"""Greedy decoding in transformers itself, perhaps with a planted fault, saved as a capture."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Faults patch transformers' modules, which all threads share.
ONE_AT_A_TIME = threading.Lock()


@dataclass
class Engine:
    model: Any
    mask: Any
    """The prompts' attention mask, padded on the left."""
    patches: ExitStack
    step: int = 0
    before_step: Callable[[dict[str, Any]], object] = field(default=lambda inputs: None)
    """May change the model's keyword arguments."""
    pick: Callable[[Any], Any] = field(default=lambda logits: logits.argmax(-1))


def capture(
    path: Path,
    model: str,
    prompts: list[str],
    steps: int,
    dtype: str = "bf16",
    attention: str = "eager",
    plant: Callable[[Engine], object] = lambda engine: None,
    threads: int = 1,
) -> None:
    transformers.logging.disable_progress_bar()
    with ONE_AT_A_TIME, ExitStack() as patches, torch.no_grad():
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=DTYPES[dtype], attn_implementation=attention
        )
        engine = Engine(loaded.eval(), batch["attention_mask"], patches)
        plant(engine)
        tokens, logits = _decode(engine, batch["input_ids"], steps)
    prompt = {name: batch[name] for name in ("input_ids", "attention_mask")}
    save_file({**prompt, "tokens": tokens, "logits": logits}, path)


def _decode(engine: Engine, fed: Any, steps: int) -> tuple[Any, Any]:
    mask, cache = engine.mask, transformers.DynamicCache(config=engine.model.config)
    tokens, logits = [], []
    for engine.step in range(steps):
        inputs = {
            "input_ids": fed.clone(),
            "attention_mask": mask.clone(),
            "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)[:, -fed.shape[1] :],
            "cache": cache,
        }
        engine.before_step(inputs)
        logits.append(engine.model(**inputs, logits_to_keep=1).logits[:, -1].clone())
        tokens.append(engine.pick(logits[-1]))
        fed, mask = tokens[-1][:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
    return torch.stack(tokens, 1), torch.stack(logits, 1)
