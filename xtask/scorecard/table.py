"""The scorecard in Markdown, from whatever results are saved."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import comb
from statistics import median

from . import peers, planted
from .bench import Bench, Json
from .experts import REFERENCES
from .kinds import GRADUAL

OURS = "logitdiff"


def markdown(header: list[str], lines: Iterable[list[object]]) -> str:
    cells: list[Iterable[object]] = [header, ["---"] * len(header), *lines]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in cells) + "\n"


def share(runs: list[Json], test: Callable[[Json], object]) -> str:
    return f"{sum(bool(test(run)) for run in runs)} of {len(runs)}"


def grouped(runs: list[Json], key: Callable[[Json], str]) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


class Limits:
    """Each peer's tightest limit that fails no healthy run: one for all models, or one for each."""

    def __init__(self, healthy: list[Json], by_model: bool) -> None:
        self.key = (lambda run: run["model"]) if by_model else (lambda run: "")
        self.healthy = grouped(healthy, self.key)

    def catches(self, peer: str, run: Json, horizon: int = -1) -> bool:
        scores = [other["peers"][peer]["scores"][horizon] for other in self.healthy[self.key(run)]]
        return bool(scores) and run["peers"][peer]["scores"][horizon] > max(scores)


def real_bugs(bench: Bench) -> str:
    """What the findings name stands beside the truth, for a reader to compare."""

    def outcome(run: Json) -> str:
        others = [f"{it} in `{name}`" for name, it in run["verdicts"].items() if it != "pass"]
        return f"{run['release']}: {', '.join(others) or 'pass'}"

    def named(finding: Json) -> list[str]:
        place = finding["location"] or {}
        return [it for it in (finding["cause"], place.get("config"), place.get("module")) if it]

    def line(bug: str, runs: list[Json]) -> list[object]:
        bad, *fixed = sorted(runs, key=lambda run: run["is_fixed"])
        names = dict.fromkeys(name for finding in bad["findings"] for name in named(finding))
        return [bug, outcome(bad), *([*map(outcome, fixed)] or "-"), bad["truth"], ", ".join(names)]

    bugs = grouped(bench.saved("real"), lambda run: run["bug"])
    header = ["Real bug", "Bad release", "Fixed release", "Truth", "Named"]
    return markdown(header, (line(*bug) for bug in bugs.items()))


def false_alarms(bench: Bench) -> str:
    independent = bench.saved("independent") + bench.saved("independent-tiny")
    independent += bench.saved("independent-experts")
    groups = {"`sim`, tiny models": bench.saved("simulated")}
    groups |= grouped(independent + bench.saved("logprobs-healthy"), lambda run: run["engine"])
    lines: list[list[object]] = [
        [name, share(runs, lambda run: run["alarm"]), f"{max(run['level'] for run in runs):.2f}"]
        for name, runs in groups.items()
        if runs
    ]
    alarms = sum(run["alarm"] for run in independent)
    bound = f"Independent engines: under {upper_bound(alarms, len(independent)):.1%}, at 95%.\n"
    return markdown(["Healthy runs", "Alarms", "Highest level"], lines) + "\n" + bound


def upper_bound(alarms: int, runs: int) -> float:
    """One-sided Clopper-Pearson."""

    def chance(rate: float) -> float:
        return sum(comb(runs, n) * rate**n * (1 - rate) ** (runs - n) for n in range(alarms + 1))

    return next((n / 10**4 for n in range(10**4) if chance(n / 10**4) < 0.05), 1)


