"""`check`, on files that transformers, NumPy, PyTorch and llama.cpp really wrote."""

import json
import re
import subprocess

import captures
import llama_cpp
import numpy as np
import pytest
import served
import tools
import torch
from captures import generate, tensors
from safetensors.torch import save_file

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
SLOT, STEP = 2, 7


@pytest.fixture(params=["tiny", *(pytest.param(m, marks=pytest.mark.slow) for m in [SMOL, GPT2])])
def model(request, tiny_model):
    return str(tiny_model()) if request.param == "tiny" else request.param


@pytest.fixture
def check(logitdiff, model, tmp_path):
    def run(saved, *flags, name="capture.safetensors"):
        if name.endswith(".safetensors"):
            save_file({k: v.contiguous() for k, v in saved.items()}, tmp_path / name)
        elif name.endswith(".npz"):
            np.savez_compressed(tmp_path / name, **{k: v.numpy() for k, v in saved.items()})
        else:
            torch.save(saved, tmp_path / name)
        return logitdiff("check", name, "--model", model, "--json", *flags)

    return run


def flagged(result):
    findings = result.expect(1).json["findings"]
    return {(row["slot"], row["step"]) for finding in findings for row in finding["rows"]}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_capture_passes_and_a_fault_is_placed(check, model, dtype):
    healthy = tensors(*generate(model, dtype))
    check(healthy, "--dtype", DTYPES[dtype]).expect(0)
    assert check(healthy).expect(0).json["precision"]["dtype"] == DTYPES[dtype]
    assert flagged(check(tensors(*generate(model, dtype, (SLOT, STEP))))) == {(SLOT, STEP)}


def right_padded(saved):
    shifts = (saved["attention_mask"] == 0).sum(1).tolist()
    return saved | {
        key: torch.stack([row.roll(-by) for row, by in zip(saved[key], shifts, strict=True)])
        for key in ["input_ids", "attention_mask"]
    }


def without(key):
    return lambda saved: {name: value for name, value in saved.items() if name != key}


def with_logits(change):
    return lambda saved: saved | {"logits": change(saved["logits"])}


FORMS = {
    "right padding": right_padded,
    "no mask": without("attention_mask"),
    "no tokens": without("tokens"),
    "padded vocabulary": with_logits(lambda logits: torch.nn.functional.pad(logits, (0, 48))),
    "log-probabilities": with_logits(lambda logits: logits.log_softmax(-1)),
    "steps first": with_logits(lambda logits: logits.transpose(0, 1)),
    "f64": with_logits(torch.Tensor.double),
    "bf16": with_logits(torch.Tensor.bfloat16),
    "int32 ids": lambda saved: {k: v if k == "logits" else v.int() for k, v in saved.items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_answer(check, model, form):
    name = ["capture.npz", "CAPTURE.PT", "capture.safetensors"][list(FORMS).index(form) % 3]
    check(FORMS[form](tensors(*generate(model))), name=name).expect(0)
    faulty = FORMS[form](tensors(*generate(model, fault=(SLOT, STEP))))
    assert flagged(check(faulty, name=name)) == {(SLOT, STEP)}


def test_tokens_alone_show_a_stuck_row(check, model):
    saved = without("logits")(tensors(*generate(model)))
    check(saved).expect(0)
    saved["tokens"] = saved["tokens"].clone()
    saved["tokens"][SLOT, STEP:] = 77
    assert flagged(check(saved)) == {(SLOT, STEP)}


def test_rows_that_stop_early_pass(check, model):
    stop = int(tensors(*generate(model))["tokens"][1, 5])
    saved = tensors(*generate(model, eos_token_id=stop))
    report = check(saved, "--stop-tokens", stop).expect(0).json
    assert report["batches"][0]["steps"] < saved["tokens"].numel()


def test_sampling_passes_only_once_declared(check, model):
    saved = tensors(*generate(model, do_sample=True, temperature=1.5, top_k=20))
    check(saved, "--temperature", 1.5, "--top-k", 20).expect(0)
    check(saved).expect(1)


def test_unrelated_logits_are_the_devices_fault(check, model):
    saved = tensors(*generate(model))
    logits = torch.randn(saved["logits"].shape, generator=torch.Generator().manual_seed(0))
    check(saved | {"logits": logits, "tokens": logits.argmax(-1)}).expect(1)


def test_the_saved_output_of_generate_is_imported(check, model):
    check(generate(model)[1], name="output.pt").expect(0)
    faulty = generate(model, fault=(SLOT, STEP))[1]
    assert flagged(check(faulty, name="output.pt")) == {(SLOT, STEP)}


def test_expected_outputs_of_nxd_inference_are_imported(check, model):
    # Its golden run keeps scores alone, and rules out end-of-text with min_new_tokens.
    options = {"output_logits": False, "min_new_tokens": captures.STEPS}
    check(generate(model, **options)[1], name="expected.pt").expect(0)
    # Only the best logits are compared then, in which GPT-2's rounding hides a faint fault.
    faulty = generate(model, fault=(SLOT, STEP), strength=2, **options)[1]
    assert flagged(check(faulty, name="expected.pt")) == {(SLOT, STEP)}


def test_a_vllm_neuron_golden_is_imported(check, model):
    inputs, output = generate(model, "float32")
    golden = {"input_ids": [], "fp32_logits": [], "dtype_logits": []}
    for row, mask in enumerate(inputs.attention_mask):
        sequence = output.sequences[row, int((mask == 0).sum()) : -1]
        golden["input_ids"].append([sequence[: mask.sum()].tolist()])
        for key, dtype in [("fp32_logits", "float32"), ("dtype_logits", "bfloat16")]:
            logits = captures.load(model, dtype)[0](sequence[None]).logits.detach()
            golden[key].append(logits[0, mask.sum() - 1 :, None].float())
    check(golden, name="golden.pt").expect(0)
    golden["dtype_logits"][SLOT][STEP:] = golden["dtype_logits"][0][STEP:]
    assert flagged(check(golden, name="golden.pt")) == {(SLOT, STEP)}


@pytest.mark.parametrize("by", [-1, 1])
def test_a_shift_is_named(check, model, by):
    saved = with_logits(lambda logits: logits.roll(by, 1))(tensors(*generate(model)))
    assert "shifted by one step" in check(saved).expect(2).stderr


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"do_sample": True, "top_k": 20},
        {"do_sample": True, "top_k": 0, "temperature": 0.7},
    ],
    ids=["penalty", "top-k", "temperature"],
)
def test_processed_scores_are_named(check, model, options):
    inputs, output = generate(model, **options)
    saved = tensors(inputs, output) | {"logits": torch.stack(output.scores, dim=1)}
    assert "processed scores" in check(saved).expect(2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("model", "writer"), [(SMOL, GPT2), (GPT2, SMOL)])
