"""The `neuron` backend's worker."""

from __future__ import annotations

import importlib

from .. import Description, Engine, Session, Shape, serve
from .job import Job


class NeuronEngine(Engine):
    def describe(self) -> Description:
        return Description()

    def open(self, shape: Shape) -> Session:
        job = Job(setup=self.setup, shape=shape, reporter=self.reporter, **self.setup.options)
        # The stacks are imported only now: they are slow to start, and exclude each other.
        with self.reporter.phase("load", f"Starting {job.stack}"):
            from .session import NeuronSession

            adapter = importlib.import_module(f".{job.adapter}", __package__)
        return NeuronSession(adapter.build(job), job)


if __name__ == "__main__":
    serve(NeuronEngine)
