"""Neuron stacks that run on a CPU, for `logitdiff run --backend neuron --python PYTHON`.

Each function gives that Python, and the variables to add to logitdiff's environment. The host
then seems to have one device with two cores. More variables plant faults:

STAND_IN_BAD_SLOTS=2,31    prompts land one place too far in these slots of the cache
STAND_IN_UNCOMPILABLE=4    the compiler fails at this batch size
STAND_IN_HOLDER=77         this process holds the cores
STAND_IN_CORES=4           the device has this many, as Trainium2 does
"""

import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import tools

STAND_INS = Path(__file__).resolve().parent / "stand_ins"
SDK_2_19 = {
    "neuronx-cc": "2.14.213.0",
    "torch-neuronx": "2.1.2.2.2.0",
    "libneuronxla": "2.0.2335",
    "torch-xla": "2.1.3",
}
SDK_2_26 = {
    "neuronx-cc": "2.21.33363.0",
    "torch-neuronx": "2.8.0.2.10.16998",
    "libneuronxla": "2.2.12677.0",
    "torch-xla": "2.8.1",
    "neuronx-distributed": "0.15.22404",
}


class Stack(NamedTuple):
    python: Path
    env: dict[str, str]


def optimum_neuron() -> Stack:
    """The real optimum-neuron wheel and its model code, over stand-ins for AWS's own packages."""
    pins = [
        "optimum==2.0.0",
        "transformers==4.57.6",
        "tokenizers==0.22.2",
        "huggingface-hub==0.36.2",
    ]
    wheels = site_packages("optimum-neuron-0.4.5", ["optimum-neuron==0.4.5", *pins])
    return stack([wheels, STAND_INS / "nxd"], SDK_2_26)


def optimum_chunked() -> Stack:
    return stack([STAND_INS / "optimum_chunked"], SDK_2_26 | {"optimum-neuron": "0.4.6.dev4"})


def nxdi(compiler: str = SDK_2_26["neuronx-cc"]) -> Stack:
    own = {"neuronx-distributed-inference": "0.6.10598", "neuronx-cc": compiler}
    return stack([STAND_INS / "nxdi"], SDK_2_26 | own)


def transformers_neuronx(version: str = "0.11.351") -> Stack:
    return stack([STAND_INS / "tnx"], SDK_2_19 | {"transformers-neuronx": version})


def optimum_legacy() -> Stack:
    own = {"transformers-neuronx": "0.11.351", "optimum-neuron": "0.0.24"}
    return stack([STAND_INS / "optimum_legacy", STAND_INS / "tnx"], SDK_2_19 | own)


def site_packages(name: str, wheels: Sequence[str]) -> Path:
    """A folder with just these wheels, which saves installing another torch beside them."""
    [folder] = tools.venv(name, no_deps=wheels).parents[1].glob("lib/*/site-packages")
    return folder


def seemingly_installed(versions: Mapping[str, str]) -> Path:
    """A folder with these packages' metadata, and none of their code."""

    def write(folder: Path) -> None:
        folder.mkdir()
        for name, version in versions.items():
            info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    digest = hashlib.sha256(repr(versions).encode()).hexdigest()[:12]
    return tools.cached(f"neuron-versions-{digest}", versions, write)


def stack(folders: Sequence[Path], versions: Mapping[str, str]) -> Stack:
    """This Python, with `folders` before its own packages."""
    modules = [*folders, STAND_INS / "sdk", seemingly_installed(versions)]
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, modules)),
        "PATH": os.pathsep.join([str(STAND_INS / "sdk" / "bin"), os.environ["PATH"]]),
        # Or accelerate, where it is installed, would import more of torch-xla than has a stand-in.
        "USE_TORCH_XLA": "0",
    }
    return Stack(Path(sys.executable), env)
