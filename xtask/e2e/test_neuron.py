"""The neuron backend on a CPU: optimum-neuron's real model code, and stand-ins for the rest."""

import json
import shutil

import neuron_stacks as stacks
import pytest

SLOW = pytest.mark.slow
# Prompts of one and two tokens, one that fills a bucket, idle slots, and slots that change hands.
AWKWARD = """
steps = 8
prompts = [
    { ids = [7] },
    { ids = [8, 9] },
    { text = "The tide was going out", length = 16 },
    { text = "Plants need sunlight because", length = 5 },
    { text = "Dear neighbours", length = 23 },
]
workloads = [
    { name = "ragged" },
    { name = "partial", schedule = "partial", min_batch = 2 },
    { name = "staggered", schedule = "staggered", min_batch = 2 },
]
[backend]
"""


@pytest.fixture
def run(logitdiff, tiny_model, tmp_path):
    """Runs `AWKWARD`, or the scenario that `flags` start with. Nothing is compiled beforehand."""
    logitdiff.cache = tmp_path / "cache"

    def run(stack, flags, family="llama", backend="", **faults):
        (tmp_path / "awkward.toml").write_text(AWKWARD + backend)
        words = flags.split()
        scenario = ["awkward.toml"] if words[0].startswith("-") else []
        fixed = ["--backend", "neuron", "--python", stack.python, "--out", "run", "--json"]
        model = ["--model", tiny_model(family)] if family else []
        env = stack.env | {f"STAND_IN_{name.upper()}": value for name, value in faults.items()}
        # On a tiny model, more threads only wait for each other.
        env["OMP_NUM_THREADS"] = 1
        return logitdiff("run", *scenario, *words, *fixed, *model, env=env)

    return run


def flagged(result):
    rows = (row for finding in result.expect(1).json["findings"] for row in finding["rows"])
    return {(row["batch"], row["slot"]) for row in rows}


def passes_on_logits(result):
    report = result.expect(0).json
    assert all(batch["level"] > 0 for batch in report["batches"])
    return report


def log(folder, batch):
    return (folder / "run" / "logs" / f"neuron-batch-{batch}.log").read_text()


def test_optimum_neurons_model_code_passes_and_a_planted_fault_fails_in_its_rows(run):
    stack = stacks.optimum_neuron()
    report = passes_on_logits(run(stack, "--batch 1,4,32"))
    assert [batch["batch"] for batch in report["batches"]] == [1, 4, 32]
    [sampler, _, length] = report["not_checked"]
    assert "--device-sampler" in sampler and "--seq-len" in length
    assert report["backend"]["versions"]["optimum-neuron"] == "0.4.5"
    assert report["backend"]["versions"]["neuron-sdk"] == "2.26.1"
    assert report["backend"]["facts"]["tp"] == "2"

    assert flagged(run(stack, "--batch 32", bad_slots="2,31")) == {(32, 2), (32, 31)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", "--dtype f32 --batching static"),
        ("llama", "--dtype f16 --tp 1"),
        ("llama", "--device-sampler --temperature 0.8 --top-k 20"),
        ("llama", "--device-sampler --top-k 20 --top-p 0.6"),
        ("granite", "--dtype f32"),
    ],
)
def test_optimum_neuron_passes_with_other_settings(run, tmp_path, family, flags):
    backend = 'buckets = [32]\ncompiler_flags = "--ours"'
    passes_on_logits(run(stacks.optimum_neuron(), f"--batch 4 {flags}", family, backend))
    assert "--target trn1 --ours" in log(tmp_path, 4)


@pytest.mark.slow
def test_the_scenario_of_issue_94_runs_at_its_full_length_on_todays_optimum_neuron(run):
    passes_on_logits(run(stacks.optimum_neuron(), "tnx-94 --batch 4 --steps 8"))