def coarse_devices(bench: Bench) -> str:
    def verdict(run: Json | None) -> str:
        return f"{'FAIL' if run['alarm'] else 'pass'} at {run['level']:.2f}" if run else "-"

    def line(run: Json) -> list[object]:
        causes = ", ".join(cause or "null" for cause in run["undeclared"]["causes"])
        offered = f"`{run['offered']['flags']}`" if run["offered"] else "-"
        verdicts = [verdict(run[key]) for key in ("declared", "undeclared", "offered")]
        placed = {True: "yes", False: "NO", None: "-"}[run["slot_placed"]]
        return [run["job"], *verdicts[:2], causes or "-", offered, verdicts[2], placed]

    header = [
        "Device",
        "Declared",
        "Undeclared",
        "Causes",
        "Flags offered",
        "With those",
        "Slot placed",
    ]
    uniform = bench.saved("uniform")
    levels = [run["level"] for run in uniform] or [0]
    lines = [
        markdown(header, map(line, bench.saved("coarse"))),
        f"Uniform faults from {min(levels):.1f}x to {max(levels):.1f}x: "
        f"{share(uniform, lambda run: run['alarm'])} caught, "
        f"{share(uniform, lambda run: run['excused'])} taken for rounding.",
        *(f"Accepted: {run}" for run in bench.saved("accepted")),
    ]
    return "\n".join(lines) + "\n"


def locations(bench: Bench) -> str:
    def kind(run: Json) -> str:
        small = {"like": "Stand-ins, by transformers", "tiny": "Tiny models"}
        return small.get(run["model"].split("-")[0]) or run["model"]

    marks = ("right", "layer", "none", "wrong")
    lines: list[list[object]] = [
        [faults, name, *(share(runs, lambda run, it=it: run["mark"] == it) for it in marks)]  # type: ignore[misc]
        for faults, part in {"Any": "located", "No edit repeats them": "no-edit"}.items()
        for name, runs in grouped(bench.saved(part), kind).items()
    ]
    header = ["Drawn faults", "Model", "Block or key", "Layer, or two keys", "No location", "Wrong"]
    coarse = [run["undeclared"] for run in bench.saved("coarse")]
    placed = share(coarse, lambda run: any(run["locations"]))
    return f"{markdown(header, lines)}\nHealthy coarse devices with a location: {placed}.\n"


def with_experts(bench: Bench) -> str:
    healthy, runs = bench.saved("independent-experts"), bench.saved("experts")
    lines: list[list[object]] = []
    for name in REFERENCES if healthy else ():
        levels = [run["by"][name]["level"] for run in healthy]
        faulty = [run["by"][name] for run in runs if "by" in run]
        gross = [run for run in faulty if run["level"] >= 2 * median(levels)]
        caught = [share(it, lambda run: run["alarm"]) for it in (faulty, gross)]
        lines.append([f"Granite, against {name}", f"{min(levels):.2f}-{max(levels):.2f}", *caught])
    for model, own in grouped([it for it in runs if "model" in it], lambda it: it["model"]).items():
        lines.append([f"`sim`, {model}", "-", share(own, lambda run: run["alarm"]), "-"])
    return markdown(["Experts", "Healthy level", "Faults caught", "Of twice that level"], lines)


def found_regions(bench: Bench) -> str:
    return f"Random regions found: {share(bench.saved('regions'), lambda run: run['is_right'])}.\n"


def kind(run: Json) -> str:
    return run["fault"].partition(":")[0]


def injected(bench: Bench) -> str:
    lines: list[list[object]] = []
    for name, part in (("Each kind at its defaults", "kinds"), ("Drawn at random", "drawn")):
        runs = [run for run in bench.saved(part) if run["changed"]]
        abrupt = [run for run in runs if kind(run) not in GRADUAL]
        near, onsets = (sum(run[key] for run in abrupt) for key in ("onsets_within_one", "onsets"))
        lines.append(
            [
                name,
                share(runs, lambda run: run["alarm"]),
                share(runs, lambda run: run["causes"] == [kind(run)]),
                sum(any(c not in (None, kind(run)) for c in run["causes"]) for run in runs),
                f"{sum(r['clean_blamed'] for r in runs)} of {sum(r['flagged'] for r in runs)}",
                f"{near / max(onsets, 1):.1%} of {onsets}",
            ]
        )
    header = ["Injected, `nightly`", "Caught", "Right cause", "Wrong cause"]
    return markdown([*header, "Flagged rows that were clean", "Abrupt onsets within a step"], lines)


