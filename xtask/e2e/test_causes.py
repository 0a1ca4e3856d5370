"""Causes and locations of faults that are modelled on public bug reports."""

import logitdiff as ld
import pytest
import served
import torch
import triggered
from scorecard.torch_numerics import as_nvfp4

FUSED = ("0.mlp.up_proj", "1.mlp.gate_proj", "2.mlp.up_proj")


@pytest.fixture
def findings(binary, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("LOGITDIFF_BIN", str(binary))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_dir))

    def run(engine, **flags):
        report = ld.run(engine, model=engine.model.name_or_path, out=tmp_path, quiet=True, **flags)
        assert report.data["verdict"] in ("pass", "fail")
        return report.data["findings"]

    return run


def with_shared_scales(folder, divisors, activations=None):
    model = served.load(folder)
    for name, divisor in zip(FUSED, divisors, strict=True):
        model.get_parameter(f"model.layers.{name}.weight").div_(divisor)
    for module in model.model.layers.modules():
        if activations and isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x: activations(x[0].float()).bfloat16())
    return served.Cached(model)


def test_a_wrong_scale_shows_under_the_noise_of_4_bit_activations(findings, tiny_model):
    def under_nvfp4(divisors):
        engine = with_shared_scales(tiny_model(), divisors, as_nvfp4)
        return findings(engine, activations="nvfp4", batch=[4])

    assert under_nvfp4([1, 1, 1]) == []
    [found] = under_nvfp4([1.07, 1.42, 1.38])
    assert found["location"]["layer"] in (1, 2) and ".mlp" in found["location"]["module"], found


def test_one_scale_for_two_fused_matrices_is_not_taken_for_rounding(findings, tiny_model):
    [found] = findings(with_shared_scales(tiny_model(), [1.15, 1.97, 1.87]), batch=[4])
    assert "layers.1.mlp.gate_proj" in found["location"]["summary"] and not found.get("declare")


def test_a_rounded_index_of_the_last_token(findings, tiny_model):
    [found] = findings(triggered.RoundedLastIndex(served.load(tiny_model())), batch=[32])
    assert found["cause"] == "last-logit-index" and "step 0 alone" in found["summary"], found


def test_a_key_is_not_blamed_where_the_same_prompts_are_clean_in_other_slots(findings, tiny_model):
    class Hasty(served.Cached):
        def extend(self, slot, tokens, **more):
            for layer in self.model.model.layers:
                layer.self_attn.scaling = self.model.config.attention_multiplier * (2 - slot % 2)
            return super().extend(slot, tokens, **more)

    [found] = findings(Hasty(served.load(tiny_model("granite"))), batch=[4])
    assert found["location"]["config"] is None, found
    assert found["location"]["module"] == "model.layers.*.self_attn"