@pytest.mark.parametrize(
    ("stack", "family", "flags"),
    [
        (stacks.nxdi, "llama", "--batch 4"),
        pytest.param(stacks.nxdi, "llama", "--batch 4 --batching static --dtype f32", marks=SLOW),
        pytest.param(
            stacks.nxdi,
            "llama",
            "--batch 4 --device-sampler --temperature 0.8 --top-k 20",
            marks=SLOW,
        ),
        (stacks.transformers_neuronx, "llama", "--batch 4"),
        (stacks.transformers_neuronx, "llama", "--batch 4 --batching static --dtype f16"),
        (stacks.transformers_neuronx, "gpt2", "--batch 4 --dtype f32"),
        (stacks.optimum_legacy, "llama", "--batch 4"),
        pytest.param(stacks.optimum_legacy, "llama", "--batch 1", marks=SLOW),
        pytest.param(stacks.optimum_legacy, "gpt2", "--batch 1,4", marks=SLOW),
        pytest.param(stacks.nxdi, "llama", "--batch 1,32", marks=SLOW),
        pytest.param(stacks.transformers_neuronx, "llama", "--batch 1,32", marks=SLOW),
    ],
)
def test_an_adapter_avoids_its_stacks_traps(run, tmp_path, stack, family, flags):
    backend = 'buckets = [16, 24]\ncompiler_flags = "--ours"'
    report = passes_on_logits(run(stack(), flags, family, backend))
    assert "--ours" in log(tmp_path, report["batches"][-1]["batch"])


@pytest.mark.parametrize("family", ["gemma3", pytest.param("mistral", marks=SLOW)])
def test_nxdi_loads_a_model_whose_window_is_longer_than_its_rows(run, tiny_model, tmp_path, family):
    model = shutil.copytree(tiny_model(family), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"sliding_window": 256}))
    report = passes_on_logits(run(stacks.nxdi(), f"--batch 2 --model {model}", family=None))
    assert report["backend"]["facts"]["seq_len"] == "256"


def test_two_cores_of_a_device_with_four_can_be_claimed(run):
    passes_on_logits(run(stacks.nxdi(), "--batch 1 --tp 2", cores=4))


@pytest.mark.parametrize(
    "flags",
    ["", *(pytest.param(flags, marks=SLOW) for flags in ["--batching static", "--device-sampler"])],
)
def test_optimum_neuron_prefills_a_long_model_in_chunks_as_it_does_by_default(run, tmp_path, flags):
    prompts = '[{ text = "The tide was going out", length = 1030 }, { ids = [7] }]'
    (tmp_path / "long.toml").write_text(f"steps = 6\nprompts = {prompts}")
    result = run(stacks.optimum_chunked(), f"long.toml --batch 2 {flags}")
    assert passes_on_logits(result)["backend"]["facts"]["chunk_size"] == "1024"


@pytest.mark.slow
def test_a_fault_between_chunks_shows_in_the_prompts_that_have_several(run):
    backend = "stack_options = { prefill_chunk_size = 16 }"
    result = run(stacks.optimum_chunked(), "--batch 1", backend=backend, bad_chunks=1).expect(1)
    rows = [row for finding in result.json["findings"] for row in finding["rows"]]
    assert {(row["step"], row["position"]) for row in rows} == {(0, 23)}


@pytest.mark.slow
@pytest.mark.parametrize("stack", [stacks.nxdi, stacks.transformers_neuronx])
def test_a_bad_slot_is_the_one_reported(run, stack):
    assert flagged(run(stack(), "--batch 4", bad_slots="2")) == {(4, 2)}


@pytest.mark.slow
def test_the_scenario_of_issue_94_finds_rows_1_to_3(run):
    result = run(stacks.optimum_legacy(), "tnx-94 --batch 4 --steps 12", bad_slots="1,2,3")
    assert flagged(result) == {(4, 1), (4, 2), (4, 3)}
    assert result.json["backend"]["facts"]["seq_len"] == "4096"


