"""Times a process, and watches its anonymous memory."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Usage:
    seconds: float
    megabytes: float
    """The most anonymous memory seen, workers included, sampled every 10 ms. Mapped weights are
    not anonymous."""
    with_mapped: float
    """That, and the mapped pages of the process that has most: they all map the same weights."""
    output: str
    until: float
    """Seconds until the awaited file was there."""


def statuses(pid: int) -> str:
    """Of a process and its children."""
    children = (it.read_text() for it in Path(f"/proc/{pid}/task").glob("*/children"))
    return "".join(
        Path(f"/proc/{it}/status").read_text() for it in [pid, *"".join(children).split()]
    )


def measure(
    *command: object, cache: Path | None = None, code: int = 0, awaited: Path | None = None
) -> Usage:
    env = dict(os.environ)
    if cache:
        home = Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        env = {"HF_HOME": str(home / "huggingface"), **env, "XDG_CACHE_HOME": str(cache)}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started, peak, mapped, until = time.perf_counter(), 0, 0, 0.0
        process = subprocess.Popen(list(map(str, command)), env=env, stdout=out, stderr=errors)
        while process.poll() is None:
            with suppress(OSError):
                status = statuses(process.pid)
                peak = max(peak, sum(map(int, re.findall(r"RssAnon:\s+(\d+)", status))))
                mapped = max([mapped, *map(int, re.findall(r"RssFile:\s+(\d+)", status))])
            if awaited and not awaited.exists():
                until = time.perf_counter() - started
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        out.seek(0), errors.seek(0)
        if process.returncode != code:
            raise RuntimeError(f"{command}: {process.returncode}\n{errors.read()}\n{out.read()}")
        return Usage(seconds, peak * 1024 / 1e6, (peak + mapped) * 1024 / 1e6, out.read(), until)


@dataclass
class Bench:
    binary: Path
    folder: Path
    lines: list[str] = field(default_factory=list)

    def logitdiff(
        self,
        *args: object,
        cache: str = "cache",
        code: int = 0,
        awaited: Path | None = None,
        remembers: bool = False,
    ) -> Usage:
        """Unless it `remembers`, no free row of an earlier call is in the cache."""
        if not remembers:
            shutil.rmtree(self.folder / cache / "logitdiff/recent", ignore_errors=True)
        return measure(self.binary, *args, cache=self.folder / cache, code=code, awaited=awaited)

    def note(self, *cells: object) -> None:
        self.lines.append("| " + " | ".join(map(str, cells)) + " |")
        print(self.lines[-1], flush=True)
