"""The `transformers` backend's worker. Heavy imports wait until the model loads."""

from __future__ import annotations

from ..engine import Description, Engine, Loader, Shape
from ..versions import require
from ..worker import serve


class TransformersLoader(Loader):
    python_flag = "--python"

    def describe(self) -> Description:
        return Description(require("torch", "transformers", python_flag=self.python_flag))

    def load(self, shape: Shape) -> Engine:
        with self.reporter.phase("load", f"Loading the model for batch {shape.batch}"):
            from .engine import TransformersEngine, load

            model = load(self.setup)
        static = self.setup.options.get("batching") == "static"
        return TransformersEngine(model, shape, self.reporter, continuous=not static)


if __name__ == "__main__":
    serve(TransformersLoader)
