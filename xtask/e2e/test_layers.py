"""`layers` on faults planted in one block of transformers. With `-s`, it prints each case."""

import json
import random
from collections import Counter

import forked
import neuron_stacks
import planted
import pytest

LAYERS = 8
PROMPTS = [
    "Plants need sunlight because",
    "The capital of Australia is not Sydney but",
    "In 1815 a volcano erupted in Indonesia. The following year",
    "To make a good tomato soup, start by",
]
# Layer 1's MLP is wrong unless its norm is watched, as a fused kernel would be.
SHY_FAULT = """
import transformers

block = transformers.models.llama.modeling_llama.LlamaDecoderLayer
forward = block.forward

def shy(self, *args, **kwargs):
    is_watched = self.post_attention_layernorm._forward_pre_hooks
    is_wrong = self.self_attn.layer_idx == 1 and not is_watched
    return forward(self, *args, **kwargs) * (1.5 if is_wrong else 1)

block.forward = shy
"""


@pytest.fixture(scope="module")
def worker():
    """The command of a transformers worker in which faults can be planted, and a Python."""
    with forked.program(planted.__file__) as command, forked.program() as python:
        yield command, python


def deep_model(logitdiff, family, seed):
    config = json.dumps({"n_layer" if family == "gpt2" else "num_hidden_layers": LAYERS})
    logitdiff("tiny-model", family, "--family", family, "--seed", seed, "--config", config).expect(
        0
    )
    return family, LAYERS


def tally(logitdiff, worker, faults, models, dtypes):
    """Plants each fault once in each model, in a layer and a dtype drawn from a seed."""
    counts, nearest, (worker, python) = Counter(), 0, worker
    for model, layers in models:
        for name, fault in faults.items():
            draw = random.Random(f"{model} {name}")
            layer, dtype = draw.randrange(layers), draw.choice(dtypes)
            lines = ["batch = [4]", "steps = 10", f"backend.worker.fault = '{name}'"]
            lines += [f"backend.worker.layer = {layer}", "[[workloads]]", "passes = ['forced']"]
            lines += [f"[[prompts]]\ntext = '{text}'" for text in PROMPTS]
            (logitdiff.cwd / "planted.toml").write_text("\n".join(lines))
            flags = ["--backend", "exec", "--command", worker, "--model", model, "--dtype", dtype]
            run = logitdiff("run", "planted.toml", *flags, "--out", "run")
            outcome, named = "run passed", None
            if run.code != 0:
                run.expect(1)
                answer = logitdiff("layers", "run", "--json", "--reference-python", python).json
                named = answer["first_bad"]
                healthy = answer["blocks"][: 2 * layer + (fault.block == "mlp")]
                nearest = max([nearest, *(block["own"] / answer["limit"] for block in healthy)])
                place = named and (named["layer"], named["block"])
                outcome = "right" if place == (layer, fault.block) else "wrong" if named else "none"
            counts[outcome] += 1
            print(f"{model} {dtype} {name} in layer {layer}: {outcome} {named or ''}")
    print(f"{dict(counts)}; a healthy block reached {nearest:.2f} of the limit")
    return counts


def assert_nine_in_ten(counts):
    found = counts["right"] + counts["wrong"] + counts["none"]
    assert found >= counts.total() / 2, counts
    assert counts["right"] >= 0.9 * found, counts


def test_the_planted_block_is_named(logitdiff, worker):
    models = [deep_model(logitdiff, "llama", 2)]
    assert_nine_in_ten(tally(logitdiff, worker, planted.HELD_OUT, models, ["bf16"]))


@pytest.mark.slow
def test_the_tuning_set(logitdiff, worker):
    models = [deep_model(logitdiff, family, 1) for family in ["llama", "gpt2", "qwen2"]]
    assert_nine_in_ten(tally(logitdiff, worker, planted.TUNING, models, ["bf16", "f16", "f32"]))


@pytest.mark.slow
def test_held_out_faults_in_tiny_models(logitdiff, worker):
    families = ["llama", "gpt2", "mistral", "qwen3", "gemma3", "phi3"]
    models = [deep_model(logitdiff, family, 4) for family in families]
    assert_nine_in_ten(tally(logitdiff, worker, planted.HELD_OUT, models, ["bf16", "f16", "f32"]))


@pytest.mark.slow
def test_held_out_faults_in_trained_models(logitdiff, worker):
    models = [("HuggingFaceTB/SmolLM2-135M", 30), ("distilbert/distilgpt2", 6)]
    assert_nine_in_ten(tally(logitdiff, worker, planted.HELD_OUT, models, ["bf16"]))


@pytest.mark.slow
def test_a_fault_that_the_capture_removes_blames_no_layer(logitdiff, tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SHY_FAULT)
    env = {"PYTHONPATH": tmp_path}
    flags = ["--backend", "transformers", "--model", tiny_model(), "--batch", "1", "--steps", "4"]
    logitdiff("run", *flags, "--out", "run", env=env).expect(1)
    answer = logitdiff("layers", "run", "--json", env=env).expect(4).json
    assert (answer["outcome"], answer["first_bad"]) == ("hidden-by-capture", None)


@pytest.mark.slow
def test_nxd_inference_is_captured_and_shrunk_with_few_compiles(logitdiff, tiny_model):
    python, env = neuron_stacks.nxdi()
    env["STAND_IN_BAD_SLOTS"] = "1"
    flags = ["--python", python, "--model", tiny_model(), "--batch", "1,4", "--steps", "6"]
    logitdiff("run", "--backend", "neuron", *flags, "--out", "run", env=env).expect(1)
    answer = logitdiff("layers", "run", "--json", env=env).expect(0).json
    assert (answer["first_bad"]["layer"], answer["first_bad"]["block"]) == (0, "attention")
    assert answer["location"]["module"].startswith("model.layers.")
    # A stream taken from the wrong place would put every block outside the band.
    assert all(it["own"] < answer["limit"] for it in answer["blocks"] if it["block"] == "mlp")

    answer = logitdiff("shrink", "run", "--json", env=env).expect(0).json
    assert (answer["after"]["rows"], answer["new_batch_sizes"]) == (2, [2])
    logs = "".join(log.read_text() for log in logitdiff.cwd.glob("run/shrunk/logs/**/*.log"))
    # One compile, of the prefill graph and the decode graph.
    assert logs.count("Compiler status PASS") == 2
