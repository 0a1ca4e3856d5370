"""The reference against transformers in f32, at every position."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

LIMIT = 1e-3
TEXTS = [
    "The tide tables for the estuary were printed once a year, and by June nobody trusted them.",
    "def mean(values):\n    return sum(values) / len(values)\n\n# 平均 🙂\n",
    "A",
]
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
OPTIONS = {
    "one-kv-head": {"num_key_value_heads": 1},
    "no-grouping": {"num_key_value_heads": 4},
    "untied": {"tie_word_embeddings": False},
    "head-dim": {"head_dim": 24},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear": {"rope_scaling": LINEAR},
    "llama3": {"rope_scaling": LLAMA3},
    "linear-parameters": {"rope_parameters": {**LINEAR, "rope_theta": 5e4}},
    "llama3-parameters": {"rope_parameters": {**LLAMA3, "rope_theta": 5e5}},
}
FAMILIES = ["llama", "gpt2", "mistral", "qwen2", "qwen3", "gemma3", "phi3", "granite", "granitemoe"]
FAMILIES += ["mixtral", "qwen3_moe", "gpt_oss"]
# Tiny models' windows end at 24, and their RoPE scaling starts at 64.
IDS = [[(7 * i * i + row) % 512 for i in range(n)] for row, n in enumerate([1, 40, 64, 65, 200])]


def reference(logitdiff, model, prompts):
    (logitdiff.cwd / "prompts.json").write_text(json.dumps(prompts))
    logitdiff("logits", "--model", model, "--prompts", "prompts.json", "--out", "out").expect(0)
    saved = load_file(logitdiff.cwd / "out")
    return [(saved[f"input_ids.{n}"], saved[f"logits.{n}"].clone()) for n in range(len(prompts))]


@torch.no_grad()
def assert_agrees(logitdiff, model, prompts):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    rows = reference(logitdiff, model, prompts)
    largest = max((theirs(ids[None]).logits[0] - ours).abs().max().item() for ids, ours in rows)
    print(f"largest difference: {largest:.1e}")
    assert largest < LIMIT
    return [ids.tolist() for ids, _ in rows]


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_models(logitdiff, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert assert_agrees(logitdiff, model, TEXTS) == tokenizer(TEXTS)["input_ids"]


@torch.no_grad()
def test_where_f32_cannot_reach_the_limit_the_reference_is_as_near_to_f64(logitdiff):
    """On repeated code, transformers' own f32 logits for GPT-2 are 4e-3 from its f64 ones."""
    model, load = "openai-community/gpt2", transformers.AutoModelForCausalLM.from_pretrained
    ((ids, ours),) = reference(logitdiff, model, [TEXTS[1] * 4])
    dtypes = (torch.float32, torch.float64)
    theirs, exact = (load(model, dtype=dtype)(ids[None]).logits[0] for dtype in dtypes)
    assert (ours - exact).abs().max() < 5 * (theirs - exact).abs().max()
    assert (ours - exact).abs().amax(-1).median() < LIMIT


def test_chat_prompts_follow_the_models_own_template(logitdiff):
    model, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Hi ☂"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert reference(logitdiff, model, [chat])[0][0].tolist() == expected


@pytest.mark.parametrize("option", OPTIONS)
def test_each_llama_option(logitdiff, tmp_path, option):
    logitdiff("tiny-model", "model", "--config", json.dumps(OPTIONS[option])).expect(0)
    assert_agrees(logitdiff, tmp_path / "model", IDS)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_agrees_and_passes_in_bf16(logitdiff, tiny_model, family):
    assert_agrees(logitdiff, tiny_model(family), IDS)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_model(family), dtype=torch.bfloat16
    )
    # Phi-3 recomputes its cache at position 64, which a row from either side stays clear of.
    ids = torch.tensor([IDS[4][row : row + 70] for row in range(8)])
    options = {"max_new_tokens": 32, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    out = model.generate(
        ids, attention_mask=ids >= 0, output_logits=True, return_dict_in_generate=True, **options
    )
    logits, tokens = torch.stack(out.logits, 1), out.sequences[:, 70:].contiguous()
    torch.save({"input_ids": ids, "tokens": tokens, "logits": logits}, logitdiff.cwd / "bf16.pt")
    logitdiff("check", "bf16.pt", "--model", tiny_model(family), "--dtype", "bf16").expect(0)


@pytest.mark.parametrize("layout", ["sharded", "pytorch"])
def test_other_layouts_of_the_weights_give_the_same_logits(logitdiff, tiny_model, tmp_path, layout):
    model, folder = transformers.AutoModelForCausalLM.from_pretrained(tiny_model()), tmp_path / "m"
    model.save_pretrained(folder, max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    if layout == "pytorch":
        shutil.rmtree(folder)
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (_, expected), (_, got) = (reference(logitdiff, m, IDS[1:2])[0] for m in (tiny_model(), folder))
    assert torch.equal(got, expected)


@pytest.mark.parametrize(
    "change", [{"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, {"clip_qkv": 8}]
)
def test_maths_that_we_lack_is_refused_by_name(logitdiff, tiny_model, tmp_path, change):
    config = shutil.copytree(tiny_model(), tmp_path / "m") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **change}))
    error = logitdiff("run", "--backend", "sim", "--model", "m").expect(2).stderr
    assert "dynamic" in error or "clip_qkv" in error
