"""Confirms bugs: the bad release must be far from the truth, and the fixed release must agree."""

import argparse
import sys

from . import catalogue, confirm

WRONG_NATS = 0.1
RIGHT_NATS = 0.02
"""Rounding stays below this, even in llama.cpp's f16 cache."""


def is_confirmed(bug: catalogue.Bug) -> bool:
    bad = confirm.error(bug, bug.bad)
    confirmed = bad > WRONG_NATS
    line = f"{bug.name}: {bug.engine} {bug.bad} is off by {bad:.2g} nats"
    if bug.fixed:
        fixed = confirm.error(bug, bug.fixed)
        confirmed &= fixed < RIGHT_NATS
        line += f", {bug.fixed} by {fixed:.2g}"
    print(f"{line}: {'confirmed' if confirmed else 'NOT CONFIRMED'}", flush=True)
    return confirmed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scorecard.real", description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", help="a bug, or tuning or report")
    names = parser.parse_args().names
    choices = {half: catalogue.load(half) for half in catalogue.HALVES}
    choices |= {bug.name: [bug] for half in choices.values() for bug in half}
    for name in names:
        if name not in choices:
            parser.error(f"no bug is named {name!r}; the names are in tuning.toml and report.toml")
    results = [is_confirmed(bug) for name in names for bug in choices[name]]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