def test_a_compile_failure_like_issue_13_exits_3_with_the_compilers_message(run, tmp_path):
    result = run(stacks.transformers_neuronx(), "tnx-13", "gpt2", uncompilable=1).expect(3)
    [error] = result.json["errors"]
    assert (error["batch"], error["kind"]) == (1, "compile")
    assert error["message"].startswith("neuronx-cc: Walrus driver failed to complete")
    assert "CalledProcessError" in error["log_tail"]
    assert "An Internal Compiler Error" in (tmp_path / "run" / error["log"]).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.4.60", "0.11.351"])
def test_the_scenario_of_issue_13_passes_where_it_compiles(run, version):
    passes_on_logits(run(stacks.transformers_neuronx(version), "tnx-13", "gpt2"))


def test_a_compile_failure_spares_other_batch_sizes_and_only_the_same_sdk_reuses_them(run):
    report = run(stacks.nxdi(), "--batch 2,1", uncompilable=2).expect(3).json
    assert [error["batch"] for error in report["errors"]] == [2]
    assert {batch["batch"]: batch["verdict"] for batch in report["batches"]}[1] == "pass"

    # The scenario's lengths are the same, and a compiler that runs now fails.
    assert "Reusing" in run(stacks.nxdi(), "--batch 1", uncompilable=1).expect(0).stderr
    run(stacks.nxdi(compiler="2.22.12471.0"), "--batch 1", uncompilable=1).expect(3)


@pytest.mark.slow
def test_a_users_artifact_sets_the_shapes_and_without_logits_its_tokens_are_judged(run, tmp_path):
    run(stacks.nxdi(), "--batch 2 --dtype f16 --device-sampler").expect(0)
    [artifact] = (tmp_path / "cache").glob("logitdiff/neuron/nxdi-*")
    saved = json.loads((artifact / "neuron_config.json").read_text())
    saved["neuron_config"]["output_logits"] = False
    (artifact / "neuron_config.json").write_text(json.dumps(saved))

    result = run(stacks.nxdi(), f"--compiled {artifact}", family=None).expect(0)
    assert [(batch["batch"], batch["level"]) for batch in result.json["batches"]] == [(2, None)]
    assert result.json["precision"]["dtype"] == "f16"
    assert "does not record which compiler" in result.stderr

    refusal = run(stacks.nxdi(), f"--compiled {artifact} --dtype bf16").expect(2)
    assert "compiled for f16" in refusal.stderr


@pytest.mark.slow
def test_a_quantised_artifact_is_judged_as_it_rounds(run, tmp_path):
    backend = "stack_options = { quantized = true, kv_quant_config = { direct_cast = true } }"
    built = passes_on_logits(run(stacks.nxdi(), "--batch 2", backend=backend))
    [artifact] = (tmp_path / "cache").glob("logitdiff/neuron/nxdi-*")
    report = passes_on_logits(run(stacks.nxdi(), f"--compiled {artifact}"))
    numerics = report["numerics"]
    assert numerics == built["numerics"]
    assert (numerics["weights"], numerics["cache"]) == ("int8:tensor", "fp8-240:none")
    assert 0.7 < report["batches"][0]["level"] < 1.3


@pytest.mark.slow
@pytest.mark.parametrize("stack", [stacks.optimum_legacy, stacks.optimum_neuron])
def test_an_optimum_neuron_artifact_names_its_compiler(run, tmp_path, stack):
    run(stack(), "--batch 2").expect(0)
    [artifact] = (tmp_path / "cache").glob("logitdiff/neuron/optimum-*")
    report = passes_on_logits(run(stack(), f"--compiled {artifact}", uncompilable=2))
    compiler = report["backend"]["versions"]["neuronx-cc"]
    assert report["backend"]["facts"]["compiled_by"] == f"neuronx-cc {compiler}"


@pytest.mark.slow
def test_conformance_checks_the_backend_that_was_asked_for(logitdiff, tiny_model):
    python, env = stacks.nxdi()
    flags = ["--backend", "neuron", "--python", python, "--model", tiny_model(), "--json"]
    assert logitdiff("conformance", *flags, env=env).expect(0).json["backend"]["name"] == "neuron"


