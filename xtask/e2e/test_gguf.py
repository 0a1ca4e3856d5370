"""What we read from a GGUF file's metadata, beside what llama.cpp makes of it."""

import json
import random
import shutil
import unicodedata
import urllib.request

import families
import llama_cpp
import pytest
import tokenizers
import transformers
from quantised import edit_config
from safetensors.torch import load_file

SPLITTINGS = (
    "gpt-2 olmo smollm refact starcoder qwen2 deepseek-r1-qwen smaug-bpe dbrx "
    "llama-bpe llama3 falcon3 tekken"
)
WORDS = (
    "The the THE camelCase HTTPServer x I it we Straße ÉCOLE école naïve e\u0301 Ждать ДЖИП "
    "'s 'S 're 'LL 'd n't ' \u2019s 日本語 한국어 हिन्दी ไทย مرحبا 😀 👩\u200d🔧 7 42 2024 1234567 "
    "3.14 ½ ٣٤ . , !? ... / :// () {} _ - $ € += # — 。 <|endoftext|>"
)
SPACES = [*" " * 12, "  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n", "\u00a0", "\u3000"]
PIECES = WORDS.split() + SPACES


def mixed_texts(pieces):
    rngs = map(random.Random, range(1000))
    return ["".join(rng.choices(pieces, k=rng.randint(1, 20))) for rng in rngs]


