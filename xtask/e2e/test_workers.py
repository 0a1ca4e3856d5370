"""Workers that chatter, fail, die or hang, and a harness that is stopped while they run."""

import fcntl
import os
import shlex
import signal
import sys
import time

import pytest
import tools

# The body of `load` is the test's own. `hold` takes a lock that only this process and its
# descendants keep, so the lock is free exactly when they are all gone.
WORKER = """
import ctypes, fcntl, os, subprocess, time
from logitdiff import serve
from logitdiff.engine import Loader

def hold():
    lock = open("lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    subprocess.Popen(["sh", "-c", "trap '' TERM; touch held; sleep 600"], pass_fds=[lock.fileno()])
    time.sleep(600)

class Broken(Loader):
    def load(self, shape):
        {body}

serve(Broken)
"""


@pytest.fixture
def broken(tiny_model, tmp_path):
    def arguments(body):
        (tmp_path / "worker.py").write_text(WORKER.format(body=body))
        command = shlex.join(["env", f"PYTHONPATH={tools.PACKAGE}", sys.executable, "worker.py"])
        flags = ["--model", tiny_model(), "--batch", "4", "--out", "run", "--json"]
        return ["run", "--backend", "exec", "--command", command, *flags]

    return arguments


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def all_gone(folder):
    with open(folder / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_the_example_passes_through_a_prefix_that_prints_a_banner(logitdiff, tiny_model):
    prefix = ["sh", "-c", 'printf "Welcome to the host"; exec "$@"', "prefix"]
    command = shlex.join([*prefix, sys.executable, str(tools.PACKAGE / "example.py")])
    flags = ["--model", tiny_model(), "--batch", "4", "--steps", "16"]
    logitdiff("run", "--backend", "exec", "--command", command, *flags).expect(0)


@pytest.mark.slow
def test_the_example_conforms_and_a_copy_that_keeps_old_caches_does_not(
    logitdiff, tiny_model, tmp_path
):
    example = (tools.PACKAGE / "example.py").read_text()
    command = [
        "conformance",
        "--command",
        f"env PYTHONPATH={tools.PACKAGE} python3 worker.py",
        "--model",
        tiny_model(),
    ]
    for source, code in [(example, 0), (example.replace("del self.caches[slot]", "pass"), 1)]:
        (tmp_path / "worker.py").write_text(source)
        logitdiff(*command).expect(code)


def test_a_python_that_is_missing_or_lacks_torch_exits_3(logitdiff, tiny_model, venv):
    for python, advice in [("/no/such/python", "--python"), (venv("bare"), "pip install torch")]:
        flags = ["--model", tiny_model(), "--python", python]
        assert advice in logitdiff("run", "--backend", "transformers", *flags).expect(3).stdout


@pytest.mark.parametrize(
    ("body", "kind", "shown"),
    [
        ("ctypes.string_at(0)", "crash", "SIGSEGV"),
        ("bytearray(1 << 60)", "out-of-memory", "MemoryError"),
        ("import no_such_sdk", "missing", "no_such_sdk"),
        ("with self.reporter.phase('compile', 'Compiling'): 1 / 0", "compile", "ZeroDivisionError"),
        ("os.write(1, b'@logitdiff from C'); os._exit(9)", "crash", "@logitdiff from C"),
    ],
)
def test_a_failure_is_reported_as_its_kind(logitdiff, broken, body, kind, shown):
    result = logitdiff(*broken(body)).expect(3)
    assert result.json["verdict"] == "error"
    assert f'"kind": "{kind}"' in result.stdout and shown in result.stdout


def test_a_hang_shows_where_it_was_and_leaves_no_child(logitdiff, broken, tmp_path):
    result = logitdiff(*broken("hold()"), "--timeout", "4").expect(3)
    assert '"kind": "hang"' in result.stdout and "in hold" in result.stdout
    eventually(lambda: all_gone(tmp_path))


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_the_harness_leaves_no_child(logitdiff, broken, tmp_path, stop, code):
    with logitdiff.start(*broken("hold()")) as harness:
        try:
            eventually((tmp_path / "held").exists)
            assert not all_gone(tmp_path)
        finally:
            os.kill(harness.pid, stop)
    assert harness.returncode == code
    eventually(lambda: all_gone(tmp_path))
    if stop == signal.SIGINT:
        assert not list(tmp_path.rglob(".partial-*"))
