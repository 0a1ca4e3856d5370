"""How the time to check a gateway's log grows with its lines."""

import json

from scorecard.bench import Json
from scorecard.rows import trace_indexes

from .nights import ratio
from .process import Bench

STEPS = 12
# Only vLLM writes this field. Another server may ban a token for `ignore_eos`.
VLLM: Json = {"stop_reason": None}


def logged(number: int, question: str, row: Json) -> str:
    """In turn a whole reply with its ids, a stream of them, and text alone."""
    choice = {"message": {"content": row["text"]}, "finish_reason": "length"} | VLLM
    chunks = [{"choices": [{"delta": {}, "token_ids": [token]} | VLLM]} for token in row["tokens"]]
    replies = [
        {"choices": [choice | {"token_ids": row["tokens"]}]},
        chunks,
        {"choices": [choice], "usage": {"completion_tokens": STEPS}},
    ]
    messages = [{"role": "user", "content": question}]
    request = {"messages": messages, "temperature": 0, "max_tokens": STEPS, "ignore_eos": True}
    return json.dumps({"request": request, "response": replies[number % len(replies)]}) + "\n"


def growth(bench: Bench) -> None:
    model, prompts, run = (bench.folder / name for name in ("tiny", "asked.json", "served"))
    bench.logitdiff("tiny-model", model)
    questions = [f"{number} is how much more than {number % 97}?" for number in range(6000)]
    prompts.write_text(json.dumps([{"name": it, "text": it, "chat": True} for it in questions]))
    scenario = bench.folder / "served.toml"
    scenario.write_text('[[workloads]]\nname = "chat"\npasses = ["free"]\n')
    flags = ["--model", model, "--prompts", prompts, "--batch", 40, "--steps", STEPS, "--out", run]
    bench.logitdiff("record", scenario, "--backend", "sim", *flags)
    rows = [row for index in trace_indexes(run) for row in index["rows"]]
    lines = [logged(number, row["prompt"], row) for number, row in enumerate(rows)]

    def seconds(count: int) -> float:
        log = bench.folder / f"log-{count}.jsonl"
        log.write_text("".join(lines[:count]))
        return bench.logitdiff("check", log, "--model", model, "--out", log.with_suffix("")).seconds

    ratio(
        bench, "Checking a gateway's log of 6,000 lines, against 600", seconds(6000), seconds(600)
    )
