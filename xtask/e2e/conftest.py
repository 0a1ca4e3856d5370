"""Fixtures for every end-to-end test. `tools` installs other environments and programs."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import tools
from playwright.sync_api import sync_playwright

# Without bytecode, which some machines turn off, each import of torch takes several times longer.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
sys.pycache_prefix = os.environ.setdefault("PYTHONPYCACHEPREFIX", str(tools.TOOLS / "bytecode"))

# Tests run side by side, and threads that wait for each other by spinning would starve them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

PHONE = {"width": 380, "height": 700}


def assert_fits_a_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test that cannot run is skipped with its reason, except in CI, where it fails."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(tools.Unavailable):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], str(call.excinfo.value))
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"this test must run in CI: {report.longrepr[2]}"
    return report


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def expect(self, code):
        assert self.code == code, f"exit {self.code}\n{self.stderr[-4000:]}\n{self.stdout[:4000]}"
        return self


@dataclass
class Runner:
    """Runs the binary in `cwd`, where `python3` is the Python that runs the tests."""

    binary: Path
    cwd: Path
    cache: Path

    def start(self, *args, env=None):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        environment = {
            # Models stay in the user's Hub cache, while logitdiff's own cache starts empty.
            "HF_HOME": user_cache / "huggingface",
            **os.environ,
            "PATH": path,
            "XDG_CACHE_HOME": self.cache,
            **(env or {}),
        }
        return subprocess.Popen(
            [self.binary, *map(str, args)],
            cwd=self.cwd,
            env={name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *args, env=None, timeout=1800):
        with self.start(*args, env=env) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            finally:
                process.kill()
        return Result(process.returncode, stdout, stderr)


@pytest.fixture(scope="session")
def binary():
    default = tools.ROOT / "target" / "release" / "logitdiff"
    path = Path(os.environ.get("LOGITDIFF_BIN", default)).resolve()
    assert path.exists(), f"{path} is not built: run these tests with `cargo xtask e2e`"
    return path


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def logitdiff(binary, tmp_path, cache_dir):
    """`logitdiff("run", ..., "--json").expect(0).json`, in the test's `tmp_path`."""
    return Runner(binary, tmp_path, cache_dir)


@pytest.fixture(scope="session")
def tiny_model(binary, tmp_path_factory, cache_dir):
    """`tiny_model("gpt2")` is a folder with a seeded random model, shared between tests."""

    @functools.cache
    def make(family="llama", seed=0):
        folder = tmp_path_factory.mktemp(f"{family}-{seed}-")
        run = Runner(binary, folder, cache_dir)
        run("tiny-model", folder / "model", "--family", family, "--seed", seed).expect(0)
        return folder / "model"

    return make


@pytest.fixture(scope="session")
def simulate(binary, tiny_model, tmp_path_factory, cache_dir):
    """`simulate(1, "--inject", ...)` is the folder and report of a run that exits with 1."""
    runs = {}

    def run(code, *flags):
        if flags not in runs:
            out = tmp_path_factory.mktemp("run")
            command = ["run", "--backend", "sim", "--model", tiny_model(), "--out", out, "--json"]
            runs[flags] = out, Runner(binary, out, cache_dir)(*command, *flags).expect(code).json
        return runs[flags]

    return run


@pytest.fixture
def row_stride(simulate):
    return simulate(1, "--batch", "1,4", "--steps", "12", "--inject", "row-stride")


@pytest.fixture(scope="session")
def venv():
    """`venv("old", ["torch", "transformers==4.44.2"])` is that environment's Python."""
    return tools.venv


@pytest.fixture(scope="session")
def browser():
    chromium = tools.debian_program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a file offline. The test fails on any console message, or any request for more."""
    problems, contexts = [], []

    def open_file(path, address="", **options):
        size = {"width": 1280, "height": 800}
        contexts.append(browser.new_context(**{"viewport": size, "offline": True, **options}))
        page = contexts[-1].new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda sent: sent.is_navigation_request() or problems.append(sent.url))
        page.goto(path.as_uri() + address)
        return page

    yield open_file
    for context in contexts:
        context.close()
    assert problems == []
