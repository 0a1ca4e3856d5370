"""A whole worker in one file, to copy for your own engine. See docs/protocol.md.

logitdiff conformance --command 'python3 example.py' --model HuggingFaceTB/SmolLM2-135M
"""

import inspect
import json
import os
import sys
from typing import Any, Dict, List

# Keep the real standard output for the protocol; whatever libraries print goes to the log.
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)


def send(kind: str, payload: bytes = b"", **fields: Any) -> None:
    header = json.dumps({"type": kind, "bytes": len(payload), **fields})
    replies.write(f"@logitdiff {header}\n".encode() + (payload + b"@end\n" if payload else b""))
    replies.flush()


class Engine:
    """Replace this class. A real engine would run all its rows as one batch."""

    def __init__(self, start: Dict[str, Any]) -> None:
        import torch
        import transformers

        # On another machine logitdiff's folder is absent, and the Hub id serves instead.
        source = start["model_dir"] if os.path.isdir(start["model_dir"]) else start["model"]
        dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[start["dtype"]]
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            source, revision=start["revision"], dtype=dtype
        ).requires_grad_(False)
        accepted = inspect.signature(self.model.forward).parameters
        self.cache_name = "cache" if "cache" in accepted else "past_key_values"
        self.caches: Dict[int, Any] = {}
        send("description", versions={"transformers": transformers.__version__})

    def extend(self, slot: int, tokens: List[int]) -> bytes:
        """Appends tokens to a slot, and returns the last one's logits as little-endian f32."""
        import torch

        result = self.model(torch.tensor([tokens]), **{self.cache_name: self.caches.get(slot)})
        self.caches[slot] = result[self.cache_name]
        return result.logits[0, -1].float().numpy().astype("<f4").tobytes()

    def free(self, slot: int) -> None:
        del self.caches[slot]


def send_logits(rows: List[bytes]) -> None:
    arrays = [{"logits": {"dtype": "f32", "count": len(row) // 4}} for row in rows]
    send("outputs", b"".join(rows), rows=arrays)


for request in map(json.loads, sys.stdin):
    if request["type"] == "start":
        start = request
        send("description", versions={"example-worker": "1"})
        send("started", protocol=1)
    elif request["type"] == "open":
        send("phase", phase="load", message="Loading the model")
        engine = Engine(start)
        abilities = ["forcing", "continuous", "partial_batch", "known_slots"]
        send("opened", capabilities=dict.fromkeys(abilities, True))
    elif request["type"] == "admit":
        send_logits([engine.extend(row["slot"], row["prompt"]) for row in request["rows"]])
    elif request["type"] == "step":
        send_logits([engine.extend(feed["slot"], [feed["token"]]) for feed in request["feeds"]])
    elif request["type"] == "release":
        for slot in request["slots"]:
            engine.free(slot)
        send("released")
    elif request["type"] == "close":
        break
