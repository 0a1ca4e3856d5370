"""The wheel installs with pip alone, and claims only hosts that can run it."""

import dataclasses
import runpy
import shutil
import subprocess
import sys

import pytest
import tools

SCRIPT = tools.ROOT / "xtask" / "build_wheel.py"


def test_record_on_a_pip_host_then_judge_elsewhere(logitdiff, binary, tiny_model, tmp_path):
    subprocess.run([sys.executable, SCRIPT, binary, tmp_path / "wheels"], check=True)
    (wheel,) = (tmp_path / "wheels").iterdir()
    assert "manylinux_2_" in wheel.name
    host = tmp_path / "host"
    subprocess.run([sys.executable, "-m", "venv", host], check=True)
    subprocess.run([host / "bin" / "pip", "install", "--no-index", wheel], check=True)
    installed = dataclasses.replace(logitdiff, binary=host / "bin" / "logitdiff", cwd=host)
    bare = {"PATH": host / "bin"}
    assert installed("--version").stdout.split()[1] == wheel.name.split("-")[1]

    shutil.copytree(tiny_model(), host / "model")
    flags = ["--backend", "sim", "--batch", "1,4", "--steps", "8", "--inject", "row-stride"]
    installed("record", *flags, "--model", "model", "--out", "run", env=bare).expect(0)
    moved = shutil.move(host / "run", tmp_path / "moved")
    shutil.rmtree(host / "model")
    judged = installed("judge", moved, "--model", tiny_model(), "--json", env=bare).expect(1)
    whole = logitdiff("run", *flags, "--model", tiny_model(), "--json").expect(1)
    assert judged.json["findings"] == whole.json["findings"] != []
    assert (moved / "report.html").exists()


@pytest.mark.parametrize(
    ("libraries", "versions", "tags"),
    [
        (["libc.so.6", "libgcc_s.so.1"], ["2.2.5", "2.34", "2.9"], ["manylinux_2_34_aarch64"]),
        (["libc.so.6"], ["2.3"], ["manylinux_2_17_aarch64"]),
        (["libc.so.6"], ["2.34", "ABI_DT_RELR"], ["manylinux_2_36_aarch64"]),
        (["libc.so.6"], ["2.34", "PRIVATE"], ["linux_aarch64"]),
        (["libc.so.6", "libssl.so.3"], ["2.34"], ["linux_aarch64"]),
        (["libc.musl-aarch64.so.1"], [], ["linux_aarch64"]),
        ([], [], ["manylinux_2_17_aarch64", "musllinux_1_1_aarch64"]),
    ],
)
def test_the_tag_follows_what_the_binary_needs(libraries, versions, tags):
    lines = ["Machine: AArch64"]
    lines += [f" 0x01 (NEEDED) Shared library: [{name}]" for name in libraries]
    lines += [f" 0x10: Name: GLIBC_{version}  Flags: none" for version in versions]
    assert runpy.run_path(str(SCRIPT))["platform_tags"]("\n".join(lines)) == tags
