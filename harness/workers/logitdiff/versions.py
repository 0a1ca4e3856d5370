"""The versions that a worker reports, found without importing the packages."""

from __future__ import annotations

import platform
import sys
from typing import Sequence

from .engine import Failure
from .inventory import package


def require(
    *needed: str, also: Sequence[str] = (), python_flag: str = "--python"
) -> dict[str, str]:
    """Of Python, of the `needed` packages, and of those in `also` that are installed."""
    found = {name: package(name, name.replace("-", "_")) for name in (*needed, *also)}
    if missing := [name for name in needed if found[name] is None]:
        raise Failure(
            "missing",
            f"{sys.executable} has no {' and no '.join(missing)}",
            f"run `{sys.executable} -m pip install {' '.join(missing)}`, "
            f"or choose another Python with {python_flag}",
        )
    versions = {name: own["version"] for name, own in found.items() if own}
    return {"python": platform.python_version(), **versions}
