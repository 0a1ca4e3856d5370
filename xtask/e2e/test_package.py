"""`logitdiff.check` and `logitdiff.run`, called as a user's own program calls them."""

import os
import shlex
import sys
import threading

import example
import logitdiff as ld
import ml_dtypes
import numpy as np
import pytest
import tools
import torch
import transformers

SMALL = {"batch": [1, 4], "steps": 8}
PROMPTS = [[5, 80, 97, 110, 116, 115], [84, 104, 101, 40], [73, 110, 49, 56, 49, 53, 97]]


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, binary, tmp_path, cache_dir):
    monkeypatch.setenv("LOGITDIFF_BIN", str(binary))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_dir))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(tiny_model):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.bfloat16)


class Plain:
    """An engine that does not inherit from ours."""

    extend = example.Engine.extend
    prefill = example.Engine.prefill
    decode = example.Engine.decode
    release = example.Engine.release

    def __init__(self, model):
        self.model, self.caches = model, {}


@pytest.fixture
def generated(model):
    """What `check` takes, by name."""
    ids = torch.tensor([[0] * (7 - len(prompt)) + prompt for prompt in PROMPTS])
    keep = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    out = model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=12, **keep)
    logits = torch.stack(out.logits, dim=1).bfloat16()
    return {"input_ids": PROMPTS, "tokens": out.sequences[:, 7:], "logits": logits, "model": model}


@pytest.mark.parametrize(
    "convert",
    [
        lambda logits: logits.requires_grad_(),
        lambda logits: logits.float().numpy().astype(ml_dtypes.bfloat16),
        lambda logits: np.asfortranarray(logits.double().numpy()),
        lambda logits: logits.float().numpy().astype(">f4"),
        lambda logits: logits.unbind(1),
        lambda logits: logits.transpose(0, 1),
        lambda logits: [list(row) for row in logits],
        lambda logits: logits.tolist(),
    ],
)
def test_check_judges_every_kind_of_tensor_alike(generated, convert):
    expected = ld.check(**generated).data["batches"]
    report = ld.check(**{**generated, "logits": convert(generated["logits"])})
    assert report and report.findings == [] and report.data["batches"] == expected
    assert report.data["precision"]["dtype"] == "bf16"
    assert not list(report.folder.glob("*.safetensors"))


def test_check_takes_short_rows_square_tuples_and_tokens_alone(generated):
    def steps(tokens, logits):
        report = ld.check(PROMPTS, tokens, logits, model=generated["model"], dtype=torch.bfloat16)
        return report.verdict, report.data["batches"][0]["steps"]

    tokens, logits = generated["tokens"], generated["logits"]
    cut = [[row[:n] for row, n in zip(rows, [12, 5, 9], strict=True)] for rows in (tokens, logits)]
    # These rows end early without a stop token.
    assert steps(*cut) == ("inconclusive", 26)
    assert steps(tokens[:, :3], logits[:, :3].unbind(1)) == ("pass", 9)
    assert steps(tokens.numpy(), None) == ("pass", 36)


def test_check_finds_the_row_and_step_and_keeps_the_tensors(generated):
    late = generated["logits"][1, 6:]
    best = late.amax(1, keepdim=True)
    late -= (best - late) * torch.rand(late.shape, generator=torch.manual_seed(0))
    report = ld.check(**generated)
    assert report.verdict == "fail" and not report
    assert [(row.slot, row.step) for row in report.findings[0].rows] == [(1, 6)]
    with pytest.raises(AssertionError, match="FAIL") as raised:
        report.assert_ok()
    assert isinstance(raised.value, ld.Mismatch) and raised.value.report is report
    assert (report.folder / "checked.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda given: {"logits": given["logits"][..., :100]}, "vocabulary"),
        (lambda given: {"logits": "logits"}, "not an array"),
        (lambda given: {"logits": [given["logits"][0], given["logits"][1, :, :9]]}, "mixes"),
        (lambda given: {"tokens": given["logits"]}, "tokens is not rows of integers"),
        (lambda given: {"input_ids": ["Hello"]}, "input_ids is not rows of integers"),
        (lambda given: {"input_ids": []}, "empty"),
        (lambda given: {"model": "./absent"}, "absent"),
        (lambda given: {"top_q": 3}, "top_q="),
        (lambda given: {"dtype": torch.int8}, "int8"),
    ],
)
def test_bad_input_raises_its_own_error_and_leaves_no_run(generated, tmp_path, change, shown):
    with pytest.raises(ld.InputError, match=shown):
        ld.check(**{**generated, **change(generated)})
    assert not list(tmp_path.glob("logitdiff-runs/*"))


def test_a_transformers_model_runs_as_it_is_and_is_left_as_it_was(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("gpt2")).train()
    assert model.transformer.drop.p > 0
    report = ld.run(model, **SMALL)
    report.assert_ok()
    assert report.data["precision"]["dtype"] == ld.arrays.dtype_name(model.dtype)
    assert report.data["backend"]["versions"]["torch"] == torch.__version__
    assert all(module.training and not module._forward_hooks for module in model.modules())