def located(runs: list[Json], onsets: Callable[[Json], list[int | None]]) -> str:
    pairs = [pair for run in runs for pair in zip(run["truth"], onsets(run), strict=False)]
    faulty = [(true, found) for true, found in pairs if true is not None]
    near = sum(found is not None and abs(found - true) <= 1 for true, found in faulty)
    return f"{near / len(faulty):.0%}" if faulty else "-"


def wrong_causes(runs: list[Json]) -> int:
    return sum(any(c not in (None, run["cause"]) for c in run["causes"]) for run in runs)


def is_found(row: Json) -> bool:
    return row["onset"] is not None


def in_transformers(bench: Bench) -> str:
    lines: list[list[object]] = []
    for model, runs in grouped(bench.saved("planted"), lambda run: run["model"]).items():
        listed, unlisted = ([r for r in runs if (r["cause"] is None) == no] for no in (False, True))
        pairs = [pair for run in runs for pair in zip(run["truth"], run["onsets"], strict=True)]
        lines.append(
            [
                model,
                share(runs, lambda run: run["alarm"]),
                share(listed, lambda run: run["causes"] == [run["cause"]]),
                share(unlisted, lambda run: run["causes"] == [None]),
                wrong_causes(runs),
                sum(true is None and found is not None for true, found in pairs),
                share([{"onset": it} for true, it in pairs if true is not None], is_found),
                located(runs, lambda run: run["onsets"]),
            ]
        )
    header = ["Planted in transformers", "Caught", "Right cause", "Unlisted, null", "Wrong cause"]
    return markdown(
        [*header, "Clean rows blamed", "Faulty rows found", "Placed within a step"], lines
    )


def without_logits(bench: Bench) -> str:
    alone = [{**run, **run["tokens_alone"]} for run in bench.saved("planted")]
    groups = grouped(alone, lambda run: f"{run['model']}, tokens alone")
    with_one = bench.saved("logprobs-planted")
    groups |= grouped(with_one, lambda run: f"{run['model']}, one log-probability a token")
    lines: list[list[object]] = []
    for model, runs in groups.items():
        listed = [run for run in runs if run["cause"] and run["alarm"]]
        named = share(listed, lambda run: run["causes"] == [run["cause"]])
        lines.append([model, share(runs, lambda run: run["alarm"]), named, wrong_causes(runs)])
    return markdown(["The same, without logits", "Caught", "Right cause", "Wrong cause"], lines)


def planted_blind(bench: Bench) -> str:
    runs = [run for run in bench.saved("blind") if run["cause"]]
    controls = [run for run in bench.saved("blind") if not run["cause"]]
    line: list[object] = [
        share(controls, lambda run: run["alarm"]),
        share(runs, lambda run: run["alarm"]),
        share(runs, lambda run: run["cause"] in run["causes"]),
        sum(run["cause"] in run["suspected"] for run in runs),
        wrong_causes(runs),
    ]
    header = [
        "Planted blind: false alarms",
        "Caught",
        "Right cause",
        "Only suspected",
        "Wrong cause",
    ]
    return markdown(header, [line])


def between_references(bench: Bench) -> str:
    ours, runs = {run["job"]: run for run in bench.saved("planted")}, bench.saved("references")
    runs = [run for run in runs if run["job"] in ours]

    def wrong_rows(run: Json) -> list[bool]:
        return [onset is not None for onset in run["onsets"]]

    verdicts = share(runs, lambda run: run["alarm"] == ours[run["job"]]["alarm"])
    rows = share(runs, lambda run: wrong_rows(run) == wrong_rows(ours[run["job"]]))
    return f"With transformers as the reference: the same verdict in {verdicts}, rows in {rows}.\n"


