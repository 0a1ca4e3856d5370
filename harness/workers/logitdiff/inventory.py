"""Prints what this Python has installed, as JSON, without importing any of it."""

from __future__ import annotations

import importlib.util
import json
import platform
import sys
from importlib import metadata
from typing import Any

MARK = "@inventory "


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def package(name: str, module: str) -> dict[str, Any] | None:
    """`fixed` says that the version pins the code, which a source checkout's does not."""
    for spelling in (name, name.replace("-", "_")):
        try:
            found = metadata.distribution(spelling)
        except metadata.PackageNotFoundError:
            continue
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        return {"version": found.version, "fixed": not origin.get("dir_info", {}).get("editable")}
    return {"version": "unknown", "fixed": False} if _importable(module) else None


def main() -> None:
    """Each argument is PACKAGE=MODULE."""
    wanted = dict(argument.split("=") for argument in sys.argv[1:])
    packages = {name: package(name, module) for name, module in wanted.items()}
    inventory = {
        "executable": sys.executable,
        "version": platform.python_version(),
        "packages": {name: found for name, found in packages.items() if found},
    }
    print("\n" + MARK + json.dumps(inventory))


if __name__ == "__main__":
    main()
