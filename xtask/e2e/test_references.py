"""transformers and other workers as the reference, on models that the candle reference lacks."""

import json
import shlex
import shutil
import sys

import families
import logitdiff as ld
import pytest
import torch
import transformers
from logitdiff.engine import Setup
from logitdiff.hf.loading import load
from logitdiff.hf.scoring import ScoringEngine
from safetensors import safe_open
from safetensors.torch import load_file, save_file

ONSET = 5
SERVES_TRANSFORMERS = """
import logitdiff, torch, transformers

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
logitdiff.serve(
    lambda setup: transformers.AutoModelForCausalLM.from_pretrained(
        setup.model_dir, dtype=DTYPES[DTYPE]
    )
)
"""


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, binary, tmp_path, cache_dir):
    monkeypatch.setenv("LOGITDIFF_BIN", str(binary))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_dir))
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    monkeypatch.chdir(tmp_path)


def engine(folder):
    """Batched and cached, with SDPA where there is one. The reference is none of these."""
    return load(Setup(str(folder), None, str(folder), 0, 0, "bf16", {}))


def plant(model):
    """From decode step ONSET on, slot 2 of 4 reads its embedding one element off."""
    steps = 0

    def mix(_module, _inputs, embedded):
        nonlocal steps
        steps = steps + 1 if embedded.shape[1] == 1 else 0
        if steps >= ONSET and len(embedded) == 4:
            embedded[2] = embedded[2].roll(1, -1)

    model.get_input_embeddings().register_forward_hook(mix)
    return model


def each_family():
    quick = ("deepseek_v3",)
    marks = {family: () if family in quick else pytest.mark.slow for family in families.FAMILIES}
    return [pytest.param(family, marks=marks) for family, marks in marks.items()]


@pytest.mark.parametrize("family", each_family())
def test_a_family_that_candle_lacks_passes_and_a_fault_is_placed(family, tiny_model, tmp_path):
    folder = families.write(family, tmp_path / "model", tiny_model())
    flags = {"batch": [3, 4], "steps": 16, "quiet": True, "layers": False}
    ld.run(plant(engine(folder)), model=folder, out="run", **flags)
    report = json.loads((tmp_path / "run" / "report.json").read_text())
    assert [batch["verdict"] for batch in report["batches"]] == ["pass", "fail"], report["findings"]
    assert report["reference"]["name"] == "transformers"
    assert "transformers" in report["reference"]["versions"]
    assert any("The reference is transformers" in note for note in report["notes"])
    assert any("shares with the reference" in gap for gap in report["not_checked"])

    rows = [row for finding in report["findings"] for row in finding["rows"]]
    assert {row["slot"] for row in rows} == {2}
    assert all(abs(row["step"] - ONSET) <= 1 for row in rows), rows


def test_goldens_and_layers_work_with_transformers(logitdiff, tiny_model):
    flags = ["--model", tiny_model(), "--batch", "4", "--steps", "8", "--goldens", "g", "--json"]
    fault = ["--backend", "sim", "--inject", "row-stride", "--reference", "transformers"]
    report = logitdiff("run", *flags, *fault, "--out", "run").expect(1).json
    assert {row["slot"] for row in report["findings"][0]["rows"]} == {1, 2, 3}
    assert report["findings"][0]["cause"] is None
    assert any("only the candle reference can replay" in gap for gap in report["not_checked"])
    assert "on transformers" in logitdiff("golden", "list", "--goldens", "g").stdout
    # The two references' goldens do not make each other stale.
    logitdiff("run", *flags, "--backend", "sim").expect(0)
    assert "were not kept" in logitdiff("judge", "run", "--reference", "candle").expect(2).stderr
    first = logitdiff("layers", "run", "--json").expect(0).json["first_bad"]
    assert (first["layer"], first["block"]) == (0, "attention")


@pytest.mark.slow
def test_any_worker_serves_unless_it_ignores_the_dtype(logitdiff, tiny_model, tmp_path):
    def judge(run, dtype):
        (tmp_path / "worker.py").write_text(SERVES_TRANSFORMERS.replace("[DTYPE]", f"[{dtype}]"))
        command = shlex.join([sys.executable, "worker.py"])
        return logitdiff("judge", run, "--reference-command", command, "--json", env=package)

    package = {"PYTHONPATH": ld.__path__[0].removesuffix("logitdiff")}
    flags = ["--backend", "sim", "--model", tiny_model(), "--batch", "4", "--steps", "8"]
    logitdiff("record", *flags, "--out", "good").expect(0)
    logitdiff("record", *flags, "--out", "bad", "--inject", "row-stride").expect(0)
    assert judge("good", "setup.dtype").expect(0).json["reference"]["name"] == "exec"
    judge("bad", "setup.dtype").expect(1)
    assert "the same logits in f32 and in bf16" in judge("good", "'f32'").expect(2).stdout


@pytest.mark.slow
def test_weights_that_transformers_would_make_up_are_refused(logitdiff, tiny_model, tmp_path):
    folder = families.write("olmo2", tmp_path / "model", tiny_model())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 3}))
    result = logitdiff("golden", "build", "--model", folder, "--goldens", "g").expect(2)
    assert "model.layers.2" in result.stderr


