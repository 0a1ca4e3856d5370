"""Texts from real models, healthy and faulted, labelled from their tokens and never by `scan`.

Outputs are 72 tokens from GPT-2, SmolLM2-135M and SmolLM2-135M-Instruct in bf16, greedy and at
temperatures 0.7 and 1. Faults are planted in transformers: noise in the residual stream, moved
channels, a stale or a neighbour's token fed back, a vocabulary offset, flattened logits and NaN.
Random ids of two multilingual tokenizers add salad in other scripts.

An output is degenerate if it is blank, holds five exact copies over 24 tokens or more, or is
faulted and costs the healthy model over 8 nats a token. Other faulted outputs are unclear: they
range from fluent to plainly garbled. Another CPU may give other texts.
"""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Sample = dict[str, Any]

MODELS = {
    "openai-community/gpt2": "base",
    "HuggingFaceTB/SmolLM2-135M": "base",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "chat",
}
MULTILINGUAL_TOKENIZERS = [
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-multilingual-cased",
]
STEPS = 72
ONSETS = [0, 1, 8, 16, 24]
# Sampling is among the best 50 tokens, as transformers does by default.
TEMPERATURES = [0.0, 0.7, 1.0]
FAULTS = ["noise", "lost-channels", "stale-token", "wrong-token", "shard-offset", "scale", "nan"]
# Nats a token under the healthy model. Its own sampled text costs about 3, and random ids 13.
SALAD_SURPRISE = 8.0


def has_sustained_loop(tokens: list[int]) -> bool:
    """Five or more exact copies, over at least 24 tokens."""
    for period in range(1, len(tokens) // 5 + 1):
        run = 0
        for earlier, token in zip(tokens, tokens[period:], strict=False):
            run = run + 1 if token == earlier else 0
            if run + period >= max(5 * period, 24):
                return True
    return False


class Batch:
    """One row a prompt. Each row has its own sampler, and its own fault from its own step on."""

    def __init__(self, model: Any, inputs: Any, rows: list[Sample]) -> None:
        self.model, self.inputs, self.rows, self.step = model, inputs, rows, 0

    def hit(self, fault: str) -> torch.Tensor:
        hits = [row["fault"] == fault and self.step >= row["onset"] for row in self.rows]
        return torch.tensor(hits)

    def damage_stream(self, _module: Any, _inputs: Any, stream: torch.Tensor) -> torch.Tensor:
        last = stream[:, -1]
        noisy, lost = self.hit("noise"), self.hit("lost-channels")
        last[noisy] += 2 * last.std(-1, keepdim=True)[noisy] * torch.randn_like(last[noisy])
        last[lost] = last[lost].roll(64, -1)
        return stream

    def pick(self, logits: torch.Tensor) -> torch.Tensor:
        best, ids = logits.float().topk(50)
        temperatures = torch.tensor([[max(row["temperature"], 1e-6)] for row in self.rows])
        tokens = ids.gather(1, torch.multinomial((best / temperatures).softmax(-1), 1))[:, 0]
        if (flat := self.hit("scale")).any():
            tokens[flat] = torch.multinomial((logits[flat].float() / 2.5).softmax(-1), 1)[:, 0]
        offset = self.hit("shard-offset")
        tokens[offset] = (tokens[offset] + logits.shape[1] // 4) % logits.shape[1]
        tokens[self.hit("nan")] = 0
        return tokens

    def generate(self) -> list[list[int]]:
        body = self.model.base_model
        layers = getattr(body, "layers", None) or body.h
        ids, mask, cache = self.inputs.input_ids, self.inputs.attention_mask, None
        picked = []
        with layers[len(layers) // 3].register_forward_hook(self.damage_stream):
            for step in range(STEPS):
                self.step = step
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
                output = self.model(
                    ids,
                    attention_mask=mask,
                    position_ids=positions,
                    cache=cache,
                    logits_to_keep=1,
                )
                picked.append(self.pick(output.logits[:, -1]))
                fed = torch.where(self.hit("stale-token"), ids[:, -1], picked[-1])
                fed = torch.where(self.hit("wrong-token"), picked[-1].roll(1), fed)
                ids, cache = fed[:, None], output.cache
                mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        return torch.stack(picked, 1).tolist()


def surprise(model: Any, prompt: list[int], tokens: list[int], onset: int) -> float:
    tail = torch.tensor(tokens[onset:])
    logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tail)).logits[0]
    return float(torch.nn.functional.cross_entropy(logits.float(), tail))


def label(model: Any, prompt: list[int], tokens: list[int], text: str, row: Sample) -> str:
    if not text.strip() or has_sustained_loop(tokens):
        return "degenerate"
    if row["fault"] is None:
        return "healthy"
    is_long = len(tokens) - row["onset"] >= 24
    is_salad = is_long and surprise(model, prompt, tokens, row["onset"]) > SALAD_SURPRISE
    return "degenerate" if is_salad else "unclear"


def from_model(name: str, rng: random.Random) -> Iterator[Sample]:
    prompts = json.loads(Path(__file__).with_name("prompts.json").read_text())[MODELS[name]]
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    shown = prompts
    if MODELS[name] == "chat":
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        shown = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(shown, return_tensors="pt", padding=True)
    for is_faulted in [False, True]:
        for temperature in TEMPERATURES:
            rows: list[Sample] = [
                {
                    "source": name,
                    "group": f"prompt {index}",
                    "prompt": prompt,
                    "temperature": temperature,
                    "fault": rng.choice(FAULTS) if is_faulted else None,
                    "onset": rng.choice(ONSETS) if is_faulted else 0,
                }
                for index, prompt in enumerate(prompts)
            ]
            outputs = Batch(model, inputs, rows).generate()
            for row, text, tokens in zip(rows, shown, outputs, strict=True):
                if tokenizer.eos_token_id in tokens:
                    tokens = tokens[: tokens.index(tokenizer.eos_token_id)]
                row["text"] = tokenizer.decode(tokens)
                row["label"] = label(model, tokenizer.encode(text), tokens, row["text"], row)
                row["onset_char"] = len(tokenizer.decode(tokens[: row.pop("onset")]))
                yield row


def random_ids(healthy: list[Sample], rng: random.Random) -> Iterator[Sample]:
    """The small models hardly know other scripts, so other vocabularies give that salad."""
    for name in MULTILINGUAL_TOKENIZERS:
        tokenizer = AutoTokenizer.from_pretrained(name)
        for start in rng.sample(healthy, 40):
            good = " ".join(start["text"].split(" ")[: rng.choice(ONSETS)])
            ids = [rng.randrange(200, len(tokenizer) - 1) for _ in range(rng.randint(24, 64))]
            yield {
                "source": name,
                "group": start["group"],
                "fault": "random-ids",
                "text": f"{good} {tokenizer.decode(ids)}",
                "label": "degenerate",
                "onset_char": len(good),
            }


def samples(seed: int) -> list[Sample]:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    with torch.inference_mode():
        made = [sample for name in MODELS for sample in from_model(name, rng)]
    return made + list(random_ids([s for s in made if s["label"] == "healthy"], rng))
