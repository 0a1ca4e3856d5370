"""The transformers backend: healthy, with faults planted from outside, and across releases."""

import json
import shutil

import pytest

FAMILIES = ["llama", "gpt2", "mistral", "qwen2", "qwen3", "gemma3", "phi3", "mixtral"]

# Decode steps of every row but the first see a position that is one too high.
WRONG_POSITION = """
import functools
import transformers

forward = transformers.LlamaModel.forward

@functools.wraps(forward)
def shifted(self, *args, position_ids, **kwargs):
    if position_ids.shape[1] == 1:
        position_ids = position_ids.clone()
        position_ids[1:] += 1
    return forward(self, *args, position_ids=position_ids, **kwargs)

transformers.LlamaModel.forward = shifted
"""


def run(logitdiff, model, *flags, **options):
    command = ["run", "--backend", "transformers", "--model", model, "--json"]
    return logitdiff(*command, *flags, **options)


def assert_conforms(logitdiff, model, *flags):
    command = ["conformance", "--backend", "transformers", "--model", model, "--json"]
    checks = logitdiff(*command, *flags).expect(0).json["checks"]
    assert {check["status"] for check in checks} == {"pass"}


def test_a_healthy_model_passes_at_every_batch_size(logitdiff, tiny_model):
    assert run(logitdiff, tiny_model(), "--dtype", "bf16").expect(0).json["findings"] == []


def test_every_declared_capability_works(logitdiff, tiny_model):
    assert_conforms(logitdiff, tiny_model("mistral"))


def test_a_fault_inside_transformers_is_found_in_its_rows(logitdiff, tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_POSITION)
    result = run(logitdiff, tiny_model(), "--batch", "4", env={"PYTHONPATH": tmp_path})
    rows = [row for finding in result.expect(1).json["findings"] for row in finding["rows"]]
    assert {row["slot"] for row in rows} == {1, 2, 3}


@pytest.mark.slow
def test_a_device_that_torch_lacks_is_an_error(logitdiff, tiny_model):
    result = run(logitdiff, tiny_model(), "--batch", "1", "--device", "cuda:99").expect(3)
    assert "cannot use the device" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_passes_with_each_kernel(logitdiff, tiny_model, family, attention):
    flags = ["--dtype", "f32", "--batch", "4", "--attention", attention]
    if family == "phi3":
        # transformers switches the whole batch's RoPE once its longest row passes 64 tokens.
        run(logitdiff, tiny_model(family), *flags).expect(1)
        run(logitdiff, tiny_model(family), "--dtype", "f32", "--batch", "1").expect(0)
        flags += ["--steps", "4"]
    run(logitdiff, tiny_model(family), *flags).expect(0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("release", ["4.40.2", "4.46.3", "4.57.6"])
def test_older_releases_work(logitdiff, tiny_model, venv, release, family):
    python = venv(f"transformers-{release}", ["torch", f"transformers=={release}"])
    assert_conforms(logitdiff, tiny_model(family), "--python", python)
    run(logitdiff, tiny_model(family), "--python", python, "--batch", "4").expect(0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_models_pass_in_each_dtype(logitdiff, model, dtype):
    run(logitdiff, model, "--dtype", dtype, "--steps", "12").expect(0)


def test_a_suite_starts_python_once_for_the_device_and_once_for_the_reference(
    logitdiff, tiny_model, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text("print('started', file=open('starts', 'a'))")
    models = [str(tiny_model(family)) for family in ("llama", "gpt2")]
    (tmp_path / "suite.toml").write_text(f"[[runs]]\nscenarios = ['quick']\nmodels = {models}")
    flags = ["--backend", "transformers", "--reference", "transformers", "--steps", "4"]
    logitdiff("run", "suite.toml", *flags, env={"PYTHONPATH": tmp_path}).expect(0)
    assert (tmp_path / "starts").read_text().count("started") == 2


# Each is a bug that only `generate` can show, planted in it from outside.
IN_GENERATE = """
import functools, transformers

prepare = transformers.GenerationMixin.prepare_inputs_for_generation

@functools.wraps(prepare)
def forgetful(self, *args, **kwargs):
    inputs = prepare(self, *args, **kwargs)
    if inputs["input_ids"].shape[1] > 1 and inputs["cache"].get_seq_length() > 0:
        inputs["cache"].layers[0].values[:, :, -1] = 0
    return inputs

transformers.GenerationMixin.prepare_inputs_for_generation = forgetful
"""


def test_chunks_and_second_turns_go_on_from_generates_own_cache(logitdiff, tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(IN_GENERATE)
    flags = ["sweep", "--batch", "1", "--seq-len", "64", "--dtype", "f32", "--search-budget", "0"]
    report = run(logitdiff, tiny_model(), *flags, env={"PYTHONPATH": tmp_path}).expect(1).json
    rows = [row for finding in report["findings"] for row in finding["rows"]]
    assert {row["workload"] for row in rows} == {"chunks", "turns", "cached"}


@pytest.mark.parametrize(
    "option",
    [
        "prompt_lookup_num_tokens=3",
        pytest.param("assistant_model=OTHER", marks=pytest.mark.slow),
        pytest.param("cache_implementation=static", marks=pytest.mark.slow),
        pytest.param("prefill_chunk_size=5", marks=pytest.mark.slow),
        pytest.param("repetition_penalty=1.3", marks=pytest.mark.slow),
        pytest.param("attn_implementation=eager", marks=pytest.mark.slow),
    ],
)
def test_options_reach_the_library_and_pass(logitdiff, tiny_model, tmp_path, option):
    option = option.replace("OTHER", str(tiny_model(seed=1)))
    flags = ["--batch", "1,2", "--engine-option", option]
    report = run(logitdiff, tiny_model(), *flags).expect(0).json
    has_drafts = option.startswith(("prompt_lookup", "assistant"))
    assert any("Assisted decoding" in gap for gap in report["not_checked"]) == has_drafts


@pytest.mark.slow
def test_an_option_that_changes_the_search_is_refused(logitdiff, tiny_model):
    result = run(logitdiff, tiny_model(), "--batch", "1", "--engine-option", "num_beams=2")
    assert "cannot check rows with the option num_beams" in result.expect(3).stdout


# A byte-level tokenizer is rebuilt with another decoder, as some releases do to Llama's class.
OTHER_DECODER = """
import tokenizers, transformers

load = transformers.AutoTokenizer.from_pretrained

def rebuilt(*args, **kwargs):
    tokenizer = load(*args, **kwargs)
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Metaspace()
    return tokenizer

transformers.AutoTokenizer.from_pretrained = rebuilt
"""


def test_text_comes_from_the_tokenizer_that_users_load(logitdiff, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    run(logitdiff, model, "--batch", "4").expect(0)
    (tmp_path / "sitecustomize.py").write_text(OTHER_DECODER)
    report = run(logitdiff, model, "--batch", "4", env={"PYTHONPATH": tmp_path}).expect(1).json
    assert [finding["cause"] for finding in report["findings"]] == ["detokenize"]
