"""From the wrong modules to what `layers` says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .blame import Wrong
from .parameters import Parameters
from .shown import template

# JSON has no infinity.
LARGEST = 1e9
# Below this multiple of the twin's error, a module may only round more coarsely than the twin.
CLEAR = 5.0
# The first wrong module is named among those with at least this share of the largest error.
SHARE_OF_LARGEST = 0.1


@dataclass
class Walk:
    """One row's way through the model."""

    layers: list[str]
    wrong: list[Wrong] = field(default_factory=list)
    lost_at: int | None = None
    """The stage after which the device's tensors no longer matched."""
    has_logits: bool = True
    is_whole: bool = True
    """Every position of the row was shown."""
    order: list[str] = field(default_factory=list)
    """The reference's modules, as they finish."""


class Answer:
    def __init__(self, model: Any, walk: Walk, parameters: Parameters) -> None:
        self.modules, self.walk, self.parameters = dict(model.named_modules()), walk, parameters

    def as_json(self) -> dict[str, Any]:
        walk = self.walk
        # An error at a position that was not shown reaches every later attention block.
        wrong = walk.wrong if walk.is_whole else walk.wrong[:1]
        clear = [it for it in wrong if it.ratio >= CLEAR]
        largest = max((it.error for it in clear), default=0)
        first = next((it for it in clear if it.error >= SHARE_OF_LARGEST * largest), None)
        outcome, summary, location = self._without_module(), "", None
        if self._is_spread(wrong):
            outcome = "spread"
            summary = (
                "Both blocks are wrong in most layers, so no one module is named. The device may "
                "round more coarsely than was declared, or hold another model's weights."
            )
        elif first is None:
            summary = self._nothing_wrong(bool(wrong))
        elif first.module is None or not self._is_certain(first):
            outcome = "unmatched"
            summary = (
                f"The first wrong tensor is `{first.device_module}`, but what it was made from was "
                "not all shown, or is not the row's own tokens, so no module is named."
            )
        else:
            outcome = "after-layers" if first.stage == len(walk.layers) else "found"
            summary, location = self._summary(first, wrong), self._location(first, wrong)
        is_found = first and outcome == "found"
        return {
            "outcome": outcome,
            "summary": summary,
            "first_bad": [first.stage, first.block, _ratio(first)] if first and is_found else None,
            "location": location,
            "modules": [
                dict(
                    module=it.module,
                    layer=it.layer,
                    device_module=it.device_module,
                    ratio=_ratio(it),
                )
                for it in wrong
                if it.module
            ],
        }

    def _without_module(self) -> str:
        lost_at, layers = self.walk.lost_at, len(self.walk.layers)
        if lost_at == layers and self.walk.has_logits and not self.walk.wrong:
            return "after-layers"
        return "unmatched" if self.walk.wrong or lost_at not in (None, layers) else "not-reproduced"

    def _nothing_wrong(self, has_faint: bool) -> str:
        if has_faint:
            return "No module stands out clearly from rounding noise."
        if self._without_module() == "unmatched":
            return (
                f"The device's tensors stop matching the reference's in layer {self.walk.lost_at}, "
                "and none of them shows why. Show more of them, such as each norm's input."
            )
        if self._without_module() == "after-layers":
            return (
                "Every layer's tensors are within rounding noise, so the fault lies after them: in "
                "the final norm, the output head, or what is done to the logits."
            )
        return "Every tensor that was shown is within rounding noise, given the one before it."

    def _is_spread(self, wrong: list[Wrong]) -> bool:
        def has_matrix(it: Wrong) -> bool:
            weights = self.modules[it.module].parameters() if it.module else ()
            return any(weight.dim() > 1 for weight in weights)

        blocks = {(it.layer, it.block) for it in wrong if it.layer is not None and has_matrix(it)}
        both = sum((layer, "mlp") in blocks for layer, block in blocks if block == "attention")
        compared = len(self.walk.layers) if self.walk.lost_at is None else self.walk.lost_at
        return both > 0 and 2 * both > min(compared, len(self.walk.layers))

    def _is_certain(self, first: Wrong) -> bool:
        """Only a module with parts mixes positions."""
        is_leaf = not any(self.modules[str(first.module)].children())
        return self.walk.is_whole or is_leaf or first.stage == 0

    def _summary(self, first: Wrong, wrong: list[Wrong]) -> str:
        what = f"its error is {first.ratio:.0f}x the rounding noise"
        what = what if first.ratio < LARGEST else "it gives NaN or infinite values"
        block = "MLP" if first.block == "mlp" else first.block
        place = f"The first bad block is the {block} of layer {first.layer}"
        if first.layer is None:
            place = f"The fault lies {'after' if first.stage else 'before'} the layers"
        others = len(wrong) - 1
        rest = "No other module is wrong."
        if others:
            rest = f"{others} other module{' is' if others == 1 else 's are'} wrong too."
        if not self.walk.is_whole or first.ratio >= LARGEST:
            rest = "Later modules were not judged."
        elif self.walk.lost_at is not None and self.walk.lost_at < len(self.walk.layers):
            rest = f"{rest[:-1]} up to layer {self.walk.lost_at}, where the tensors stop matching."
        return f"{place}: {what}. {rest}"

    def _location(self, first: Wrong, wrong: list[Wrong]) -> dict[str, Any]:
        module, layers = str(first.module), self.walk.layers
        within = "" if first.layer is None else module[len(layers[first.layer]) :]
        holders = {index for index, it in enumerate(layers) if it + within in self.modules}
        bad = {it.layer for it in wrong if it.module and template(it.module) == template(module)}
        is_everywhere = first.layer is not None and len(holders) > 1 and holders <= bad
        tensor, holds = self.parameters.explain(first) or (None, "")
        name, own = module, first.device_module
        if is_everywhere:
            name, own, tensor = template(module), template(own), tensor and template(tensor)
        sentences = [f"The error enters at `{name}`"]
        sentences[0] += f", the device's `{own}`" if own != name else ""
        sentences[0] += ", in every layer." if is_everywhere else "."
        if first.unseen:
            parts = ", ".join(f"`{part}`" for part in first.unseen)
            sentences.append(f"It lies in that module's own code or in {parts}.")
        elif any(self.modules[module].children()):
            sentences.append("Its parts are right, so it lies in that module's own code.")
        prefix = "\0" if first.layer is None else layers[first.layer] + "."
        weighted = (it for it in self.walk.order if any(True for _ in self._own_weights(it)))
        return {
            "summary": " ".join([*sentences, holds]).strip(),
            "layer": None if is_everywhere else first.layer,
            "module": name,
            "tensor": tensor,
            "config": None,
            "device_module": own,
            "layers": len(layers),
            "modules": [it[len(prefix) :] for it in weighted if it.startswith(prefix)],
        }

    def _own_weights(self, module: str) -> Any:
        return self.modules[module].parameters(recurse=False)


def _ratio(wrong: Wrong) -> float:
    return min(wrong.ratio, LARGEST)
