"""Runs the binary, and keeps each job's result so that an interrupted scorecard goes on."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .prompts import Sample

Json = dict[str, Any]
Jobs = dict[str, Callable[[], Json]]

SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Tiny mixtures of experts: a family, and the keys that differ from its tiny model's.
MIXTURES: dict[str, tuple[str, Json]] = {
    "mixtral-4": ("mixtral", {}),
    "mixtral-8": ("mixtral", {"num_local_experts": 8, "num_hidden_layers": 8}),
    "mixtral-top1": ("mixtral", {"num_local_experts": 8, "num_experts_per_tok": 1}),
    "qwen3_moe-64": ("qwen3_moe", {"num_experts": 64, "num_experts_per_tok": 8}),
    "granitemoe-8": ("granitemoe", {}),
}


@dataclass
class Bench:
    binary: Path
    sample: Sample
    inputs: Path
    """What other engines gave, which does not depend on the binary."""
    results: Path
    only: str
    deadline: float

    def call(self, *args: object, env: dict[str, str] | None = None) -> str:
        command = [str(self.binary), *map(str, args)]
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        environment = {"HF_HOME": str(user_cache / "huggingface"), **os.environ, **(env or {})}
        # Jobs run side by side, one to a core, and never meet another build's goldens.
        environment |= {"RAYON_NUM_THREADS": "1", "XDG_CACHE_HOME": str(self.results / "cache")}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode not in (0, 1, 4):
            raise RuntimeError(f"{command} exited {done.returncode}: {done.stderr[-2000:]}")
        return done.stdout

    def report(self, *args: object) -> Json:
        return json.loads(self.call(*args, "--json"))

    def input(self, name: str, make: Callable[[Path], object]) -> Path:
        """A file or folder that `make` writes once."""
        path = self.inputs / name
        if not path.exists():
            with self.scratch() as folder:
                make(folder / "made")
                if not path.exists():
                    shutil.move(folder / "made", path)
        return path

    def tiny(self, family: str, seed: int = 0) -> str:
        seed += self.sample.rng("tiny").randrange(10**6)
        name, config = MIXTURES.get(family, (family, {}))
        flags = ["--family", name, "--seed", seed, "--config", json.dumps(config)]
        return str(self.input(f"{family}-{seed}", lambda to: self.call("tiny-model", to, *flags)))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self.inputs.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.inputs, prefix=".scratch") as folder:
            yield Path(folder)

    def run(self, part: str, jobs: Jobs) -> None:
        folder = self.results / part
        folder.mkdir(parents=True, exist_ok=True)

        def finish(name: str) -> None:
            path = folder / f"{name}.json"
            if self.only in name and not path.exists() and time.monotonic() < self.deadline:
                path.with_suffix(".partial").write_text(json.dumps({"job": name, **jobs[name]()}))
                path.with_suffix(".partial").rename(path)
                print(f"{part}: {name}", flush=True)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(finish, jobs))

    def saved(self, part: str) -> list[Json]:
        paths = sorted((self.results / part).glob("*.json"))
        return [json.loads(path.read_text()) for path in paths]


def short(model: str) -> str:
    """A tiny model's folder is named after its family and seed."""
    name = Path(model).name
    return f"tiny-{name.rpartition('-')[0]}" if Path(model).is_dir() else name


def outcome(report: Json) -> Json:
    findings = report["findings"]
    return {
        "alarm": report["verdict"] == "fail",
        "verdict": report["verdict"],
        "causes": [finding["cause"] for finding in findings],
        "locations": [(finding["location"] or {}).get("summary") for finding in findings],
        "summaries": [finding["summary"] for finding in findings],
        "level": max(batch["level"] or 0 for batch in report["batches"]),
    }
