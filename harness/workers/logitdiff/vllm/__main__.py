"""The `vllm` backend's worker."""

from __future__ import annotations

from ..engine import Description, Engine, Loader, Shape
from ..versions import require
from ..worker import serve
from .job import Job, Lora
from .launch import launch


class VllmLoader(Loader):
    def describe(self) -> Description:
        return Description(require("vllm", also=("vllm-neuron", "torch", "transformers", "triton")))

    def load(self, shape: Shape) -> Engine:
        options = self.setup.options
        job = Job(
            self.setup,
            shape,
            self.reporter,
            engine_options=options.get("engine_options") or {},
            seq_len=options.get("seq_len"),
            continuous=options.get("batching") != "static",
            lora=Lora(**options.get("lora") or {}),
        )
        return launch(job)


if __name__ == "__main__":
    serve(VllmLoader)
