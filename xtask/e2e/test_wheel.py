"""What pip installs, used from outside the checkout: the command, the package and its plugin."""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
import tools
from playwright.sync_api import expect

MODEL = "HuggingFaceTB/SmolLM2-135M"
(README_TEST,) = re.findall(r"```python\n(.*?)```", (tools.ROOT / "README.md").read_text(), re.S)

MORE_TESTS = """

@pytest.fixture
def faulty(model):
    def mix_rows(module, inputs, output):
        if output.shape[:2] == (4, 1):
            output[3] = output[0]

    with model.model.layers[0].self_attn.o_proj.register_forward_hook(mix_rows):
        yield model


def test_planted(faulty):
    test_logits(faulty)


def test_plain_assert(faulty):
    assert logitdiff.run(faulty, batch=[4], steps=8).verdict == "pass"


class Unforceable(logitdiff.Engine):
    prefill = decode = release = print

    def capabilities(self):
        return logitdiff.Capabilities(forcing=False)


def test_overlooked(model):
    assert not logitdiff.run(Unforceable(), "forced.toml", model=model).findings


def test_expected(model):
    with pytest.raises(logitdiff.Inconclusive):
        logitdiff.run(Unforceable(), "forced.toml", model=model).assert_ok()
"""


def install(folder, requirement, **env):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install"]
    subprocess.run([*pip, requirement], check=True, cwd=folder, env={**os.environ, **env})
    return folder


