"""`tiny-model --like` and `run families`."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import neuron_stacks
import published
import pytest
import tools
from safetensors.torch import load_file
from scorecard.real.releases import llama_cpp_source, python_with
from tokenizers import Tokenizer

SLOW = pytest.mark.slow
# Gemma 2's cap on attention scores is lost, and OLMo 2 is not there.
ENGINE = """
import logitdiff, transformers

def load(setup):
    config = transformers.AutoConfig.from_pretrained(setup.model_dir)
    if config.model_type == "olmo2":
        raise ValueError("no such architecture")
    config.attn_logit_softcapping = None
    return transformers.AutoModelForCausalLM.from_pretrained(
        setup.model_dir, config=config, dtype="float32"
    )

logitdiff.serve(load)
"""


def like(logitdiff, name, *flags):
    """The stand-in's folder, and its config."""
    if name in published.CONFIGS:
        (logitdiff.cwd / "config.json").write_text(json.dumps(published.CONFIGS[name]))
    source = "." if name in published.CONFIGS else name
    logitdiff("tiny-model", "small", "--like", source, *flags).expect(0)
    return logitdiff.cwd / "small", json.loads((logitdiff.cwd / "small/config.json").read_text())


def disagreements(python, folders):
    script = tools.ROOT / "xtask/e2e/disagreement.py"
    return json.loads(subprocess.check_output([python, script, *folders]).splitlines()[-1])


def test_a_stand_in_keeps_its_keys_and_ratios(logitdiff):
    folder, small = like(logitdiff, "gpt-oss-120b")
    whole = published.CONFIGS["gpt-oss-120b"]
    assert whole.keys() - small.keys() == {"quantization_config"}
    for key in ("head_dim", "num_experts_per_tok", "rope_theta", "swiglu_limit"):
        assert small[key] == whole[key]
    assert (small["num_attention_heads"], small["num_key_value_heads"]) == (16, 2)
    assert small["hidden_size"] % 128 == whole["hidden_size"] % 128 == 64
    assert small["layer_types"] == whole["layer_types"][:2] and small["sliding_window"] == 24
    trained = {"original_max_position_embeddings": 64}
    assert small["rope_scaling"] == whole["rope_scaling"] | trained

    assert all(it.float().std() > 0.01 for it in load_file(folder / "model.safetensors").values())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokenizer.get_vocab_size() == small["vocab_size"]
    assert not any("\ufffd" in tokenizer.decode([id]) for id in range(small["vocab_size"]))
    logitdiff("run", "nightly", "--backend", "sim", "--model", folder, "--batch", "2").expect(0)


@SLOW
@pytest.mark.parametrize("name", [*published.CONFIGS, *published.ON_THE_HUB])
def test_the_stand_in_of_a_published_model_is_small_and_passes(logitdiff, name):
    folder, _ = like(logitdiff, name)
    assert (folder / "model.safetensors").stat().st_size < 200e6
    flags = ["--backend", "transformers", "--model", folder, "--dtype", "f32"]
    logitdiff("run", "families", *flags).expect(0)


@SLOW
def test_the_manuals_first_run_on_neuron(logitdiff):
    folder, small = like(logitdiff, "Qwen3-0.6B")
    # vllm-neuron's decode kernel needs this.
    assert small["hidden_size"] % 128 == 0 and small["head_dim"] == 128
    python, env = neuron_stacks.optimum_neuron()
    flags = ["--backend", "neuron", "--python", python, "--model", folder, "--batch", 1]
    logitdiff("run", *flags, env=env).expect(0)


def test_what_cannot_be_built_is_refused(logitdiff, tmp_path):
    assert "does not know" in logitdiff("tiny-model", "a", "--like", "lama").expect(2).stderr
    absent = logitdiff("tiny-model", "a", "--like", "llama", "--python", "./none").expect(2)
    assert "pip install torch transformers" in absent.stderr
    (tmp_path / "a/model.safetensors").write_text("mine")
    assert "empty folder" in logitdiff("tiny-model", "a", "--like", "llama").expect(2).stderr
    assert (tmp_path / "a/model.safetensors").read_text() == "mine"


def test_each_family_is_right_wrong_or_not_loaded(logitdiff, tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)
    flags = ["--backend", "exec", "--command", "python3 engine.py", "--dtype", "f32", "--batch", 1]
    flags += ["--families", "gemma2,olmo2,opt", "--search-budget", 0, "--out", "run"]
    table = logitdiff("run", "families", *flags, env={"PYTHONPATH": tools.PACKAGE}).expect(1).stdout
    assert "1 wrong, 1 right and 1 not loaded" in table and "no such architecture" in table
    runs = json.loads((tmp_path / "run/report.json").read_text())["runs"]
    assert [it["outcome"] for it in runs] == ["wrong", "not loaded", "right"]


@SLOW
@pytest.mark.parametrize(
    ("release", "dtype", "least"),
    [(None, "f32", 135), (None, "bf16", 135), ("4.57.6", "f32", 60), ("4.40.2", "f32", 20)],
)
def test_a_family_fails_only_where_transformers_disagrees_with_itself_or_with_today(
    logitdiff, tmp_path, release, dtype, least
):
    python = python_with(release, tmp_path) if release else sys.executable
    flags = ["--backend", "transformers", "--python", python, "--reference-python", python]
    result = logitdiff("run", "families", *flags, "--dtype", dtype, "--search-budget", 0, "--json")
    runs = result.expect(1).json["runs"]
    right = [Path(it["report"]["model"]["name"]) for it in runs if it["outcome"] == "right"]
    assert len(right) >= least
    others = [right[0].with_name(it["member"]) for it in runs if it["outcome"] != "right"]
    shown = disagreements(python, others)
    print(f"{len(right)} of {len(runs)} are right.", {name: it[0] for name, it in shown.items()})
    today = disagreements(sys.executable, [it for it in others if not shown[it.name][0]])
    assert [it for it in today if shown[it][1] == pytest.approx(today[it][1], abs=2e-3)] == []


def llama_server_flags():
    server = tools.conda_program("llama-server", "llama.cpp=*=cpu*")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [sys.executable, tools.ROOT / "ci/llama_cpp.py", llama_cpp_source(), "{model}", server]
    command = shlex.join(map(str, [*words, "--port", port, "-np", 2]))
    flags = ["--backend", "openai", "--url", f"http://127.0.0.1:{port}", "--dtype", "f16"]
    return [*flags, "--server-command", command]


@SLOW
def test_llama_cpp_ignores_norm_topk_prob_in_qwen3_moe(logitdiff):
    for is_normalised, code in ((True, 0), (False, 1)):
        change = json.dumps({"norm_topk_prob": is_normalised})
        folder, _ = like(logitdiff, "Qwen3-30B-A3B", "--config", change)
        logitdiff("run", "families", *llama_server_flags(), "--model", folder).expect(code)
