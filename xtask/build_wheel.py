"""Packs a Linux logitdiff binary as a wheel: build_wheel.py BINARY OUT_DIR.

pip puts the binary on PATH as it is, so running it starts no Python. The platform tag is read
from the binary, so pip refuses a host on which it would not start.
"""

from __future__ import annotations

import base64
import hashlib
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MACHINES = {"Advanced Micro Devices X86-64": "x86_64", "AArch64": "aarch64"}
# The oldest glibc that both Rust and the aarch64 tags support.
OLDEST_GLIBC = 17
# The glibc that brought each version which has no number in its name.
UNNUMBERED = {"GLIBC_ABI_DT_RELR": 36}
ON_EVERY_HOST = re.compile(
    r"lib(c|m)\.so\.6|lib(gcc_s|rt|util)\.so\.1|libdl\.so\.2|libpthread\.so\.0|ld-linux-.*"
)


def platform_tags(elf: str) -> list[str]:
    """The tags that a binary may claim, given what `readelf` prints of it."""
    machine = next((tag for name, tag in MACHINES.items() if name in elf), None)
    if machine is None:
        sys.exit("error: wheels are built only for Linux on x86-64 and AArch64")
    libraries = re.findall(r"\(NEEDED\).*\[(.+)\]", elf)
    if not libraries:
        return [f"manylinux_2_{OLDEST_GLIBC}_{machine}", f"musllinux_1_1_{machine}"]
    versions = re.findall(r"Name: (GLIBC_\S+)", elf)
    numbered = [re.match(r"GLIBC_2\.(\d+)", name) for name in versions if name not in UNNUMBERED]
    if not versions or not all(numbered) or not all(map(ON_EVERY_HOST.fullmatch, libraries)):
        # This tag promises nothing of other hosts.
        return [f"linux_{machine}"]
    needed = [int(found[1]) for found in numbered if found]
    needed += [UNNUMBERED[name] for name in versions if name in UNNUMBERED]
    return [f"manylinux_2_{max(OLDEST_GLIBC, *needed)}_{machine}"]


def read_elf(binary: Path) -> str:
    command = ["readelf", "--wide", "--file-header", "--dynamic", "--version-info", str(binary)]
    try:
        env = {**os.environ, "LC_ALL": "C"}
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout
    except FileNotFoundError:
        sys.exit("error: readelf is not on PATH: install binutils")
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {binary} is not a Linux program: {error.stderr.strip()}")


def manifest_value(manifest: str, key: str) -> str:
    # tomllib needs Python 3.11, and an old build host is what makes a wheel portable.
    return re.findall(rf'^{key} = "(.*)"$', (ROOT / manifest).read_text("utf-8"), re.MULTILINE)[0]


def metadata(version: str) -> str:
    fields = {
        "Metadata-Version": "2.4",
        "Name": "logitdiff",
        "Version": version,
        "Summary": manifest_value("harness/Cargo.toml", "description"),
        "License-Expression": manifest_value("Cargo.toml", "license"),
        "License-File": "LICENSE",
    }
    return "".join(f"{name}: {value}\n" for name, value in fields.items())


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def build(binary: Path, out: Path) -> Path:
    platforms = platform_tags(read_elf(binary))
    version = manifest_value("Cargo.toml", "version")
    stem = f"logitdiff-{version}"
    program, info = f"{stem}.data/scripts/logitdiff", f"{stem}.dist-info"
    about = "Wheel-Version: 1.0\nGenerator: logitdiff-xtask\nRoot-Is-Purelib: false\n"
    about += "".join(f"Tag: py3-none-{platform}\n" for platform in platforms)
    contents = {
        program: binary.read_bytes(),
        f"{info}/METADATA": metadata(version).encode(),
        f"{info}/WHEEL": about.encode(),
        f"{info}/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
    }
    record = "".join(record_line(name, content) for name, content in contents.items())
    contents[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    out.mkdir(parents=True, exist_ok=True)
    wheel = out / f"{stem}-py3-none-{'.'.join(platforms)}.whl"
    partial = wheel.with_suffix(".partial")
    with zipfile.ZipFile(partial, "w") as archive:
        for name, content in contents.items():
            # Entries keep the default date, so one binary always gives the same wheel.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if name == program else 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    partial.replace(wheel)
    return wheel


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(build(Path(sys.argv[1]), Path(sys.argv[2])))