def test_an_engine_is_made_once_and_driven_on_this_thread(model, tiny_model):
    seen = {"made": 0, "batches": [], "threads": set()}

    class Watched(Plain):
        def __init__(self, setup):
            super().__init__(model)
            seen["made"] += 1

        def prepare(self, shape):
            assert not self.caches
            seen["batches"].append(shape.batch)

        def describe(self):
            return ld.Description(versions={"mine": "2.1"})

        def decode(self, rows):
            seen["threads"].add(threading.current_thread())
            assert all(row.position == self.caches[row.slot].get_seq_length() for row in rows)
            return torch.stack(super().decode(rows))

    report = ld.run(Watched, model=tiny_model(), prompts=[torch.tensor([5, 6, 7]), "Hi"], **SMALL)
    assert report and report.data["backend"]["versions"] == {"mine": "2.1"}
    assert seen == {"made": 1, "batches": [1, 4], "threads": {threading.current_thread()}}


def test_a_fault_in_an_engine_is_found_in_its_slot(model, tiny_model):
    class SkipsSlotTwo(Plain):
        def decode(self, rows):
            return [self.extend(row.slot, [row.token] * (1 + (row.slot == 2))) for row in rows]

    report = ld.run(SkipsSlotTwo(model), model=tiny_model(), **SMALL)
    (finding,) = report.findings
    assert {(row.batch, row.slot) for row in finding.rows} == {(4, 2)} and finding.level > 10
    assert report.data["backend"]["facts"]["in_process"] == "SkipsSlotTwo"


def test_a_folder_can_be_given_twice(generated, model):
    for _ in range(2):
        ld.check(**generated, out="checked").assert_ok()
        ld.run(model, prompts=PROMPTS, batch=[2], steps=4, out="ran").assert_ok()


def test_a_broken_engine_raises_with_its_traceback_and_is_left_empty(model, tiny_model):
    class Overflows(Plain):
        def decode(self, rows):
            if len(rows) == 4:
                raise IndexError("tile 4 of 3")
            return super().decode(rows)

    engine = Overflows(model)
    with pytest.raises(ld.EngineError, match="tile 4 of 3") as raised:
        ld.run(engine, model=tiny_model(), batch=[4, 1], steps=8)
    cause, report = raised.value.__cause__, raised.value.report
    assert isinstance(cause, IndexError) and cause.__traceback__ is not None
    assert {batch["batch"]: batch["verdict"] for batch in report.data["batches"]} == {
        4: "error",
        1: "pass",
    }
    assert "in decode" in report.errors[0]["log_tail"] and engine.caches == {}


@pytest.mark.parametrize(
    ("spoil", "shown"),
    [
        (lambda rows: [torch.stack([row, row]) for row in rows], "last position alone"),
        (lambda rows: None, "returned 0"),
        (lambda rows: [int(row.argmax()) for row in rows], r"Output\(token"),
        (lambda rows: [row[:9] for row in rows], "9 logits"),
    ],
)
def test_misshapen_outputs_are_errors_not_findings(model, tiny_model, spoil, shown):
    engine = Plain(model)
    engine.prefill = lambda rows: spoil(Plain.prefill(engine, rows))
    with pytest.raises(ld.EngineError, match=shown):
        ld.run(engine, model=tiny_model(), batch=[1], steps=4)


def test_what_is_no_engine_or_names_no_model_is_refused(model):
    with pytest.raises(ld.InputError, match="no prefill"):
        ld.run(model.lm_head, model=model.name_or_path)
    with pytest.raises(ld.InputError, match="model="):
        ld.run(Plain(model))


def test_too_little_compared_is_neither_true_nor_a_mismatch(model, tiny_model, tmp_path):
    (tmp_path / "forced.toml").write_text(tools.FORCED_ONLY)
    engine = Plain(model)
    engine.capabilities = lambda: ld.Capabilities(forcing=False)
    report = ld.run(engine, "forced.toml", model=tiny_model())
    assert report.verdict == "inconclusive" and not report
    with pytest.raises(ld.Inconclusive, match="forced") as raised:
        report.assert_ok()
    assert not isinstance(raised.value, AssertionError)


def test_an_interrupt_stops_the_command_and_leaks_nothing(model, tiny_model, tmp_path):
    def interrupt(rows):
        raise KeyboardInterrupt

    engine = Plain(model)
    engine.decode = interrupt
    before = os.listdir("/proc/self/fd")
    with pytest.raises(KeyboardInterrupt):
        ld.run(engine, model=tiny_model(), **SMALL)
    assert os.listdir("/proc/self/fd") == before and engine.caches == {}
    assert not list(tmp_path.rglob(".partial-*"))


def test_serve_makes_a_loaded_object_a_worker(logitdiff, tiny_model, tmp_path):
    (tmp_path / "worker.py").write_text(
        "import logitdiff, transformers\n"
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(tiny_model())!r})\n"
        "print('loaded')\n"
        "logitdiff.serve(model)\n"
    )
    command = shlex.join(["env", f"PYTHONPATH={tools.PACKAGE}", sys.executable, "worker.py"])
    flags = ["--model", tiny_model(), "--batch", "4", "--steps", "8"]
    logitdiff("run", "--backend", "exec", "--command", command, *flags).expect(0)
