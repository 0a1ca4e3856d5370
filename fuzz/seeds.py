"""Writes each target's first inputs, from the unit tests' samples, into the folder given."""

import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BY_SUFFIX = {
    ".safetensors": "safetensors",
    ".kld": "llama_cpp",
    ".npz": "archive",
    ".pt": "archive",
    ".npy": "npy",
    ".pkl": "pickle",
}


def seeds() -> Iterator[tuple[str, bytes]]:
    for path in sorted((ROOT / "golden" / "captures").iterdir()):
        yield BY_SUFFIX[path.suffix], path.read_bytes()
        if BY_SUFFIX[path.suffix] == "archive":
            with zipfile.ZipFile(path) as archive:
                for name in archive.namelist():
                    if target := BY_SUFFIX.get(Path(name).suffix):
                        yield target, archive.read(name)
    for reply in (
        '{"request": {"prompt": "a"}, "response": {"choices": [{"text": "b", "token_ids": [1]}]}}',
        '{"inputs": "a", "details": {"tokens": [{"id": 1}], "top_tokens": [[{"id": 2}]]}}',
        '{"prompt": [3], "outputs": [{"token_ids": [1], "logprobs": [{"1": {"logprob": -1}}]}]}',
    ):
        yield "replies", reply.encode()
    scan = ROOT / "harness" / "src" / "tools" / "scan"
    for form in (scan / "read" / "forms.txt").read_text().split("\n%\n"):
        yield "outputs", form.replace("<ESC>", "\x1b").encode()
    for text in (scan / "detect" / "healthy.txt").read_text().split("\n%\n"):
        yield "texts", (text + text[-9:] * 9).encode()


for index, (target, seed) in enumerate(seeds()):
    folder = Path(sys.argv[1]) / target
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"seed-{index}").write_bytes(seed)
