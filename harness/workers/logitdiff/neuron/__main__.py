"""The `neuron` backend's worker."""

from __future__ import annotations

import importlib

from ..engine import Engine, Loader, Shape
from ..worker import serve
from . import vllm_plugin
from .job import Job


class NeuronLoader(Loader):
    def load(self, shape: Shape) -> Engine:
        job = Job(setup=self.setup, shape=shape, reporter=self.reporter, **self.setup.options)
        if job.adapter == "vllm_plugin":
            return vllm_plugin.start(job)
        # The stacks are imported only now: they are slow to start, and exclude each other.
        with self.reporter.phase("load", f"Starting {job.stack}"):
            from .session import NeuronEngine

            adapter = importlib.import_module(f".{job.adapter}", __package__)
        return NeuronEngine(adapter.build(job), job)


if __name__ == "__main__":
    serve(NeuronLoader)
