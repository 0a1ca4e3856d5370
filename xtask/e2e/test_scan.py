"""`scan --model`, on what transformers really generates."""

import json

import captures
import pytest

MODEL = "openai-community/gpt2"
LOOPS = "SELECT name, COUNT(*) FROM"
FLUENT = (
    " two miles offshore, and supplies had to be rowed out whenever the weather allowed, which in"
    " winter was seldom more than once a month."
)


def outputs(**options):
    inputs, output = captures.generate(MODEL, max_new_tokens=40, **options)
    tokens = output.sequences[:, inputs.input_ids.shape[1] :]
    texts = captures.load(MODEL, "bfloat16")[1].batch_decode(tokens, skip_special_tokens=True)
    return [{"prompt": p, "text": text} for p, text in zip(captures.PROMPTS, texts, strict=True)]


@pytest.fixture
def scan(logitdiff, tmp_path):
    def run(rows, *flags):
        (tmp_path / "outputs.json").write_text(json.dumps(rows))
        findings = logitdiff("scan", "outputs.json", "--json", *flags).json["findings"]
        return {row["slot"]: finding["shape"] for finding in findings for row in finding["rows"]}

    return run


@pytest.mark.parametrize("is_prompt_apart", [pytest.param(True, marks=pytest.mark.slow), False])
def test_the_model_clears_its_own_loop_and_exposes_a_fluent_row(scan, is_prompt_apart):
    # In bf16 this loop has ties, which each CPU breaks its own way.
    model, tokenizer = captures.load(MODEL, "float32")
    start = tokenizer(LOOPS, return_tensors="pt")
    looped = model.generate(**start, max_new_tokens=40, do_sample=False)[
        0, start.input_ids.shape[1] :
    ]
    rows = [
        *outputs(),
        {"prompt": LOOPS, "text": tokenizer.decode(looped)},
        {"prompt": "The lighthouse was built on a reef", "text": FLUENT},
        {"prompt": "Supplies had to be rowed out", "text": " of" * 20},
    ]
    if not is_prompt_apart:
        rows = [row["prompt"] + row["text"] for row in rows]
    assert scan(rows) == {4: "loop", 6: "loop"}
    assert scan(rows, "--model", MODEL) == {5: "unlikely", 6: "loop"}


@pytest.mark.slow
def test_sampled_text_passes_unless_it_is_declared_greedy(scan):
    rows = outputs(do_sample=True, top_k=0, min_new_tokens=40)
    assert scan(rows, "--model", MODEL) == {}
    assert set(scan(rows, "--model", MODEL, "--temperature", 0)) == {0, 1, 2, 3}
