"""Healthy texts that people wrote: code, tables, lists, verse and many languages."""

import os
import random
import re
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Sample = dict[str, Any]

LANGUAGES = ["bg", "br", "cs", "de", "eo", "es", "ga", "it", "pl", "ru", "zh"]
DEBIAN_PACKAGES = ["vim-runtime", "fortunes", *(f"fortunes-{code}" for code in LANGUAGES)]
TABLE = re.compile(r"(?:^\|.*\n){4,}", re.MULTILINE)
LIST = re.compile(r"(?:^ *(?:[-*]|\d+\.) .*\n){5,}", re.MULTILINE)


def unpack_debian(folder: Path) -> Path:
    if not (folder / "usr").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", *DEBIAN_PACKAGES], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, folder], check=True)
    return folder / "usr" / "share"


def read(paths: Iterable[Path]) -> Iterator[tuple[str, str]]:
    for path in sorted(paths):
        if path.is_file() and not path.is_symlink():
            try:
                yield "/".join(path.parts[-2:]), path.read_text(encoding="utf-8")
            except UnicodeDecodeError:
                continue


def excerpts(files: Iterable[tuple[str, str]], each: int, rng: random.Random) -> list[Any]:
    """From the start of a line to anywhere, as an output is cut by its token limit."""
    found = []
    for name, text in files:
        for _ in range(each if len(text) > 2000 else 0):
            start = text.rfind("\n", 0, rng.randrange(len(text) - 1000)) + 1
            found.append((name, text[start : start + rng.randint(150, 900)]))
    return found


def fortunes(paths: Iterable[Path]) -> list[Any]:
    plain = ((name, re.sub(r"\x1b\[[\d;]*m|.\x08", "", text)) for name, text in read(paths))
    entries = ((name, entry) for name, text in plain for entry in text.split("\n%\n")[1:])
    return [(f"{name} {n}", entry) for n, (name, entry) in enumerate(entries) if len(entry) > 60]


def samples(folder: Path, seed: int) -> Iterator[Sample]:
    rng = random.Random(seed)
    share = unpack_debian(folder)
    jar = share / "games" / "fortunes"
    library, packages = (Path(sysconfig.get_path(name)) for name in ["stdlib", "purelib"])
    headers = rng.sample(sorted(packages.glob("torch/include/c10/**/*.h")), 150)
    crates = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo")) / "registry" / "src"
    readmes = list(read([*packages.glob("*.dist-info/METADATA"), *crates.glob("*/*/README.md")]))
    foreign = [path for path in jar.glob("*/*") if "off" not in path.parts]
    sources = {
        "code": (300, excerpts(read([*library.glob("*.py"), *headers]), 2, rng)),
        "tables": (100, [(name, t[:900]) for name, text in readmes for t in TABLE.findall(text)]),
        "lists": (100, [(name, t[:900]) for name, text in readmes for t in LIST.findall(text)]),
        "verse": (200, fortunes([jar / "songs-poems", jar / "tang300", jar / "song100"])),
        "sayings in other languages": (300, fortunes(foreign)),
        "manuals in other languages": (
            300,
            excerpts(read(share.glob("vim/*/tutor/*.utf-8")), 12, rng),
        ),
    }
    for source, (count, found) in sources.items():
        for group, text in rng.sample(found, min(count, len(found))):
            yield {"source": source, "group": group, "text": text, "label": "healthy"}
