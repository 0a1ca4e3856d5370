"""The transformers backend: healthy, with faults planted from outside, and across releases."""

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
