"""Workers that are forked from one process, which spares each the import of transformers."""

import os
import runpy
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

CONNECT = (
    "import socket, sys; link = socket.socket(socket.AF_UNIX); link.connect({!r}); "
    "socket.send_fds(link, [sys.argv[-1].encode()], [0, 1, 2]); link.recv(1)"
)


@contextmanager
def program(script: str = __file__) -> Iterator[Path]:
    """An executable that has `script`'s server run a worker. The default one serves as a Python."""
    with tempfile.TemporaryDirectory() as folder:
        address, client = f"{folder}/socket", Path(folder, "python")
        client.write_text(f"#!{sys.executable} -S\n{CONNECT.format(address)}\n")
        client.chmod(0o755)
        with subprocess.Popen([sys.executable, script, address], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout and server.stdout.readline() == b"ready\n"
                yield client
            finally:
                server.kill()


def import_libraries() -> None:
    sys.path.insert(0, str(Path(__file__).parents[2] / "harness" / "workers"))
    import torch
    import transformers

    torch.set_num_threads(1)
    for family in ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma3", "Phi3", "AutoModel"]:
        getattr(transformers, f"{family}ForCausalLM")


def listen(address: str, work: Callable[[str], object]) -> None:
    """`work` gets the last argument of each client, and its standard streams."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    print("ready", flush=True)
    while True:
        link, _ = listener.accept()
        argument, streams, *_ = socket.recv_fds(link, 4096, 3)
        if os.fork() == 0:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            try:
                work(argument.decode())
            finally:
                os._exit(0)
        for stream in streams:
            os.close(stream)
        link.close()


if __name__ == "__main__":
    import_libraries()
    listen(sys.argv[1], lambda module: runpy.run_module(module, run_name="__main__"))
