"""Stands in for cargo under maturin: prebuilt_cargo.py CARGO BINARY ARGUMENTS...

A build is answered with BINARY, which spares the packaging tests a cold release build. All
else goes to the real cargo.
"""

import json
import os
import subprocess
import sys


def main(cargo: str, binary: str, *arguments: str) -> None:
    if arguments[0] not in ("rustc", "build"):
        os.execv(cargo, [cargo, *arguments])
    metadata = json.loads(subprocess.check_output([cargo, "metadata", "--no-deps"]))
    (package,) = [package for package in metadata["packages"] if package["name"] == "logitdiff"]
    (target,) = [target for target in package["targets"] if target["kind"] == ["bin"]]
    profile = {"opt_level": "3", "debug_assertions": False, "overflow_checks": False, "test": False}
    artifact = {
        "reason": "compiler-artifact",
        "package_id": package["id"],
        "manifest_path": package["manifest_path"],
        "target": target,
        "profile": profile,
        "features": [],
        "filenames": [binary],
        "executable": binary,
        "fresh": True,
    }
    print(json.dumps(artifact))


if __name__ == "__main__":
    main(*sys.argv[1:])
