import argparse
import os
import re
import tempfile
from pathlib import Path

from . import logs, memory, nights, search, speed, workers
from .process import Bench

# Those that decide our lead over torch.
INSTRUCTIONS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")
PARTS = {
    "scoring": speed.scoring,
    "judging": speed.judging,
    "long-row": nights.long_row,
    "failing-long-row": nights.failing_long_row,
    "search": search.wrong_tensors,
    "damaged-cache": search.damaged_cache,
    "second-night": nights.second_night,
    "failing-rows": nights.failing_rows,
    "gateway-log": logs.growth,
    "shrink": nights.shrinking,
    "cores": nights.cores,
    "granite": workers.granite,
    "tiny-run": workers.tiny_run,
    "families": workers.families,
    "growth": memory.growth,
    "longest-row": memory.longest_row,
    "limited": memory.limited,
    "wide": memory.wide,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    listing = Path("/proc/cpuinfo").read_text()
    cpu = re.findall(r"model name\s*: (.*)", listing)
    instructions = [name for name in INSTRUCTIONS if name in listing.split()]
    parts = parser.parse_args().parts
    print(f"{os.cpu_count()} cores: {next(iter(cpu), 'unknown')}, with {', '.join(instructions)}.")
    print("Run on an idle machine.")
    print("Speed: job, ours, transformers, ratio, memory. Memory: job, time, memory.")
    with tempfile.TemporaryDirectory(dir=os.environ["LOGITDIFF_E2E_DIR"]) as folder:
        bench = Bench(Path(os.environ["LOGITDIFF_BIN"]), Path(folder))
        for part in parts:
            PARTS[part](bench)


main()
