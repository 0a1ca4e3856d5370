"""A real llama-server on loopback, serving a Hub model converted to GGUF."""

import json
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

import loopback
import tools


def converted(model: str, dtype: str = "f16") -> Path:
    """The GGUF file of a Llama model with SmolLM's tokenizer, in f16 or f32."""
    from huggingface_hub import snapshot_download

    def make(folder: Path) -> None:
        source = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
        folder.mkdir()
        convert(Path(source), folder / "model.gguf", dtype)

    name = f"gguf-{model.replace('/', '--')}-{dtype}"
    return tools.cached(name, Path(__file__).read_text(), make) / "model.gguf"


def quantised(model: str, kind: str) -> Path:
    """The same, through llama-quantize."""

    def make(folder: Path) -> None:
        folder.mkdir()
        quantise(converted(model), folder / "model.gguf", kind)

    return tools.cached(f"gguf-{model.replace('/', '--')}-{kind}", kind, make) / "model.gguf"


def convert(source: Path, target: Path, dtype: str, **metadata: float | str) -> None:
    """`metadata` is by GGUF's keys, and adds to or replaces what would be written."""
    import gguf
    import numpy
    from safetensors.torch import load_file

    config = json.loads((source / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates each head's two halves; llama.cpp rotates neighbouring pairs.
            halves = tensor.unflatten(0, (heads if "q_proj" in name else kv_heads, 2, -1))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        tensor = tensor.half() if dtype == "f16" and tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
    for length in ("short", "long"):
        if factors := (config.get("rope_scaling") or {}).get(f"{length}_factor"):
            writer.add_tensor(f"rope_factors_{length}.weight", numpy.float32(factors))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantise(source: Path, target: Path, kind: str, *flags: str) -> Path:
    program = tools.conda_program("llama-server", "llama.cpp=*=cpu*").with_name("llama-quantize")
    subprocess.run([program, *flags, source, target, kind, "1"], check=True, capture_output=True)
    return target


def server(model: Path, *flags: str, log: Path, slots: int = 4) -> AbstractContextManager[str]:
    """Yields the URL of a server with 512 positions in each slot."""
    program = tools.conda_program("llama-server", "llama.cpp=*=cpu*")
    command = [str(program), "--model", str(model), "--threads", "1"]
    command += ["--parallel", str(slots), "--ctx-size", str(512 * slots), *flags]
    return loopback.server(command, log)