def python(host, *arguments, cwd):
    """Runs the host's Python, which borrows torch and the test tools from ours."""
    (packages,) = host.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    env = {key: value for key, value in os.environ.items() if not key.startswith("LOGITDIFF")}
    command = [host / "bin" / "python", *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def prebuilt(binary, tmp_path_factory):
    """Variables with which maturin packs the tests' binary, in place of building it again."""
    folder = tmp_path_factory.mktemp("prebuilt")
    cargo = folder / "cargo"
    script = Path(__file__).with_name("prebuilt_cargo.py")
    words = [
        sys.executable,
        script,
        shutil.which("cargo"),
        shutil.copy(binary, folder / "logitdiff"),
    ]
    cargo.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    cargo.chmod(0o755)
    return {"CARGO": str(cargo), "CARGO_TARGET_DIR": str(folder / "target")}


@pytest.fixture(scope="module")
def host(prebuilt, tmp_path_factory):
    """A fresh environment with the wheel."""
    wheels = tmp_path_factory.mktemp("wheels")
    build = [Path(sys.executable).with_name("maturin"), "build", "--out", wheels]
    subprocess.run(build, check=True, cwd=tools.ROOT, env={**os.environ, **prebuilt})
    (wheel,) = wheels.iterdir()
    assert "-py3-none-manylinux_2_" in wheel.name
    return install(tmp_path_factory.mktemp("host"), wheel)


def test_pip_installs_the_repository_by_its_git_url(prebuilt, tiny_model, tmp_path):
    host = install(tmp_path / "host", f"git+{tools.ROOT.as_uri()}", **prebuilt)
    subprocess.run([host / "bin" / "logitdiff", "--version"], check=True)
    # Here nothing is borrowed: the package has only NumPy, and the command is not on PATH.
    (tmp_path / "mine.py").write_text(
        "import logitdiff, numpy, sys\n"
        "report = logitdiff.check([[80, 108]], numpy.full((1, 24), 70), model=sys.argv[1])\n"
        "print(report.verdict, report.data['command'])\n"
    )
    command = [host / "bin" / "python", "mine.py", tiny_model()]
    shown = subprocess.check_output(command, cwd=tmp_path, env={"HOME": tmp_path}, text=True)
    assert shown == f"fail python mine.py {tiny_model()}\n"


def test_record_on_a_pip_host_then_judge_elsewhere(logitdiff, host, tiny_model, tmp_path):
    installed = dataclasses.replace(logitdiff, binary=host / "bin" / "logitdiff")
    bare = {"PATH": host / "bin"}
    assert list(host.glob("lib/*/site-packages/logitdiff/py.typed"))

    shutil.copytree(tiny_model(), tmp_path / "model")
    flags = ["--backend", "sim", "--batch", "1,4", "--steps", "8", "--inject", "row-stride"]
    installed("record", *flags, "--model", "model", "--out", "run", env=bare).expect(0)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    shutil.rmtree(tmp_path / "model")
    judged = installed("judge", moved, "--model", tiny_model(), "--json", env=bare).expect(1)
    whole = logitdiff("run", *flags, "--model", tiny_model(), "--json").expect(1)
    assert judged.json["findings"] == whole.json["findings"] != []
    assert (moved / "report.html").exists()


def assert_pytest_shows_findings(host, model, folder):
    assert len(README_TEST.splitlines()) <= 15
    (folder / "test_mine.py").write_text(README_TEST.replace(MODEL, str(model)) + MORE_TESTS)
    (folder / "forced.toml").write_text(tools.FORCED_ONLY)
    result = python(host, "-m", "pytest", "--junitxml=junit.xml", cwd=folder)
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    failed = {case.get("name"): case for case in cases if case.find("failure") is not None}
    assert failed.keys() == {"test_planted", "test_plain_assert", "test_overlooked"}, result.stdout
    assert "3 failed, 2 passed" in result.stdout
    for name, case in failed.items():
        section = re.search(rf"_ {name} _+\n(.*?)\n(__|==)", result.stdout, re.S)[1]
        shown = "INCONCLUSIVE" if name == "test_overlooked" else "Slot 3 "
        without_progress = re.sub(r"Captured stderr call.*?(\n---|$)", "", section, flags=re.S)
        assert without_progress.count(shown) == 1, section
        assert f"pytest test_mine.py::{name}" in section, section
        page = Path(case.find(".//property[@name='logitdiff_report']").get("value"))
        assert page.exists() and name in page.parent.name and f"{name}: {page}" in result.stdout


def test_the_readme_test_passes_and_fails_with_a_planted_fault(host, tiny_model, tmp_path):
    assert_pytest_shows_findings(host, tiny_model(), tmp_path)


def test_a_notebook_shows_the_page(host, tiny_model, tmp_path, visit):
    cell = (
        "import logitdiff, numpy\n"
        "tokens = numpy.full((1, 24), 70)\n"
        f"logitdiff.check([[80, 108, 97, 110]], tokens, model={str(tiny_model())!r})"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    execute = "from nbclient.cli import main; main()"
    result = python(host, "-c", execute, "--inplace", "mine.ipynb", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    shown = nbformat.read(tmp_path / "mine.ipynb", 4).cells[0].outputs[-1].data
    assert shown["text/plain"].startswith("<Report fail")

    (tmp_path / "cell.html").write_text(f'<link rel="icon" href="data:,">{shown["text/html"]}')
    frame = visit(tmp_path / "cell.html").frame_locator("iframe")
    expect(frame.locator("h1")).to_contain_text("FAIL")
    frame.locator(".jump").first.click()
    expect(frame.locator("#step")).to_be_in_viewport()


@pytest.mark.slow
def test_pip_builds_the_repository_from_cold_and_the_readme_test_runs_as_it_is(tmp_path):
    target = str(tools.TOOLS / "install-build")
    # Cargo takes a fresh clone's sources as unchanged, and would pack an earlier build of ours.
    for built in Path(target).glob("release/.fingerprint/logitdiff-*"):
        shutil.rmtree(built)
    host = install(tmp_path / "host", f"git+{tools.ROOT.as_uri()}", CARGO_TARGET_DIR=target)
    subprocess.run([host / "bin" / "logitdiff", "--version"], check=True)
    assert_pytest_shows_findings(host, MODEL, tmp_path)
