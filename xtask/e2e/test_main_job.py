"""The README's main job, on the real default model."""

import os
import shutil

import pytest

SIM = ["run", "--backend", "sim", "--json"]


def flagged(result):
    (finding,) = result.expect(1).json["findings"]
    return finding["cause"], finding["rows"]


def test_a_healthy_simulator_passes(logitdiff):
    report = logitdiff(*SIM).expect(0).json
    assert [batch["batch"] for batch in report["batches"]] == [1, 4, 32]


@pytest.mark.slow
def test_row_stride_hits_the_slots_above_zero(logitdiff):
    cause, rows = flagged(logitdiff(*SIM, "--inject", "row-stride"))
    expected = {(batch, slot, 1) for batch in (4, 32) for slot in range(1, batch)}
    assert (cause, {(r["batch"], r["slot"], r["step"]) for r in rows}) == ("row-stride", expected)


@pytest.mark.slow
def test_index_wrap_hits_only_batch_32(logitdiff):
    cause, rows = flagged(logitdiff(*SIM, "--inject", "index-wrap"))
    assert (cause, {row["batch"] for row in rows}) == ("index-wrap", {32})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "field", "onset"),
    [("pad-leak", "step", 1), ("decode-position", "step", 1), ("tile-edge", "position", 33)],
)
def test_a_fault_is_named_and_placed(logitdiff, fault, field, onset):
    cause, rows = flagged(logitdiff(*SIM, "--batch", "4", "--inject", fault))
    assert cause == fault and all(abs(row[field] - onset) <= 1 for row in rows)


def test_a_model_that_cannot_be_loaded_is_bad_input(logitdiff, tiny_model, tmp_path):
    os.truncate(shutil.copytree(tiny_model(), tmp_path / "cut") / "model.safetensors", 100_000)
    offline = {"HF_HUB_OFFLINE": "1"}
    for model, cause in [("cut", "cut short"), ("nobody/no-such-model", "no-such-model")]:
        error = logitdiff(*SIM, "--model", model, env=offline).expect(2).stderr
        assert cause in error and "help:" in error
