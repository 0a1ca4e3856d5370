"""The `transformers` backend's worker. Heavy imports wait until the model loads."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import sys

from ..engine import Description, Engine, Failure, Loader, Shape
from ..worker import serve

PACKAGES = ("torch", "transformers")


class TransformersLoader(Loader):
    python_flag = "--python"

    def describe(self) -> Description:
        missing = [name for name in PACKAGES if importlib.util.find_spec(name) is None]
        if missing:
            raise Failure(
                "missing",
                f"{sys.executable} has no {' and no '.join(missing)}",
                f"run `{sys.executable} -m pip install {' '.join(missing)}`, "
                f"or choose another Python with {self.python_flag}",
            )
        versions = {"python": platform.python_version()}
        for name in PACKAGES:
            try:
                versions[name] = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                versions[name] = "unknown"
        return Description(versions)

    def load(self, shape: Shape) -> Engine:
        with self.reporter.phase("load", f"Loading the model for batch {shape.batch}"):
            from .engine import TransformersEngine, load

            model = load(self.setup)
        static = self.setup.options.get("batching") == "static"
        return TransformersEngine(model, shape, self.reporter, continuous=not static)


if __name__ == "__main__":
    serve(TransformersLoader)
