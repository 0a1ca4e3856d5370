"""What the instance and the runtime's variables say about rounding."""

from __future__ import annotations

import os
from pathlib import Path

PRODUCT_NAME = Path("/sys/devices/virtual/dmi/id/product_name")


def is_trainium3() -> bool:
    target = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE")
    if not target and PRODUCT_NAME.exists():
        target = PRODUCT_NAME.read_text()
    return (target or "").startswith("trn3")


def rounds_stochastically() -> bool:
    return os.environ.get("NEURON_RT_STOCHASTIC_ROUNDING_EN", "0").strip() not in ("", "0")
