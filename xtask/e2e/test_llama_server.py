"""The openai backend against a real llama-server."""

import json
import re

import llama_cpp
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M"
KEY = "key-that-must-reach-no-file"
SAMPLED = """
prompts = [{ text = "The lighthouse keeper had not seen a ship for" }]
workloads = [
    { name = "hot", schedule = "same", sampling = [{ temperature = 1.5, top_k = 40 }] },
    { name = "cool", schedule = "same", sampling = [{ temperature = 0.7, top_p = 0.8 }] },
]
"""


@pytest.fixture
def run_against(logitdiff, tmp_path):
    def run(server_flags, *flags, batch="1,4", steps=24):
        model, log = llama_cpp.converted(MODEL), tmp_path / "server.log"
        with llama_cpp.server(model, "--api-key", KEY, *server_flags, log=log) as url:
            command = ["run", "--backend", "openai", "--url", url, "--model", MODEL, "--json"]
            shape = ["--dtype", "f16", "--batch", batch, "--steps", steps, "--out", "run"]
            return logitdiff(*command, *shape, *flags, env={"LOGITDIFF_API_KEY": KEY})

    return run


def test_a_healthy_server_passes_and_its_key_is_not_stored(run_against, tmp_path):
    report = run_against([], steps=12).expect(0).json
    assert any("prompt cache" in gap for gap in report["not_checked"])
    # Every prompt is sent at both batch sizes, and a cached one would prefill one token.
    prefills = re.findall(r"prompt eval time.*?(\d+) tokens", (tmp_path / "server.log").read_text())
    assert len(prefills) >= 16 and min(map(int, prefills)) > 1
    stored = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert stored and not any(KEY.encode() in content for content in stored)


@pytest.mark.parametrize(
    "fault", ["--rope-freq-base 10000", pytest.param("-ctk q4_0 -ctv q4_0", marks=pytest.mark.slow)]
)
def test_a_misconfigured_server_fails(run_against, fault):
    run_against(fault.split(), "--search-budget", "0", batch=4, steps=12).expect(1)


@pytest.mark.slow
def test_partial_characters_and_end_of_text_raise_no_alarm(run_against, tmp_path):
    prompts = ["😀" * 6, "The end.\n\nCopyright 2020. All rights reserved.", "日本語の文章は"]
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    run_against([], "--prompts", "prompts.json").expect(0)


@pytest.mark.slow
def test_its_sampler_passes(run_against, tmp_path):
    (tmp_path / "s.toml").write_text(SAMPLED)
    run_against([], "s.toml", batch=4).expect(0)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("", 0), ("--rope-freq-base 10000", 1)])
def test_a_server_is_held_to_its_own_quantised_file(logitdiff, tmp_path, fault, code):
    model = llama_cpp.quantised(MODEL, "Q4_K_M")
    with llama_cpp.server(model, *fault.split(), log=tmp_path / "server.log") as url:
        command = ["run", "--backend", "openai", "--url", url, "--model", model, "--dtype", "f16"]
        logitdiff(*command, "--batch", "1,4", "--steps", "24").expect(code)
