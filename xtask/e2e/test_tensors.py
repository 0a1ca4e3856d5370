"""The module at fault, from the device's tensors. With `-s`, the drawn faults are printed."""

import itertools
import json
import random
from collections import Counter
from pathlib import Path

import drawn
import dumped
import families
import forked
import logitdiff as package
import planted
import ports
import pytest
import torch
from conftest import Runner
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

PROMPTS = ["Plants need sunlight because", "To make a good tomato soup, start by"]
FAMILIES = ["llama", "gpt2", "qwen3", "gemma3", "phi3", "granite", "mixtral", "gpt_oss"]


@pytest.fixture(scope="module")
def python():
    with forked.program() as program:
        yield program


@pytest.fixture(scope="module")
def deep(binary, tmp_path_factory, cache_dir):
    """`deep("gpt2")` is a random model of four layers."""
    home = tmp_path_factory.mktemp("deep")

    def make(family="llama"):
        config = json.dumps({"n_layer" if family == "gpt2" else "num_hidden_layers": 4})
        if not (home / family).exists():
            run = Runner(binary, home, cache_dir)
            run("tiny-model", family, "--family", family, "--config", config).expect(0)
        return home / family

    return make


@pytest.fixture
def run(binary, python, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("LOGITDIFF_BIN", str(binary))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_dir))
    scenario = tmp_path / "forced.toml"
    scenario.write_text("[[workloads]]\npasses = ['forced']\n[[prompts]]\ntext = 'a'\n")

    def run(engine, folder, dtype="bf16", **flags):
        own = {"batch": [1], "steps": 8, "prompts": PROMPTS, "search_budget": 0, "quiet": True}
        own |= {"reference_python": python, "out": tmp_path / "run", "dtype": dtype}
        return package.run(engine, scenario, model=folder, **own | flags)

    return run


def load(folder, dtype="bfloat16"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def tally(run, folders, is_port, count, name="held out"):
    """Draws faults, in one model after another, until `count` of them have failed their run."""
    counts = Counter()
    for number, folder in enumerate(itertools.cycle(folders)):
        if counts.total() - counts["run passed"] == count:
            break
        draw = random.Random(seed := f"{name} {is_port} {number}")
        dtype = draw.choice(["bf16", "bf16", "f16", "f32"])
        own = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}[dtype]
        engine = ports.TorchPort(folder, own) if is_port else load(folder, own)
        fault = (drawn.in_the_port if is_port else drawn.in_transformers)(engine, draw)
        report = run(engine, folder, dtype)
        outcome, said = "run passed", report.verdict
        if report.findings:
            location = report.findings[0].location
            outcome = drawn.grade(fault.module, location and location.module)
            said = location.summary if location else report.data.get("layers")
        counts[outcome] += 1
        print(f"{outcome}: {seed} {folder.name} {dtype} {fault}\n    {said}", flush=True)
    print(dict(counts))
    return counts


def test_one_call_names_the_module_and_the_tensor(run, deep, logitdiff):
    port = ports.TorchPort(deep(), torch.bfloat16)
    port.module.blocks[2].n1.gamma.copy_(port.module.blocks[1].n1.gamma)
    port.module.blocks[3].ffn.activation = torch.relu
    report = run(port, deep(), batch=[2])
    location = report.findings[0].location
    assert (location.layer, location.module) == (2, "model.layers.2.input_layernorm")
    assert (location.device_module, location.tensor) == ("blocks.2.n1", location.module + ".weight")
    assert "`blocks.2.n1.gamma` holds `model.layers.1.input_layernorm.weight`" in location.summary
    assert not any(it._forward_hooks for it in port.module.modules())

    answer = logitdiff("layers", report.folder, "--json").expect(0).json
    assert [it["module"] for it in answer["modules"]] == [location.module, "model.layers.3.mlp"]
    judged = logitdiff("judge", report.folder, "--json", "--search-budget=0").expect(1).json
    assert judged["findings"][0]["location"]["module"] == location.module


def test_a_fault_in_one_slot_of_a_padded_batch_and_in_the_prompt_alone(run, deep):
    def spoil(_, __, output):
        output[1:, -4:-1] = 0

    model = load(deep())
    model.model.layers[1].mlp.up_proj.register_forward_hook(spoil)
    report = run(model, deep(), batch=[2])
    assert report.findings[0].location.module == "model.layers.1.mlp.up_proj"
    first = report.data["layers"][0]["first_bad"]
    assert (first["layer"], first["block"]) == (1, "mlp")


def test_a_layers_gain_is_named_though_the_next_norm_undoes_it(run, deep):
    model = load(deep("gpt2"))
    model.transformer.h[1].register_forward_hook(lambda _, __, output: output * 0.7)
    assert run(model, deep("gpt2")).findings[0].location.module == "transformer.h.1"


def test_another_layers_tensors_do_not_explain_a_wrong_activation(run, deep):
    model = load(deep("gpt2"), "float32")
    act = model.transformer.h[0].mlp.act
    act.register_forward_hook(lambda _, __, output: drawn.OF_OUTPUTS["columns rolled"](output))
    location = run(model, deep("gpt2"), "f32").findings[0].location
    assert location.module == location.device_module == "transformer.h.0.mlp.act"


