"""The transformers reference's worker, which also builds stand-ins and compares tensors."""

from __future__ import annotations

from typing import Any

from ..engine import Description, Shape
from ..worker import serve
from .__main__ import TransformersLoader, import_libraries
from .memory import Memory


class ReferenceLoader(TransformersLoader):
    python_flag = "--reference-python"

    def describe(self) -> Description:
        self.python_flag = self.setup.options.get("python_flag", self.python_flag)
        versions = super().describe().versions
        if "stand_in" in self.setup.options:
            with self.reporter.phase("load", ""):
                import_libraries()
                from .stand_in import write

                return Description(details=write.answer(self.setup.options["stand_in"]))
        Memory(self.setup).check_weights()
        if "tensors" in self.setup.options:
            with self.reporter.phase("load", ""):
                import_libraries()
                from .tensors.compare import Comparison

                comparison = Comparison(self.setup, self.reporter)
                return Description(details=comparison.answer(self.setup.options["tensors"]))
        facts = {"device": self.setup.options.get("device") or "cpu"}
        return Description(versions, facts, {"scores_rows": True})

    def warm_up(self) -> None:
        import_libraries()

    def load(self, shape: Shape) -> Any:
        return self.load_once("Loading the reference")

    def load_anew(self) -> Any:
        from .scoring import ScoringEngine

        return ScoringEngine(self.setup, self.reporter)


if __name__ == "__main__":
    serve(ReferenceLoader)