def test_another_vocabulary_is_named(check, writer):
    saved = tensors(*generate(writer))
    for form in [saved, without("logits")(saved)]:
        assert "another vocabulary" in check(form).expect(2).stderr


def test_the_documented_recipe_writes_a_capture_that_passes(
    logitdiff, model, tmp_path, monkeypatch
):
    page = (tools.ROOT / "docs" / "check.md").read_text()
    recipe = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(recipe.splitlines()) <= 10
    monkeypatch.chdir(tmp_path)
    loaded, tokenizer = captures.load(model, "bfloat16")
    exec(recipe, {"model": loaded, "tokenizer": tokenizer, "prompts": captures.PROMPTS})
    logitdiff("check", "capture.safetensors", "--model", model).expect(0)


@pytest.mark.parametrize("model", [SMOL])
def test_the_logits_file_of_llama_perplexity_is_imported(logitdiff, model, tmp_path):
    program = tools.conda_program("llama-server", "llama.cpp=*=cpu*").with_name("llama-perplexity")
    command = [program, "--model", llama_cpp.converted(model), "--threads", "1", "--chunks", "2"]
    command += ["--file", tools.ROOT / "scenarios" / "passage.txt", "--ctx-size", "48"]
    for flags, code in [([], 0), (["--rope-freq-base", "10000"], 1)]:
        saving = ["--batch-size", "48", "--kl-divergence-base", tmp_path / "base.kld"]
        subprocess.run([*command, *saving, *flags], check=True, capture_output=True)
        check = ["check", "base.kld", "--model", model, "--search-budget", "0", "--json"]
        result = logitdiff(*check).expect(code)
        assert json.loads(result.stdout)["batches"][0]["steps"] == 2 * 23


@pytest.mark.parametrize(("noise", "code"), [(0.0, 0), (0.02, 1)])
def test_slimes_samples_pass_unless_the_weights_were_others(
    logitdiff, tiny_model, tmp_path, noise, code
):
    model = served.load(tiny_model())
    torch.manual_seed(0)
    for weight in model.parameters():
        weight += noise * weight.std() * torch.randn_like(weight)
    keep = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    prompts = torch.randint(3, 500, (8, 6))
    out = model.generate(prompts, **keep, max_new_tokens=24, do_sample=True, top_k=0)
    chosen = torch.stack(out.logits, 1).log_softmax(-1).gather(2, out.sequences[:, 6:, None])
    samples = [
        {"tokens": ids, "response_length": 24, "loss_mask": None, "rollout_log_probs": logprobs}
        for ids, logprobs in zip(out.sequences.tolist(), chosen[..., 0].tolist(), strict=True)
    ]
    torch.save({"rollout_id": 0, "samples": samples}, tmp_path / "0.pt")
    logitdiff("check", "0.pt", "--model", tiny_model(), "--search-budget", 0).expect(code)
