"""`nightly` and `sweep` meet each trigger, and a finding's region names it."""

import json
import shutil

import logitdiff as ld
import pytest
import served
import triggered

PAD = 2
SCENARIOS = ["nightly", pytest.param("sweep", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("padded") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "pad_token_id": PAD}))
    return served.load(folder)


@pytest.fixture
def regions(binary, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("LOGITDIFF_BIN", str(binary))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_dir))

    def run(engine, scenario, **flags):
        lengths = {"seq_len": 96} if scenario == "sweep" else {}
        flags = {"batch": [1], "search_budget": 0, "quiet": True, **lengths, **flags}
        report = ld.run(engine, scenario, model=engine.model.name_or_path, out=tmp_path, **flags)
        run.findings = report.data["findings"]
        return [finding["region"] for finding in report.data["findings"]]

    return run


def holds(term, value):
    is_within = term.get("from", value) <= value <= term.get("to", value)
    return is_within and value in term.get("in", [value])


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_sound_prompt_cache_passes(regions, model, scenario):
    assert regions(triggered.Resuming(model), scenario) == []


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("forcing", [True, False])
def test_a_second_turn(regions, model, scenario, forcing):
    engine = triggered.SecondTurnLosesAKey(model)
    engine.capabilities = lambda: ld.Capabilities(forcing=forcing)
    [region] = regions(engine, scenario)
    assert holds(region["turn"], 2) and not holds(region["turn"], 1)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_prompt_that_shares_part_of_an_earlier_one(regions, model, scenario):
    region = regions(triggered.CutInFirstLayerOnly(model), scenario)[0]
    assert holds(region["shared_prefix"], 20) and not holds(region["shared_prefix"], 0)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("token", [0, PAD])
def test_end_of_text_or_the_pad_id_in_a_prompt(regions, model, scenario, token):
    [region] = regions(triggered.TakenForPadding(model, token), scenario)
    assert holds(region["special_tokens"], 1) and not holds(region["special_tokens"], 0)


def test_no_kind_is_suspected_of_a_fault_that_needs_a_special_token(regions, model):
    regions(triggered.TakenForPadding(model, 0), "nightly", search_budget=1_000_000)
    assert [(it["cause"], it["suspected"]) for it in regions.findings] == [(None, None)]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    "width", [6, *(pytest.param(it, marks=pytest.mark.slow) for it in (2, 3, 4, 5, 7, 8, 9))]
)
def test_a_prompt_as_wide_as_a_step_with_drafts(regions, model, scenario, width):
    [region] = regions(triggered.TakenForDecoding(model, width), scenario)
    assert [it for it in range(1, 11) if holds(region["prompt_length"], it)] == [width]


def test_a_last_chunk_as_wide_as_a_step_with_drafts(regions, model):
    [region] = regions(triggered.TakenForDecoding(model, 6, chunk=40), "sweep")
    assert [it for it in range(41, 50) if holds(region["prompt_length"], it)] == [46]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_batch_as_large_as_the_number_of_kv_heads(regions, logitdiff, model, tmp_path, scenario):
    # --batch would replace the added size too.
    text = logitdiff("scenarios", scenario).stdout.replace("[1, 4, 32]", "[1, 3]")
    (tmp_path / "own.toml").write_text(text + "\n[backend]\nseq_len = 96")
    [region] = regions(triggered.BroadcastOverHeads(model), tmp_path / "own.toml", batch=None)
    assert region["batch"] == {"in": [2]}