def against_peers(bench: Bench, healthy: list[Json], limits: list[Limits]) -> str:
    real = [run for run in healthy if "engine" in run]
    faulty = [run for run in bench.saved("planted") if not run["model"].startswith("tiny")]

    def tokens(horizons: list[int | None]) -> str:
        steps = [
            min(peers.HORIZONS[h], planted.STEPS) if h is not None else 10**6 for h in horizons
        ]
        middle = median(steps or [10**6])
        return f"{middle * planted.ROWS:.0f}" if middle <= planted.STEPS else "missed"

    def line(peer: str) -> list[object]:
        def soonest(run: Json) -> int | None:
            horizons = range(len(peers.HORIZONS))
            return next((h for h in horizons if limits[1].catches(peer, run, h)), None)

        has_default = any(run["peers"][peer]["alarm"] is not None for run in real)
        default = [share(runs, lambda r: r["peers"][peer]["alarm"]) for runs in (real, faulty)]
        return [
            peer,
            *(default if has_default else ["-", "-"]),
            located(faulty, lambda run: run["peers"][peer]["onsets"]),
            *(sum(limit.catches(peer, run) for run in faulty) for limit in limits),
            tokens([soonest(run) for run in faulty]),
        ]

    caught = sum(run["alarm"] for run in faulty)
    ours: list[object] = [OURS, *(share(runs, lambda r: r["alarm"]) for runs in (real, faulty))]
    ours += [located(faulty, lambda run: run["onsets"]), caught, caught]
    ours += [tokens([run["horizon"] for run in faulty])]
    header = ["Rule", "Default: false alarms", "Default: caught", "Default: rows placed"]
    header += ["Matched: caught", "Per model: caught", "Per model: tokens to detection"]
    return markdown(header, [ours, *map(line, peers.RULES)])


def weakest(runs: list[Json], catches: Callable[[Json], bool]) -> float:
    """The last strength before the first miss."""
    least = float("inf")
    for run in sorted(runs, key=lambda run: -run["strength"]):
        if not catches(run):
            break
        least = run["strength"]
    return least


def strengths(bench: Bench, limits: list[Limits]) -> str:
    def fraction(strength: float) -> str:
        if strength == float("inf"):
            return "none"
        return f"1/{1 / strength:.0f}" if strength < 1 else f"{strength:.0f}"

    def best_peer(runs: list[Json], limit: Limits) -> str:
        def reach(peer: str) -> float:
            return weakest(runs, lambda run: limit.catches(peer, run))

        best = min(peers.RULES, key=reach)
        return f"{fraction(reach(best))} ({best})" if reach(best) < float("inf") else "none"

    faulty = [run for run in bench.saved("strengths") if run["fault"]]
    lines: list[list[object]] = []
    for name, runs in grouped(faulty, lambda run: f"{run['model']}, `{run['fault']}`").items():
        ours = fraction(weakest(runs, lambda run: run["alarm"]))
        lines.append([name, ours, *(best_peer(runs, limit) for limit in limits)])
    return markdown(
        ["Weakest strength caught", OURS, "Best peer, matched", "Best peer, per model"], lines
    )


def render(bench: Bench) -> str:
    healthy = [run for run in bench.saved("independent") if "peers" in run]
    healthy += [run for run in bench.saved("strengths") if not run["fault"]]
    limits = [Limits(healthy, by_model) for by_model in (False, True)]
    tables = [
        real_bugs(bench),
        false_alarms(bench),
        with_experts(bench),
        found_regions(bench),
        coarse_devices(bench),
        injected(bench),
        in_transformers(bench),
        locations(bench),
        without_logits(bench),
        planted_blind(bench),
        between_references(bench),
    ]
    return "\n".join([*tables, against_peers(bench, healthy, limits), strengths(bench, limits)])
