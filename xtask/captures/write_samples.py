"""Writes golden/captures: one small array, as NumPy, PyTorch and safetensors really save it.

Every file holds `ids`, which is [[0, 1, 2], [3, 4, 5]], and `values`, which is 0, 0.5, ... 11.5
with shape [2, 3, 4]. The unit tests read them, and the fuzzer starts from them.
"""

import io
import pickle
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import BatchEncoding

OUT = Path(__file__).parents[2] / "golden" / "captures"


def save_torch(name: str, value: object, protocol: int = 2) -> None:
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_protocol=protocol)
    (OUT / name).write_bytes(buffer.getvalue())


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    ids, values = torch.arange(6).reshape(2, 3), torch.arange(24.0).reshape(2, 3, 4) / 2
    arrays = {"ids": ids.numpy(), "values": values.numpy()}

    save_file({"ids": ids, "values": values}, OUT / "f32.safetensors", metadata={"by": "torch"})
    save_file({"ids": ids.int(), "values": values.bfloat16()}, OUT / "bf16.safetensors")

    np.savez(OUT / "plain.npz", ids=arrays["ids"], values=arrays["values"], prompts=["a", "b"])
    np.savez_compressed(OUT / "deflated.npz", ids=ids.short().numpy(), values=values.half().numpy())
    np.savez(
        OUT / "fortran-big-endian.npz",
        ids=np.asfortranarray(arrays["ids"].astype(">u4")),
        values=np.asfortranarray(arrays["values"].astype(">f8")),
    )

    save_torch("plain.pt", {"ids": ids, "values": values.half(), "model": "gpt2", "top_p": 0.9})
    strided = torch.zeros(3, 5, 8, dtype=torch.bfloat16)
    strided[1:, 2:, ::2] = values
    views = {"ids": ids.T.contiguous().T, "values": strided[1:, 2:, ::2]}
    save_torch("views.pt", views, protocol=4)
    save_torch("nested.pt", {"in": BatchEncoding({"ids": ids.tolist()}), "values": tuple(values)})
    save_torch("numpy.pt", arrays)
    (OUT / "numpy.pkl").write_bytes(pickle.dumps(arrays, protocol=5))

    # llama.cpp's layout: a context of 4, a vocabulary of 3 and one chunk, so one scored step.
    step = struct.pack("<2f4H", 0.25, -9.0, 0, 4, 32, 0)
    (OUT / "llama-cpp.kld").write_bytes(
        b"_logits_" + struct.pack("<7i", 4, 3, 1, 0, 1, 2, 1) + step
    )


if __name__ == "__main__":
    main()
