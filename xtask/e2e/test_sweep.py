"""The sweep, the sampler's tests and the causes, against engines that share no code with ours."""

import dataclasses
import itertools
import json
import random
import shutil

import logitdiff as ld
import pytest
import served

SAMPLER_FLAWS = ["rng-shared", "rng-reseeded", "rng-stuck"]
IGNORED = ["temperature-ignored", "top-k-ignored", "top-p-ignored"]
WINDOW = 300


@pytest.fixture
def run(binary, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("LOGITDIFF_BIN", str(binary))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_dir))

    def run(engine, scenario, **flags):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        model = engine.model.name_or_path
        return ld.run(engine, scenario, model=model, out=tmp_path / "run", quiet=True, **flags).data

    return run


def causes(report):
    return [finding["cause"] for finding in report["findings"]]


@pytest.mark.parametrize("forcing", [True, False])
def test_a_fault_at_one_edge_in_one_slot_is_found_there(run, tiny_model, forcing):
    engine = served.Remembering(served.load(tiny_model()))
    engine.can = dataclasses.replace(engine.can, forcing=forcing)
    engine.trigger = served.Trigger(32, "across", batch=3, slot=2)
    report = run(engine, "sweep", batch=[3], seq_len=48, steps=4, search_budget=0)
    rows = [row for finding in report["findings"] for row in finding["rows"]]
    assert {(row["slot"], row["position"]) for row in rows} == {(2, 33)}
    assert len({row["prompt"] for row in rows}) > 1


def test_edges_that_an_engine_states_once_loaded_are_swept(run, tiny_model):
    class Chunked(served.Remembering):
        def describe(self):
            return ld.Description(facts={"chunk_size": "21"})

    engine = Chunked(served.load(tiny_model()))
    engine.trigger = served.Trigger(21, "over", batch=1)
    assert run(engine, "sweep", batch=[1], seq_len=48, search_budget=0)["verdict"] == "fail"


def test_repeats_tell_a_flaky_fault_and_a_device_that_is_not_deterministic(run, tiny_model):
    class Jittery(served.Remembering):
        def output(self, slot):
            output = super().output(slot)
            return dataclasses.replace(output, logits=output.logits * random.uniform(1, 1.0001))

    engine, turns = Jittery(served.load(tiny_model())), itertools.count()
    engine.trigger = lambda at: at.slot == 1 and at.length == at.prompt and next(turns) % 2
    report = run(engine, "sweep", batch=[2], seq_len=48, search_budget=0)
    assert report["findings"][0]["flaky"] is True
    assert report["repeatability"] == {"deterministic": False, "batch_invariant": None}


@pytest.mark.slow
def test_the_default_sweep_catches_faults_that_need_an_edge(run, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "sliding_window": WINDOW}))
    engine, rng = served.Remembering(served.load(folder)), random.Random(0)
    assert [run(engine, "sweep", seed=seed)["verdict"] for seed in range(20)] == ["pass"] * 20
    caught = {"sweep": 0, "nightly": 0}
    for _ in range(50):
        engine.trigger = served.Trigger.draw(rng, [WINDOW, *(2**n for n in range(4, 11))])
        for scenario in caught:
            verdict = run(engine, scenario, search_budget=0)["verdict"]
            caught[scenario] += verdict == "fail"
            print(scenario, verdict, engine.trigger)
    print(caught)
    assert caught["sweep"] >= 45


@pytest.mark.parametrize(
    ("flaw", "seeds"),
    [
        ("rng-shared", 1),
        *(pytest.param(flaw, 20, marks=pytest.mark.slow) for flaw in ["sound", *SAMPLER_FLAWS]),
    ],
)
def test_broken_randomness_fails_nightly(run, tiny_model, flaw, seeds):
    engine = served.Remembering(served.load(tiny_model()))
    engine.draw = served.Draws(flaw)
    found = [causes(run(engine, "nightly", batch=[4], seed=seed)) for seed in range(seeds)]
    print(flaw, found)
    assert found.count([] if flaw == "sound" else [flaw]) >= 0.95 * seeds


@pytest.mark.slow
@pytest.mark.parametrize("flaw", IGNORED)
def test_an_ignored_setting_is_named(run, tiny_model, flaw):
    engine = served.Remembering(served.load(tiny_model()))
    engine.draw = served.Draws(flaw)
    assert causes(run(engine, "nightly", batch=[4])) == [flaw]


@pytest.mark.parametrize(
    ("engine", "family", "config", "cause"),
    [
        (served.WindowIgnoredInPrefill, "mistral", {}, "window"),
        (served.PadOverLastKey, "llama", {}, "pad-write"),
        (served.StaleInLaterLayers, "llama", {}, "stale-slot"),
        (served.RepeatedAfterPreemption, "llama", {}, "preemption"),
        (served.DraftKept, "llama", {}, "draft-rollback"),
        (served.ChunksAlone, "llama", {}, "chunked-prefill"),
        (served.PositionInOneLayer, "llama", {}, "decode-position"),
        (served.Cached, "qwen3_moe", {"norm_topk_prob": False}, "router-weights"),
    ],
)
def test_a_servers_fault_is_named(run, tiny_model, engine, family, config, cause):
    report = run(engine(served.load(tiny_model(family), **config)), "quick", batch=[4], steps=10)
    assert causes(report) == [cause], [finding["evidence"] for finding in report["findings"]]