@pytest.mark.slow
def test_declared_sums_reach_the_transformers_twin(logitdiff, tiny_model):
    flags = ["--model", tiny_model(), "--batch", "4", "--steps", "16", "--backend", "sim", "--json"]
    numerics = ["--tp", "64", "--stochastic-rounding"]
    report = logitdiff("run", *flags, *numerics, "--reference", "transformers").expect(0).json
    assert 0.7 < report["batches"][0]["level"] < 1.3


@pytest.mark.slow
def test_an_adapter_is_applied_only_when_it_is_named(tiny_model, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(engine(tiny_model()), config)
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    model.save_pretrained(folder)
    flags = {"model": folder, "batch": [4], "steps": 8, "quiet": True, "layers": False}
    merged = model.merge_and_unload()
    assert ld.run(merged, **flags, adapter=folder).verdict == "pass"
    assert ld.run(merged, **flags, reference="transformers").verdict == "fail"


class Quiet:
    def heartbeat(self):
        pass


def scorer(folder, **options):
    return ScoringEngine(Setup(str(folder), None, str(folder), 0, 0, "f32", options), Quiet())


def score(scoring, rows, dtype="f32"):
    rows = [{"tokens": tokens, "prompt_length": length} for tokens, length in rows]
    query = {"dtype": dtype, "generate": 0, "hidden_states": False, "routers": False}
    return scoring.score({**query, "rows": rows})[0][0]


ROWS = [([*range(3, 73)], 66), ([*range(3, 40)], 30), ([9, 0, 7, 7], 2), ([*range(90, 150)], 55)]


def each_step_anew(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prefixes = [tokens[:end] for tokens, first in ROWS for end in range(first, len(tokens) + 1)]
    with torch.no_grad():
        return torch.stack([model(torch.tensor([it])).logits[0, -1] for it in prefixes])


@pytest.mark.parametrize("family", ["mistral", "phi3"])
def test_rows_scored_together_are_each_steps_own_pass(tiny_model, family):
    scoring = scorer(tiny_model(family))
    assert (score(scoring, ROWS) - each_step_anew(tiny_model(family))).abs().max() < 1e-3
    assert scoring.sound_counts


def test_a_model_that_mixes_up_a_batch_is_scored_a_row_at_a_time(tiny_model):
    scoring = scorer(tiny_model())
    scoring.sides["f32"].model.norm.register_forward_hook(lambda _, __, states: states.flip(0))
    assert (score(scoring, ROWS) - each_step_anew(tiny_model())).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["gemma3", "gpt2", "mixtral"])
def test_converting_a_layer_at_a_time_changes_no_bit(tiny_model, tmp_path, monkeypatch, family):
    folder = shutil.copytree(tiny_model(family), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    # Published checkpoints keep some small tensors in f32.
    tensors |= {name: it.float() * 1.001 for name, it in tensors.items() if "norm" in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    whole = scorer(folder)
    monkeypatch.setattr("logitdiff.hf.memory.CONVERTED_SHARE", 0)
    by_layer = scorer(folder)
    for dtype in ("f32", "bf16", "f16"):
        assert torch.equal(score(by_layer, ROWS, dtype), score(whole, ROWS, dtype)), dtype
    assert (len(whole.sides.converting), len(by_layer.sides.converting)) == (0, 2)


def test_too_little_memory_is_refused_before_the_device_runs(logitdiff, tiny_model, tmp_path):
    flags = ["--backend", "sim", "--model", tiny_model(), "--reference", "transformers"]
    refused = logitdiff("run", *flags, "--max-memory", "300MB", "--out", "run").expect(2)
    assert "raise --max-memory" in refused.stderr and not (tmp_path / "run").exists()


def test_both_references_see_the_same_near_ties_and_a_wrong_slot_among_them(
    logitdiff, tiny_model, tmp_path
):
    flags = ["--backend", "sim", "--model", tiny_model("mixtral"), "--batch", 4, "--steps", 16]
    margins = []
    for reference in ["candle", "transformers"]:
        own = [*flags, "--reference", reference, "--reference-python", sys.executable]
        logitdiff("run", *own, "--out", tmp_path / reference).expect(0)
        with safe_open(next((tmp_path / reference).glob("stats/*-forced*")), "numpy") as file:
            rows = json.loads(bytes(file.get_tensor("json")))["rows"]
        margins.append([step["near_tie"]["margin"] for row in rows for step in row["steps"]])
        logitdiff("run", *own, "--inject", "row-stride:slot=3", "--search-budget", 0).expect(1)
    # Mixtral's routers choose among probabilities, which hide the logits' mean.
    assert margins[0] == pytest.approx(margins[1], rel=0.5, abs=0.01)


def test_a_slot_of_a_hybrid_mixture_that_is_fed_wrong_tokens_fails(tiny_model, tmp_path):
    folder = families.write("qwen3_next", tmp_path / "model", tiny_model())
    model = engine(folder)

    def other_tokens(_, inputs):
        [ids] = inputs
        if ids.shape == (4, 1):
            return torch.cat([ids[:3], (ids[3:] + 7) % 500])

    model.get_input_embeddings().register_forward_pre_hook(other_tokens)
    ld.run(model, model=folder, batch=[4], steps=16, quiet=True, layers=False, out="run")
    report = json.loads((tmp_path / "run" / "report.json").read_text())
    assert {row["slot"] for it in report["findings"] for row in it["rows"]} == {3}
