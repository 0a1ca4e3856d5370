"""Makes the corpus on which `scan` is measured, and scores `scan` on it."""

import argparse
import json
import os
import subprocess
import zlib
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

Sample = dict[str, Any]

MOST_FALSE_ALARMS = 0.01
FEWEST_FOUND = 0.95


def half_of(sample: Sample) -> str:
    """All texts from one prompt or one file fall in the same half."""
    return ["tuning", "held-out"][zlib.crc32(sample["group"].encode()) >> 8 & 1]


def save(samples: list[Sample], path: Path) -> None:
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def make(folder: Path, seed: int) -> None:
    import generated
    import written

    samples = [*written.samples(folder.parent / "debian", seed), *generated.samples(seed)]
    for half in ["tuning", "held-out"]:
        save([sample for sample in samples if half_of(sample) == half], folder / f"{half}.jsonl")


def load(folder: Path, seed: int, half: str) -> list[Sample]:
    if not (folder / "held-out.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make(folder, seed)
    return [json.loads(line) for line in (folder / f"{half}.jsonl").read_text().splitlines()]


def scan(samples: list[Sample], folder: Path, *flags: str) -> dict[int, Sample]:
    """The flagged rows, by their place in `samples`."""
    path = folder / "scanned.jsonl"
    save([{key: s[key] for key in ["prompt", "text"] if key in s} for s in samples], path)
    command = [os.environ["LOGITDIFF_BIN"], "scan", str(path), "--json", *flags]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    return {row["slot"]: row for finding in report["findings"] for row in finding["rows"]}


def tabulate(kinds: list[tuple[str, str]], flagged: dict[int, Sample]) -> dict[str, float]:
    """Prints how many texts of each label and kind were flagged, and returns each label's share."""
    rows = [(n, (label, k)) for n, (label, kind) in enumerate(kinds) for k in [kind, "(all)"]]
    totals, hits = Counter(key for _, key in rows), Counter(key for n, key in rows if n in flagged)
    for key, total in sorted(totals.items()):
        print(f"{key[0]:11} {key[1]:40} {hits[key]:4} of {total:4} {hits[key] / total:7.1%}")
    return {key[0]: hits[key] / total for key, total in totals.items() if key[1] == "(all)"}


def score(samples: list[Sample], folder: Path) -> bool:
    flagged = scan(samples, folder)
    shares = tabulate([(s["label"], s.get("fault") or s["source"]) for s in samples], flagged)
    faulted = [n for n in flagged if samples[n].get("fault") and samples[n]["label"] != "unclear"]
    errors = [abs(flagged[n]["onset_char"] - samples[n]["onset_char"]) for n in faulted]
    print(f"The median onset is {median(errors)} characters from where the fault was planted")
    return shares["healthy"] <= MOST_FALSE_ALARMS and shares["degenerate"] >= FEWEST_FOUND


def score_with_model(samples: list[Sample], folder: Path, model: str) -> None:
    """One file for each temperature, as one run would write it. The temperature is not declared."""
    for temperature in sorted({s["temperature"] for s in samples if s["source"] == model}):
        run = [s for s in samples if s["source"] == model and s["temperature"] == temperature]
        print(f"\n{model} at temperature {temperature}")
        kinds = [("faulted" if s["fault"] else "unfaulted", s["label"]) for s in run]
        tabulate(kinds, scan(run, folder, "--model", model))


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask texts", description=__doc__)
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--model", help="score this model's texts with --model instead")
    args = parser.parse_args()
    folder = Path(os.environ["LOGITDIFF_E2E_DIR"]) / "texts"
    drawn = [s for seed in args.seeds for s in load(folder / f"seed-{seed}", seed, args.half)]
    # Healthy greedy outputs are the same for every seed.
    samples = list({(s.get("prompt"), s["text"]): s for s in drawn}.values())
    if args.model:
        score_with_model(samples, folder, args.model)
    elif not score(samples, folder):
        raise SystemExit("scan flags over 1% of healthy texts, or under 95% of degenerate ones")


if __name__ == "__main__":
    main()
