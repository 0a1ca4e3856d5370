"""Measures how far a release's greedy generation lies from a plain forward pass."""

import json
import math
import random
import subprocess
import urllib.request
from dataclasses import dataclass, field
from typing import Any

from . import checkpoints, releases, servers
from .catalogue import Bug

TOP_LOGPROBS = 20
FIRST_PLAIN_TOKEN = 3

Step = dict[str, Any]
"""The chosen `token`, and `logprobs` as pairs of a token and its log-probability."""


@dataclass(frozen=True)
class Probe:
    lengths: list[int] = field(default_factory=list)
    """Random prompts, in tokens: one batch for transformers, and one after another for a server."""
    texts: list[str] = field(default_factory=list)
    steps: int = 8
    period: int | None = None
    """Each prompt repeats itself after this many tokens."""

    def prompts(self) -> list[Any]:
        vocabulary = range(FIRST_PLAIN_TOKEN, checkpoints.VOCABULARY)
        draw = random.Random(0)
        return self.texts or [
            (draw.choices(vocabulary, k=self.period or length) * length)[:length]
            for length in self.lengths
        ]


def call_script(release: str, script: str, **request: Any) -> Any:
    command = [*releases.transformers(release), str(checkpoints.SCRIPTS / script)]
    done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{script} failed on transformers {release}:\n{done.stderr}")
    return json.loads(done.stdout)


def post(url: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def ask_llama_cpp(url: str, prompt: list[int], steps: int) -> list[Step]:
    answer = post(
        f"{url}/completion", prompt=prompt, n_predict=steps, temperature=0, n_probs=TOP_LOGPROBS
    )
    return [
        {"token": step["id"], "logprobs": [(t["id"], t["logprob"]) for t in step["top_logprobs"]]}
        for step in answer["completion_probabilities"]
    ]


def ask_vllm(url: str, prompt: list[int], steps: int) -> list[Step]:
    answer = post(
        f"{url}/v1/completions",
        prompt=prompt,
        max_tokens=steps,
        temperature=0,
        logprobs=TOP_LOGPROBS,
        return_tokens_as_token_ids=True,
    )["choices"][0]["logprobs"]

    def number(token: str) -> int:
        return int(token.removeprefix("token_id:"))

    return [
        {"token": number(token), "logprobs": [(number(t), value) for t, value in top.items()]}
        for token, top in zip(answer["tokens"], answer["top_logprobs"], strict=True)
    ]


def generate(bug: Bug, release: str, probe: Probe) -> list[list[Step]]:
    if bug.engine == "transformers":
        return call_script(
            release,
            "generate.py",
            folder=str(checkpoints.checkpoint(bug)),
            prompts=probe.prompts(),
            steps=probe.steps,
            options=bug.options,
        )
    ask = ask_llama_cpp if bug.engine == "llama.cpp" else ask_vllm
    with servers.serving(bug, release) as url:
        return [ask(url, prompt, probe.steps) for prompt in probe.prompts()]


def step_error(step: Step, truth: list[float]) -> float:
    """The largest error of a log-probability, or how far the chosen token trails the best."""
    errors = [abs(value - truth[token]) for token, value in step["logprobs"]]
    errors.append(max(truth) - truth[step["token"]])
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def error(bug: Bug, release: str) -> float:
    """The worst step's error, in nats."""
    probe = Probe(**bug.probe)
    rows = generate(bug, release, probe)
    truth = call_script(
        releases.REFERENCE,
        "forward.py",
        folder=str(checkpoints.checkpoint(bug)),
        prompts=probe.prompts(),
        outputs=[[step["token"] for step in row] for row in rows],
        repetition_penalty=bug.options.get("generate", {}).get("repetition_penalty", 1.0),
    )
    steps = [step for row in rows for step in row]
    return max(step_error(step, logprobs) for step, logprobs in zip(steps, truth, strict=True))
