"""The transformers reference's worker. Heavy imports wait until the model loads."""

from __future__ import annotations

from ..engine import Description, Engine, Shape
from ..worker import serve
from .__main__ import TransformersLoader


class ReferenceLoader(TransformersLoader):
    python_flag = "--reference-python"

    def describe(self) -> Description:
        facts = {"device": self.setup.options.get("device") or "cpu"}
        return Description(super().describe().versions, facts, {"scores_rows": True})

    def load(self, shape: Shape) -> Engine:
        with self.reporter.phase("load", "Loading the reference"):
            from .scoring import ScoringEngine

            return ScoringEngine(self.setup, shape, self.reporter)


if __name__ == "__main__":
    serve(ReferenceLoader)
