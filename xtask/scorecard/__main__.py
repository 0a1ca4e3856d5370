import argparse
import hashlib
import math
import os
import time
from pathlib import Path

from . import (
    coarse,
    experts,
    healthy,
    kinds,
    located,
    logprobs,
    planted,
    regions,
    resampling,
    strengths,
    table,
)
from .bench import Bench, Jobs
from .prompts import SETS
from .real import runs as real


def blind_jobs(bench: Bench) -> Jobs:
    # Importing torch is slow, so only the parts that need it do.
    from .blind import runs

    return runs.jobs(bench)


PARTS = {
    "real": real.jobs,
    "simulated": healthy.simulated_jobs,
    "drawn": kinds.drawn_jobs,
    "planted": planted.jobs,
    "references": planted.reference_jobs,
    "blind": blind_jobs,
    "independent": healthy.independent_jobs,
    "independent-tiny": healthy.tiny_jobs,
    "independent-experts": experts.healthy_jobs,
    "experts": experts.jobs,
    "regions": regions.jobs,
    "logprobs-healthy": logprobs.healthy_jobs,
    "logprobs-planted": logprobs.planted_jobs,
    "coarse": coarse.jobs,
    "uniform": coarse.uniform_jobs,
    "accepted": coarse.accepted_jobs,
    "located": located.jobs,
    "no-edit": located.no_edit_jobs,
    "strengths": strengths.jobs,
    "kinds": kinds.real_jobs,
}
FIXTURES = {"statistics": resampling.jobs}


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask scorecard")
    parser.add_argument("--set", choices=SETS, default="report", help="the prompts and seeds")
    parser.add_argument("--parts", nargs="*", choices=PARTS | FIXTURES, default=list(PARTS))
    parser.add_argument("--only", default="", help="run only the jobs whose name holds this")
    parser.add_argument("--seconds", type=float, default=math.inf, help="then start no more jobs")
    args = parser.parse_args()

    binary = Path(os.environ["LOGITDIFF_BIN"])
    home = Path(os.environ["LOGITDIFF_E2E_DIR"]).parent / "scorecard" / args.set
    # Results of different builds are never mixed.
    results = home / hashlib.sha256(binary.read_bytes()).hexdigest()[:12]
    bench = Bench(
        binary, SETS[args.set], home / "inputs", results, args.only, time.monotonic() + args.seconds
    )
    for part in args.parts:
        bench.run(part, (PARTS | FIXTURES)[part](bench))
    print(f"\n{table.render(bench)}\nEach job's result is in {results}")


main()
