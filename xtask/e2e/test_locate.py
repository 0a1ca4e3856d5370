"""From logits alone: with transformers as the reference, and from a server's best few."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file
from test_stand_ins import like, llama_server_flags


def finding(logitdiff, family, damage, **config):
    """Of a stand-in in bf16, after `damage` to the loaded model."""
    logitdiff("tiny-model", "model", "--like", family).expect(0)
    folder = logitdiff.cwd / "model"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="bfloat16", attn_implementation="eager", **config
    )
    ids = torch.randint(5, 200, (6, 10), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        damage(model)
        rows = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        made = model.generate(
            **rows,
            max_new_tokens=20,
            do_sample=False,
            eos_token_id=[],
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    tokens, logits = made.sequences[:, 10:].contiguous(), torch.stack(made.logits, 1)
    save_file({**rows, "tokens": tokens, "logits": logits}, logitdiff.cwd / "rows.safetensors")
    flags = ["--model", folder, "--dtype", "bf16", "--reference-python", sys.executable]
    report = logitdiff("check", "rows.safetensors", *flags, "--json").expect(1).json
    assert report["reference"]["name"] == "transformers"
    (only,) = report["findings"]
    return only


def test_a_misread_key_is_named(logitdiff):
    found = finding(logitdiff, "olmo2", lambda model: None, hidden_act="relu")
    assert found["location"]["config"] == "hidden_act", json.dumps(found["evidence"])


@pytest.mark.slow
def test_a_norm_that_adds_one_twice_is_named(logitdiff):
    name = "model.layers.1.pre_feedforward_layernorm.weight"
    found = finding(logitdiff, "gemma2", lambda model: model.get_parameter(name).add_(1))
    assert (found["location"]["tensor"], found["cause"]) == (name, "weight-mapping")


@pytest.mark.parametrize(
    ("family", "block", "matrix"),
    [
        ("gpt_neox", "gpt_neox.layers.1.mlp", "dense_h_to_4h"),
        ("starcoder2", "model.layers.0.self_attn", "o_proj"),
    ],
)
def test_a_scaled_weight_beside_a_bias_is_not_blamed_on_the_module_before_it(
    logitdiff, family, block, matrix
):
    name = f"{block}.{matrix}.weight"
    found = finding(logitdiff, family, lambda model: model.get_parameter(name).mul_(0.5))
    assert found["location"]["module"] == block and matrix in found["location"]["summary"]


@pytest.mark.slow
def test_damage_that_is_no_edit_is_placed(logitdiff):
    def roll(model):
        weight = model.get_parameter("model.layers.1.mlp.down_proj.weight")
        weight.copy_(weight.roll(5, 0))

    found = finding(logitdiff, "olmo2", roll)
    assert (found["location"]["module"], found["cause"]) == ("model.layers.1.mlp", None)


YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"rope_scaling": {**YARN, "truncate": False}}, "rope_scaling.truncate"),
    ],
)
def test_a_key_that_llama_cpp_ignores_is_named_through_its_api(logitdiff, change, key):
    folder, _ = like(logitdiff, "Qwen3-30B-A3B", "--config", json.dumps(change))
    report = logitdiff("run", *llama_server_flags(), "--model", folder, "--json").expect(1).json
    assert [it["location"]["config"] for it in report["findings"]] == [key]
