"""Programs that tests and the scorecard install on first use, under target/e2e."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("LOGITDIFF_E2E_DIR", ROOT / "target" / "e2e"))
PACKAGE = ROOT / "harness" / "workers"
# A scenario of which nothing can run on an engine that takes no forced tokens.
FORCED_ONLY = """
batch = [1]
prompts = [{ text = "Hello" }]
workloads = [{ name = "forced", passes = ["forced"] }]
"""


class Unavailable(Exception):
    """Something that a test needs cannot be installed here."""


@contextmanager
def _locked(name: str) -> Iterator[None]:
    TOOLS.mkdir(parents=True, exist_ok=True)
    with open(TOOLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, recipe: object, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills, made again if `recipe` changed or it was left unfinished."""
    folder = TOOLS / name
    with _locked(name):
        stamp = folder / ".recipe"
        if not stamp.exists() or stamp.read_text() != repr(recipe):
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            stamp.write_text(repr(recipe))
    return folder


def _install(*command: str | Path) -> None:
    env = {"UV_NATIVE_TLS": "1", "DEBIAN_FRONTEND": "noninteractive", **os.environ}
    try:
        subprocess.run(command, env=env, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise Unavailable(f"{command[0]} is not installed") from None
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"{command[0]} failed: {error.stderr[-2000:]}") from None


def venv(
    name: str,
    requirements: Sequence[str] = (),
    *,
    no_deps: Sequence[str] = (),
    without: Sequence[str] = (),
    python: str = "3.11",
) -> Path:
    """The Python of a virtual environment.

    `no_deps` come without their own requirements, and `without` are left out though required.
    """
    uv = os.environ.get("UV", "uv")

    def make(folder: Path) -> None:
        _install(uv, "venv", "--python", python, folder)
        install = [uv, "pip", "install", "--python", str(folder / "bin" / "python")]
        if without:
            (folder / "without.txt").write_text("\n".join(without))
            install += ["--excludes", str(folder / "without.txt")]
        if requirements:
            _install(*install, *requirements)
        if no_deps:
            _install(*install, "--no-deps", *no_deps)

    return (
        cached(f"venv-{name}", (requirements, no_deps, python, *without), make) / "bin" / "python"
    )


def conda_program(program: str, package: str) -> Path:
    """A program from a conda-forge package."""

    def make(folder: Path) -> None:
        client = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), "micromamba")
        channel = ["--override-channels", "--channel", "conda-forge"]
        _install(client, "create", "--yes", "--prefix", folder, *channel, package)

    return cached(f"conda-{program}", package, make) / "bin" / program


def debian_program(program: str, *packages: str) -> Path:
    """A program on PATH. Only CI, running as root, installs it where it is missing."""
    with _locked("apt"):
        if not shutil.which(program) and os.environ.get("CI") and os.geteuid() == 0:
            _install("apt-get", "update")
            _install("apt-get", "install", "--yes", "--no-install-recommends", *packages)
    if found := shutil.which(program):
        return Path(found)
    raise Unavailable(f"{program} is not on PATH: install {' and '.join(packages)}")
