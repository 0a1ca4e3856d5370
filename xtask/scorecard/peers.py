"""Other tools' rules, written from their published descriptions.

Each gives its verdict at its default limits, each row's first failing step, and a score that
grows with the error, to which a limit can be matched.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .bench import Json
from .rows import Array, Row

HORIZONS = (2, 4, 8, 16, 10**6)
"""Scores are kept for each of these numbers of steps, for the tokens to detection."""


@dataclass
class Judgement:
    fails: list[Array]
    """By row and step, at the default limits."""
    score: Callable[[int], float]
    alarm: bool | None = None
    """Where the verdict is not simply whether any step fails."""


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _centred(values: Array) -> Array:
    return values - values.mean(-1, keepdims=True)


def _at(values: Array, ids: Array) -> Array:
    return np.take_along_axis(values, np.asarray(ids).reshape(len(values), -1), -1)


def _best(values: Array, count: int) -> Array:
    ids = np.argpartition(-values, min(count, values.shape[-1] - 1), -1)[:, :count]
    return _at(ids, np.argsort(-_at(values, ids), -1))


def _worst(values: list[Array]) -> Callable[[int], float]:
    return lambda steps: float(max(row[:steps].max() for row in values))


def _unshifted(device: Array, expected: Array) -> Array:
    """Fits device = slope * expected + constant, and takes off the constant."""
    centred = _centred(expected)
    slope = (centred * device).sum(-1, keepdims=True) / (centred**2).sum(-1, keepdims=True)
    return device - (device - slope * expected).mean(-1, keepdims=True)


def _share_of_tolerance(device: Array, expected: Array, top_five: float) -> Array:
    error, best = np.abs(_unshifted(device, expected) - expected), _best(expected, 1000)
    shares = [error.max(-1) / (1e-5 + 0.05 * np.abs(expected).max(-1))]
    for count, relative in ((5, top_five), (50, 0.02), (1000, 0.03)):
        size = np.abs(_at(expected, best[:, :count])).max(-1)
        shares.append(_at(error, best[:, :count]).max(-1) / (1e-5 + relative * size))
    return np.max(shares, 0)


def _flip_gap(device: Array, expected: Array) -> Array:
    return device.max(-1) - _at(device, expected.argmax(-1))[:, 0]


def nxd_inference(rows: list[Row]) -> Judgement:
    shares = [_share_of_tolerance(row.logits, row.reference, 0.01) for row in rows]
    gaps = [_flip_gap(row.logits, row.reference) for row in rows]
    fails = [~(share <= 1) | (gap >= 1e-3) for share, gap in zip(shares, gaps, strict=True)]
    return Judgement(fails, _worst(shares))


def vllm_neuron(rows: list[Row]) -> Judgement:
    def two_way(row: Row) -> Array:
        ulp = 2.0 ** (np.floor(np.log2(np.abs(row.logits.max(-1)) + 1e-30)) - 7)
        within = _share_of_tolerance(row.logits, row.twin, 0.011) <= 1
        return ~within | (_flip_gap(row.logits, row.twin) > ulp)

    # Taking each step's mean error off makes this ratio steadier than the original's.
    device = [np.abs(_centred(row.logits - row.reference)) for row in rows]
    baseline = [np.abs(_centred(row.twin - row.reference)) for row in rows]
    powers = [[(errors**2).mean(-1) for errors in side] for side in (device, baseline)]

    def sigma_ratio(steps: int) -> float:
        ours, theirs = (sum(float(row[:steps].sum()) for row in side) for side in powers)
        return (ours / max(theirs, 1e-30)) ** 0.5

    def overlap(step: int) -> float:
        pair = device[0][step], baseline[0][step]
        edges = np.linspace(0, float(np.nan_to_num(max(map(np.max, pair)))) + 1e-30, 101)
        first, second = (np.histogram(errors, edges)[0] / len(errors) for errors in pair)
        return float(np.sqrt(first * second).sum())

    fails = [two_way(row) for row in rows]
    passes = (
        not any(row.any() for row in fails)
        or sigma_ratio(HORIZONS[-1]) <= 1
        or all(overlap(step) >= 0.99 for step in range(len(device[0])))
    )
    return Judgement(fails, sigma_ratio, not passes)


def vllm(rows: list[Row]) -> Judgement:
    def rank_at_first_mismatch(row: Row) -> Array:
        ranks, picks = np.zeros(len(row.tokens)), row.reference.argmax(-1)
        for step in np.flatnonzero(picks != row.tokens)[:1]:
            pairs = (row.reference[step], row.tokens[step]), (row.logits[step], picks[step])
            ranks[step] = max((~(logits <= logits[token])).sum() + 1 for logits, token in pairs)
        return ranks

    ranks = [rank_at_first_mismatch(row) for row in rows]
    return Judgement([row > 5 for row in ranks], _worst(ranks))


def tt_metal(rows: list[Row]) -> Judgement:
    def shortfall(row: Row) -> Array:
        a, b = (_centred(side.astype(np.float64)) for side in (row.logits, row.reference))
        return 1 - (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1))

    shortfalls = [shortfall(row) for row in rows]
    return Judgement([~(row <= 1 - 0.94) for row in shortfalls], _worst(shortfalls))


def ibm(rows: list[Row]) -> Judgement:
    entropies, differences = [], []
    for row in rows:
        best = _best(row.reference, 20)
        p, q = (_log_softmax(_at(side, best)) for side in (row.reference, row.logits))
        entropies.append(-(np.exp(q) * p).sum(-1))
        differences.append(np.abs(np.exp(p) - np.exp(q)).mean(-1))
    high = [~(row < 3.0) for row in entropies], [~(row < 1e-3) for row in differences]
    same_tokens = all((row.reference.argmax(-1) == row.tokens).all() for row in rows)

    def score(steps: int) -> float:
        return float(np.quantile(np.concatenate([row[:steps] for row in differences]), 0.99))

    alarm = not same_tokens and any(np.concatenate(metric).mean() >= 0.01 for metric in high)
    return Judgement([a | b for a, b in zip(*high, strict=True)], score, alarm)


def maxtext(rows: list[Row]) -> Judgement:
    def divergence(row: Row) -> Array:
        p, q = _log_softmax(row.reference), _log_softmax(row.logits)
        return (np.exp(p) * (p - q)).sum(-1)

    divergences = [divergence(row) for row in rows]
    # It has no default; its own scripts use this limit most.
    return Judgement([~(row < 0.03) for row in divergences], _worst(divergences))


def difr(rows: list[Row]) -> Judgement:
    """It has no default limit. The clip is about the largest regret of a healthy bf16 run."""
    regrets = [row.reference.max(-1) - _at(row.reference, row.tokens)[:, 0] for row in rows]

    def score(steps: int) -> float:
        return float(np.concatenate([row[:steps] for row in regrets]).clip(max=0.5).mean())

    return Judgement([], score)


def aws_equivalence(rows: list[Row]) -> Judgement:
    """Its limit on KL is calibrated for each model, and is left out."""

    def norms(values: Array) -> Array:
        return np.linalg.norm(values, axis=-1)

    ratios = [norms(r.logits - r.reference) / (norms(r.twin - r.reference) + 1e-30) for r in rows]
    dots = [(r.logits * r.reference).sum(-1) / norms(r.logits) / norms(r.reference) for r in rows]
    agrees = np.concatenate([r.logits.argmax(-1) == r.reference.argmax(-1) for r in rows])

    def score(steps: int) -> float:
        return float(np.quantile(np.concatenate([row[:steps] for row in ratios]), 0.95))

    is_aligned = np.quantile(np.concatenate(dots), 0.05) >= 0.95
    passes = score(HORIZONS[-1]) < 1.2 and is_aligned and agrees.mean() > 0.5
    return Judgement([~(row < 1.2) for row in ratios], score, not passes)


RULES = {
    "AWS Equivalence": aws_equivalence,
    "vllm-neuron": vllm_neuron,
    "NxD Inference": nxd_inference,
    "vLLM": vllm,
    "tt-metal": tt_metal,
    "IBM": ibm,
    "MaxText": maxtext,
    "DiFR": difr,
}


def judge(rows: list[Row]) -> Json:
    results = {}
    for name, rule in RULES.items():
        judged = rule(rows)
        any_fails = any(row.any() for row in judged.fails) if judged.fails else None
        results[name] = {
            "alarm": any_fails if judged.alarm is None else bool(judged.alarm),
            "onsets": [int(row.argmax()) if row.any() else None for row in judged.fails],
            "scores": [float(np.nan_to_num(judged.score(n), nan=1e30)) for n in HORIZONS],
        }
    return results
