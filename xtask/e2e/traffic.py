"""Sends a server the mixed requests of real clients, and logs them as a gateway would."""

import json
import random
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Json = dict[str, Any]

QUESTIONS = [
    "What is the capital of Spain?",
    "Name three fruits.",
    "Write a line of Python that sums a list.",
    "Why is the sky blue?",
    "Translate “good morning” into French.",
    "Répète après moi : déjà vu à Noël.",
    "Say 你好 and add a smiley 🙂.",
    "Count from 1 to 9.",
    "How do bees find their hive?",
]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}
SAMPLERS: list[Json] = [
    *[{"temperature": 0}] * 5,
    {"temperature": 0.7},
    {"temperature": 1.0},
    {"temperature": 0.3, "top_p": 0.8},
    {"temperature": 1.3, "top_p": 0.9, "top_k": 20},
    {"temperature": 0.9, "min_p": 0.2},
    {"temperature": 0.01},
    {},
]
EXTRAS: list[Json] = [
    *[{}] * 14,
    {"stop": ["\n", "."]},
    {"stop": " the"},
    {"stop": ["e"]},
    {"frequency_penalty": 1.5},
    {"logit_bias": {"260": 6}},
    {"response_format": {"type": "json_object"}},
]


def conversation(rng: random.Random) -> Json:
    def said(role: str, content: Any) -> Json:
        return {"role": role, "content": content}

    question = rng.choice(QUESTIONS)
    asked = said("user", question)
    parts = [{"type": "text", "text": text} for text in ["Be brief.", question]]
    history = [
        said("user", "How is it in Oslo?"),
        {**said("assistant", None), "tool_calls": [CALL]},
        {**said("tool", "Rain, 7 °C"), "tool_call_id": CALL["id"]},
    ]
    shapes: list[Json] = [
        *[{"messages": [asked]}] * 3,
        {"messages": [said("system", "You answer in one sentence."), asked]},
        {"messages": [said("user", "Hello"), said("assistant", "Hello! How can I help?"), asked]},
        {"messages": [said("user", parts)]},
        {"messages": history, "tools": [WEATHER], "tool_choice": "none"},
        {"messages": [asked], "chat_template_kwargs": {"enable_thinking": False}},
    ]
    return rng.choice(shapes)


def request(rng: random.Random, choices: int) -> Json:
    is_chat = rng.random() < 0.8
    body = {**conversation(rng)} if is_chat else {"prompt": rng.choice(QUESTIONS)}
    body |= rng.choice(SAMPLERS) | rng.choice([*EXTRAS, {"n": choices, "temperature": 0.8}])
    body |= {"max_tokens": rng.randint(12, 24), "seed": rng.getrandbits(30)}
    if (rivals := rng.choice([None, 0, 1, 5, 5])) is not None:
        body |= {"logprobs": True, "top_logprobs": rivals} if is_chat else {"logprobs": rivals}
    if rng.random() < 0.35:
        body |= {"stream": True, "stream_options": {"include_usage": rng.random() < 0.5}}
    if rng.random() < 0.02:
        body["temperature"] = "warm"
    return body


def exchange(url: str, body: Json, events: int | None) -> Json:
    """A stream is cancelled after `events`."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    headers = {"Content-Type": "application/json"}
    sent = urllib.request.Request(url + path, json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(sent, timeout=600) as reply:
            if not body.get("stream"):
                return {"status": 200, "response": json.load(reply)}
            lines = (line.decode() for line in reply if line.startswith(b"data: {"))
            kept = [line for line, _ in zip(lines, range(events or 10**6), strict=False)]
    except urllib.error.HTTPError as error:
        return {"status": error.code, "response": error.read().decode()}
    # Gateways keep a stream as it was sent, or as a list of its chunks.
    chunks = "\n".join(kept) if body["seed"] % 2 else [json.loads(line[6:]) for line in kept]
    return {"status": 200, "response": chunks}


def record(url: str, log: Path, count: int, choices: int = 1) -> Path:
    """One line is cut short, as when the gateway was killed while it wrote."""
    rng = random.Random(0)
    bodies = [request(rng, choices) for _ in range(count)]
    cancelled = [rng.choice([None] * 5 + [4]) for _ in bodies]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(exchange, [url] * count, bodies, cancelled))
    lines = [
        json.dumps({"request_id": f"req-{n}", "request": body, **reply}, ensure_ascii=False)
        for n, (body, reply) in enumerate(zip(bodies, replies, strict=True), 1)
    ]
    lines[count // 2] = lines[count // 2][:150]
    log.write_text("\n".join(lines) + "\n")
    return log
