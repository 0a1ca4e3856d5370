"""A process that is a worker, and nothing else."""

from __future__ import annotations

import faulthandler
import json
import os
import queue
import signal
import sys
import threading
import traceback
from typing import Any, BinaryIO, NoReturn

from .adapt import loader_of
from .server import Server
from .wire import Channel


def serve(engine: Any) -> NoReturn:
    """Makes this process a worker for `logitdiff run --backend exec`, and exits when it is done.

    `engine` is an `Engine` or a transformers model. It may also be a class or function that makes
    one from a `Setup`, which spares loading it in the process that is only asked for its versions.
    """
    make_loader = loader_of(engine)
    incoming, replies = _take_standard_streams()
    server = Server(Channel(replies), make_loader)
    # The log then shows where a crash in C happened, or where a hang was when it was stopped.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    requests: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_read, args=(incoming, requests), daemon=True).start()
    try:
        server.serve(iter(requests.get, None))
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        server.fail(error)
        requests.get()
        sys.exit(1)
    sys.exit(0)


def _take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Afterwards descriptor 1 leads to the log and 0 is empty, for C code and children too."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()
    sys.stdout = sys.stderr
    return streams


def _read(incoming: BinaryIO, requests: queue.Queue[bytes]) -> None:
    for line in incoming:
        requests.put(line)
        if json.loads(line).get("type") == "close":
            return
    # The harness is gone. Its signals do not cross ssh or a container, so stop even mid-compile.
    if os.getsid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
