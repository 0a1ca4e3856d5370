"""The transformers backend. Heavy imports wait until a session opens."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import sys

from . import Description, Engine, Failure, Session, Shape, serve

PACKAGES = ("torch", "transformers")


class TransformersEngine(Engine):
    def describe(self) -> Description:
        missing = [name for name in PACKAGES if importlib.util.find_spec(name) is None]
        if missing:
            raise Failure(
                "missing",
                f"{sys.executable} has no {' and no '.join(missing)}",
                f"run `{sys.executable} -m pip install {' '.join(missing)}`, "
                "or choose another Python with --python",
            )
        versions = {"python": platform.python_version()}
        for name in PACKAGES:
            try:
                versions[name] = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                versions[name] = "unknown"
        return Description(versions)

    def open(self, shape: Shape) -> Session:
        with self.reporter.phase("load", f"Loading the model for batch {shape.batch}"):
            from .hf_session import TransformersSession, load

            model = load(self.setup, self.reporter)
        static = self.setup.options.get("batching") == "static"
        return TransformersSession(model, shape, self.reporter, continuous=not static)


if __name__ == "__main__":
    serve(TransformersEngine)
