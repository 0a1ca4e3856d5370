"""The openai backend against a real llama-server."""

import json
import re

import llama_cpp
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M"
KEY = "key-that-must-reach-no-file"


@pytest.fixture
def run_against(logitdiff, tmp_path):
    def run(server_flags, *flags):
        model, log = llama_cpp.converted(MODEL), tmp_path / "server.log"
        with llama_cpp.server(model, "--api-key", KEY, *server_flags, log=log) as url:
            command = ["run", "--backend", "openai", "--url", url, "--model", MODEL, "--json"]
            shape = ["--dtype", "f16", "--batch", "1,4", "--steps", "24", "--out", "run"]
            return logitdiff(*command, *shape, *flags, env={"OPENAI_API_KEY": KEY})

    return run


def test_a_healthy_server_passes_and_its_key_is_not_stored(run_against, tmp_path):
    report = run_against([]).expect(0).json
    assert any("prompt cache" in gap for gap in report["not_checked"])
    # Every prompt is sent at both batch sizes, and a cached one would prefill one token.
    prefills = re.findall(r"prompt eval time.*?(\d+) tokens", (tmp_path / "server.log").read_text())
    assert len(prefills) >= 16 and min(map(int, prefills)) > 1
    stored = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert stored and not any(KEY.encode() in content for content in stored)


@pytest.mark.parametrize("fault", ["--rope-freq-base 10000", "-ctk q4_0 -ctv q4_0"])
def test_a_misconfigured_server_fails(run_against, fault):
    run_against(fault.split()).expect(1)


@pytest.mark.slow
def test_partial_characters_and_end_of_text_raise_no_alarm(run_against, tmp_path):
    prompts = ["😀" * 6, "The end.\n\nCopyright 2020. All rights reserved.", "日本語の文章は"]
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    run_against([], "--prompts", "prompts.json").expect(0)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("", 0), ("--rope-freq-base 10000", 1)])
def test_a_server_is_held_to_its_own_quantised_file(logitdiff, tmp_path, fault, code):
    model = llama_cpp.quantised(MODEL, "Q4_K_M")
    with llama_cpp.server(model, *fault.split(), log=tmp_path / "server.log") as url:
        command = ["run", "--backend", "openai", "--url", url, "--model", model, "--dtype", "f16"]
        logitdiff(*command, "--batch", "1,4", "--steps", "24").expect(code)