def test_busy_cores_are_found_before_compiling(run):
    [error] = run(stacks.nxdi(), "--batch 1", holder=77, uncompilable=1).expect(3).json["errors"]
    assert "process 77" in error["message"]


@pytest.mark.slow
def test_a_misspelt_stack_option_is_not_ignored(run):
    result = run(stacks.nxdi(), "--batch 1", backend="stack_options = { fused_qvk = true }")
    assert "fused_qvk" in result.expect(3).json["errors"][0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("stack", [stacks.nxdi, stacks.optimum_neuron])
def test_a_stack_option_cannot_change_what_is_judged(run, stack):
    result = run(stack(), "--batch 1 --tp 2", backend="stack_options = { tp_degree = 1 }")
    assert "would compile with tp_degree 1" in result.expect(3).json["errors"][0]["message"]


@pytest.mark.parametrize("installed", [{}, {"optimum-neuron": "0.4.5", "neuronx-cc": "1.0.post1"}])
def test_with_no_sdk_it_says_how_to_install_one_before_looking_for_the_model(logitdiff, installed):
    env = {"PYTHONPATH": stacks.seemingly_installed(installed)}
    result = logitdiff("run", "--backend", "neuron", "--model", "./absent", env=env).expect(3)
    assert "pip install --extra-index-url" in result.stdout + result.stderr


def test_doctor_names_the_sdk_and_what_can_run(logitdiff):
    python, env = stacks.optimum_legacy()
    found = logitdiff("doctor", "--python", python, "--json", env=env).expect(0).json
    assert (found["sdk"], found["usable_cores"]) == ("2.19.0", 2)
    ready = {stack["name"] for stack in found["stacks"] if stack["ready"]}
    assert ready == {"optimum-neuron", "transformers-neuronx"}


# Our adapter, and not the stand-in, feeds slot 0 the wrong token.
MISSTEP = """
import sys

def plant(event, arguments):
    session = sys.modules.get("logitdiff.neuron.session")
    if event == "import" and hasattr(session, "NeuronEngine") and not hasattr(session, "planted"):
        session.planted = decode = session.NeuronEngine.decode
        session.NeuronEngine.decode = lambda self, rows: decode(
            self, [session.replace(row, token=row.token + (row.slot == 0)) for row in rows]
        )

sys.addaudithook(plant)
"""


@pytest.mark.parametrize(
    ("stack", "flags"),
    [
        (stacks.nxdi, "--batch 4"),
        pytest.param(stacks.optimum_neuron, "--batch 4", marks=SLOW),
        pytest.param(stacks.optimum_chunked, "--batch 1 --seq-len 2048", marks=SLOW),
        pytest.param(stacks.optimum_legacy, "--batch 4", marks=SLOW),
        pytest.param(stacks.transformers_neuronx, "--batch 4", marks=SLOW),
        pytest.param(stacks.transformers_neuronx, "--batch 4 --batching static", marks=SLOW),
        pytest.param(stacks.nxdi, "--batch 4 --device-sampler", marks=SLOW),
    ],
)
def test_a_fault_in_our_own_stepping_is_not_blamed_on_the_device(run, tmp_path, stack, flags):
    (tmp_path / "sitecustomize.py").write_text(MISSTEP)
    python, env = stack()
    planted = stacks.Stack(python, env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{tmp_path}"})
    report = run(planted, flags).expect(3).json
    assert report["findings"] == [] and "adapter is at fault" in report["errors"][0]["message"]


def test_a_fault_in_the_librarys_own_call_alone_is_a_finding(run):
    [finding] = (
        run(stacks.transformers_neuronx(), "--batch 4", bad_library=1).expect(1).json["findings"]
    )
    assert {row["workload"] for row in finding["rows"]} == {"library-call-at4"}
