"""Serves a bug's model on the loopback address, with the flags that its user would pass."""

import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import checkpoints, releases
from .catalogue import Bug

START_SECONDS = 300


def command(bug: Bug, release: str) -> list[str]:
    if bug.engine == "llama.cpp":
        start = [str(releases.llama_server(release)), "-m", str(checkpoints.gguf(bug))]
    else:
        start = [
            *("env", "VLLM_CPU_KVCACHE_SPACE=1", "VLLM_HOST_IP=127.0.0.1", "VLLM_NO_USAGE_STATS=1"),
            *releases.vllm_server(release),
            *("--model", str(checkpoints.checkpoint(bug))),
            *("--dtype", "float32", "--enforce-eager"),
        ]
    return [*start, *bug.options.get("flags", [])]


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


@contextmanager
def serving(bug: Bug, release: str) -> Iterator[str]:
    """Yields the server's URL, without `/v1`."""
    start = command(bug, release)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(
            [*start, "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{bug.engine} {release} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