def test_angles_are_named_though_the_first_layer_does_not_read_them(run, deep, tmp_path):
    folder = families.write("qwen3_next", tmp_path / "model", deep())
    model = load(folder, "float32")
    model.model.rotary_emb.inv_freq *= 3
    assert run(model, folder, "f32").findings[0].location.module == "model.rotary_emb"


def test_nan_is_charged_to_the_module_that_made_it(run, deep):
    model = load(deep())
    model.model.layers[2].self_attn.v_proj.weight[3, 3] = torch.nan
    assert run(model, deep()).findings[0].location.module == "model.layers.2.self_attn.v_proj"


def test_queries_and_keys_that_are_both_wrong_in_every_layer(run, deep):
    port = ports.TorchPort(deep(), torch.bfloat16)
    for fused in (block.mixer.qkv for block in port.module.blocks):
        both = fused.kernel[:, : sum(fused.widths[:2])]
        both.copy_(both.unflatten(1, (-1, 2)).flip(2).flatten(1) * 1.5)
    location = run(port, deep()).findings[0].location
    assert (location.layer, location.module) == (None, "model.layers.*.self_attn.q_proj")


@pytest.mark.parametrize(
    ("weight", "module"),
    [("self_attn.k_proj", "self_attn.k_proj"), ("mlp.gate_proj", "mlp"), ("self_attn.o_proj", "")],
)
def test_taps_name_as_much_as_they_show(run, deep, weight, module):
    port = ports.NumpyPort(deep())
    port.weights[f"layers.2.{weight}"] *= -1
    report = run(port, deep(), "f32", batch=[2])
    location = report.findings[0].location
    assert location.module == f"model.layers.2.{module}".rstrip(".")
    assert report.data["layers"][0]["first_bad"]["block"] == (
        "mlp" if "mlp" in weight else "attention"
    )


def test_a_device_that_is_coarse_everywhere_gets_no_location(run, deep):
    model = load(deep())
    for name, weight in model.named_parameters():
        if "proj" in name:
            weight.copy_(planted.quantised(5)(weight))
    report = run(model, deep())
    assert report.findings[0].location is None
    assert report.data["layers"][0]["outcome"] != "found"


def test_wrong_tokens_do_not_blame_the_embedding(run, deep):
    port = ports.TorchPort(deep(), torch.bfloat16)
    port.module.tokens.register_forward_pre_hook(lambda _, x: x[0] + (len(x[0]) == 1))
    assert run(port, deep()).findings[0].location is None


def test_an_engine_that_shows_nothing_is_told_how_to(run, deep, logitdiff):
    port = ports.TorchPort(deep(), torch.bfloat16)
    port.module.blocks[0].mixer.scale = 1.0
    methods = {name: staticmethod(getattr(port, name)) for name in ("prefill", "decode", "release")}
    report = run(type("Closed", (), methods)(), deep())
    assert "logitdiff.tap" in report.findings[0].advice
    assert "logitdiff layers" not in report.findings[0].advice
    assert "logitdiff.tap" in logitdiff("layers", report.folder).expect(2).stderr


@pytest.mark.parametrize(
    ("engine", "module"),
    [
        (dumped.vllm_neuron, "self_attn.k_proj"),
        (dumped.sglang_hooks, "self_attn.k_proj"),
        (dumped.sglang_dumper, "self_attn.k_proj"),
        (dumped.nxdi, "self_attn"),
    ],
)
def test_a_sharded_dump_names_the_module(run, deep, logitdiff, python, tmp_path, engine, module):
    model, prompt = load(deep()), list(range(10, 22))
    model.model.layers[2].self_attn.k_proj.weight[-8:] *= -2
    report = run(model, deep(), prompts=[prompt], layers=False)
    # These decode steps are not the run's, so the prompt alone is compared.
    dumped.write(engine, tmp_path / "dump", model, prompt, [5, 6])
    flags = [report.folder, "--json", "--reference-python", python, "--dump"]
    answer = logitdiff("layers", *flags, "dump").expect(0).json
    assert [it["module"] for it in answer["modules"]] == [f"model.layers.2.{module}"]

    dumped.write(engine, tmp_path / "other", model, prompt[::-1], [])
    assert "this finding's prompts" in logitdiff("layers", *flags, "other").expect(2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_port", [False, True], ids=["transformers", "port"])
def test_drawn_faults_in_tiny_models(run, deep, tmp_path, is_port):
    folders = [deep(family) for family in FAMILIES[: 1 if is_port else None]]
    if not is_port:
        folders += [families.write(it, tmp_path / it, deep()) for it in list(families.FAMILIES)[:4]]
    counts = tally(run, folders, is_port, 40)
    assert counts["exact"] >= 38 and not counts["wrong"], counts


@pytest.mark.slow
@pytest.mark.parametrize("is_port", [False, True], ids=["transformers", "port"])
def test_drawn_faults_in_a_trained_model(run, is_port):
    files = ["*.json", "*.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=files))
    counts = tally(run, [folder], is_port, 4, "trained")
    assert counts["exact"] + counts["one layer"] == 4, counts