TEXTS = mixed_texts(PIECES)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A Llama whose merges cross every kind of boundary, so that any wrong split shows."""
    folder = tmp_path_factory.mktemp("gguf")
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=byte_level.alphabet(), special_tokens=["<|endoftext|>"]
    )
    tokenizer.train_from_iterator([it.replace("<|endoftext|>", "") for it in TEXTS], trainer)
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    # No merge leads to these, so only a rule that takes whole words first finds them.
    for word in ("xI", "Ġitwe", "wex", "Ġxx", "ĠIt", "Ġwex", "xx", "itx", "Ix", "ĠIx", "Ġxit"):
        vocabulary.setdefault(word, len(vocabulary))
    sizes = {**families.SIZES, "vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 0}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(**sizes | {"initializer_range": 0.2})
    model = transformers.AutoModelForCausalLM.from_config(config)
    # llama-server fails a request whose output holds part of a character.
    broken = [at for name, at in vocabulary.items() if not name.replace("Ġ", "").isascii()]
    model.lm_head.weight.data[broken] = 0
    model.save_pretrained(folder)
    edit_config(folder, rope_theta=1e4)
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


def encode(logitdiff, model, texts):
    prompts = [{"prompt": text, "last": 1} for text in texts]
    (logitdiff.cwd / "texts.json").write_text(json.dumps(prompts))
    result = logitdiff("logits", "--model", model, "--prompts", "texts.json", "--out", "out")
    saved = load_file(result.expect(0) and logitdiff.cwd / "out")
    return [saved[f"input_ids.{index}"].tolist() for index in range(len(texts))]


def tokenize(url, text):
    body = json.dumps({"content": text, "add_special": True}).encode()
    address = f"{url.removesuffix('/v1')}/tokenize"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, body) as reply:
        return json.load(reply)["tokens"]


@pytest.mark.parametrize("name", SPLITTINGS.split())
def test_text_gets_the_tokens_that_llama_cpp_gives_it(logitdiff, source, tmp_path, name):
    model = tmp_path / "model.gguf"
    llama_cpp.convert(source, model, "f32", **{"tokenizer.ggml.pre": name})
    # llama.cpp's releases differ on tekken's combining marks. We follow the newer, as Mistral does.
    unmarked = [it for it in PIECES if not any(unicodedata.category(c)[0] == "M" for c in it)]
    texts = mixed_texts(unmarked) if name == "tekken" else TEXTS
    with llama_cpp.server(model, log=tmp_path / "server.log") as url:
        theirs = [tokenize(url, text) for text in texts]
    pairs = zip(texts, encode(logitdiff, model, texts), theirs, strict=True)
    assert [text for text, own, other in pairs if own != other] == []


def test_no_space_is_added_to_smollm2s_text(logitdiff):
    assert encode(logitdiff, llama_cpp.converted("HuggingFaceTB/SmolLM2-135M"), ["The"]) == [[504]]


def test_other_rules_need_the_models_own_tokenizer_json(logitdiff, source, tiny_model, tmp_path):
    llama_cpp.convert(source, tmp_path / "model.gguf", "f32", **{"tokenizer.ggml.pre": "viking"})
    assert encode(logitdiff, "model.gguf", [[5, 6]]) == [[5, 6]]
    shutil.copy(tiny_model() / "tokenizer.json", tmp_path)
    refusal = logitdiff("record", "--backend", "sim", "--model", "model.gguf").expect(2).stderr
    assert '"viking"' in refusal and "tokenizer.json beside" in refusal
    shutil.copy(source / "tokenizer.json", tmp_path)
    assert encode(logitdiff, "model.gguf", TEXTS[:9]) == encode(logitdiff, source, TEXTS[:9])


@pytest.mark.parametrize(
    "scaling",
    [
        {"scale_linear": 4.0},
        {"scaling.factor": 4.0},
        {"scaling.factor": 0.0, "scaling.type": "linear"},
        {"scaling.factor": 4.0, "scaling.type": "none"},
    ],
)
def test_rope_is_scaled_as_llama_cpp_scales_it(logitdiff, source, tmp_path, scaling):
    model = tmp_path / "model.gguf"
    llama_cpp.convert(source, model, "f32", **{f"llama.rope.{k}": v for k, v in scaling.items()})
    with llama_cpp.server(model, log=tmp_path / "server.log") as url:
        flags = ["--model", model, "--dtype", "f16", "--batch", 1, "--steps", 8]
        logitdiff("run", "--backend", "openai", "--url", url, *flags).expect(0)


@pytest.mark.parametrize(("trained", "choice"), [(256, "long"), (512, "short")])
def test_a_servers_length_chooses_long_ropes_factors(logitdiff, source, tmp_path, trained, choice):
    folder = shutil.copytree(source, tmp_path / "model")
    pairs = range(json.loads((folder / "config.json").read_text())["head_dim"] // 2)
    factors = {"short_factor": [1.0 for _ in pairs], "long_factor": [2.0 + n for n in pairs]}
    scaling = {"rope_type": "longrope", "attention_factor": 1.0, **factors}
    edit_config(folder, rope_scaling=scaling, original_max_position_embeddings=trained)
    metadata = {"type": "longrope", "original_context_length": trained}
    model = tmp_path / "model.gguf"
    llama_cpp.convert(
        folder, model, "f32", **{f"llama.rope.scaling.{k}": v for k, v in metadata.items()}
    )
    with llama_cpp.server(model, log=tmp_path / "server.log") as url:
        run = ["run", "--backend", "openai", "--url", url, "--model", folder, "--json"]
        run += ["--dtype", "f16", "--batch", 1, "--steps", 8, "--search-budget", 0]
        assert logitdiff(*run).expect(0).json["numerics"]["long_rope"] == choice
        logitdiff(*run, "--long-rope", "by-row").expect(int(choice == "long"))


def test_diff_shows_a_change_in_the_settings_that_a_server_tells(logitdiff, source, tmp_path):
    llama_cpp.convert(source, tmp_path / "model.gguf", "f32")
    for slots in (2, 4):
        with llama_cpp.server(tmp_path / "model.gguf", log=tmp_path / "log", slots=slots) as url:
            flags = ["--model", "model.gguf", "--dtype", "f16", "--batch", 1, "--steps", 4]
            logitdiff("run", "--backend", "openai", "--url", url, *flags, "--out", slots).expect(0)
    changes = logitdiff("diff", 2, 4, "--json").expect(0).json["runs"][0]["changed"]
    told = [(it["name"], it["old"], it["new"]) for it in changes if "server." in it["name"]]
    assert told == [("server.total_slots", "2", "4")]
