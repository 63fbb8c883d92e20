"""Which settings of a sweep account for a metric.

Settings join a model of the metric's ranks one at a time, the most telling first, so that a strong one does not drown a
weaker one. A sweep has few runs, and with few runs something always correlates: each setting is therefore held against
what the best of all settings reaches on shuffled results.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array

FEWEST_RUNS = 4
_SHUFFLES = 400
_LIKELY, _POSSIBLE = 0.05, 0.25
_MOST_ROUNDS = 8


def importance(settings: Mapping[str, Sequence[Any]], scores: Sequence[float]) -> list[dict[str, Any]]:
    """For each setting that varies: the `share` of the variance that it adds, how sure that is, and its `trend`.

    `evidence` is "likely", "possible", "none", or "unknown" where the runs are too few to tell. `confounded`
    settings change together with it, so that no analysis can tell them apart. Infinite scores rank as the extremes.
    """
    if len(scores) < FEWEST_RUNS or len(set(scores)) < 2:
        return []
    ranks = _ranks(np.array(scores, np.float64))
    rest = ranks - ranks.mean()
    whole = float(rest @ rest)
    designs, results = _distinct(settings, rest)
    model, random = np.full((len(rest), 1), len(rest) ** -0.5), np.random.default_rng(0)
    for stage in range(_MOST_ROUNDS):
        bases = {key: _basis(design - model @ (model.T @ design)) for key, design in designs.items()}
        bases = {key: basis for key, basis in bases.items() if 0 < basis.shape[1] < len(rest) - model.shape[1]}
        if not bases or rest @ rest < 1e-9 * whole:
            break
        trials = np.column_stack([rest, random.permuted(np.tile(rest[:, None], _SHUFFLES), axis=0)])
        trials -= model @ (model.T @ trials)
        gains = {key: _gain(basis, trials, len(rest) - model.shape[1]) for key, basis in bases.items()}
        by_chance = np.max([gain[1:] for gain in gains.values()], axis=0)
        for key, gain in gains.items():
            chance = float(np.mean(by_chance >= gain[0] - 1e-9))
            evidence = "likely" if chance <= _LIKELY else "possible" if chance <= _POSSIBLE else "none"
            results[key] |= {"share": max(float(gain[0]), 0) * float(rest @ rest) / whole, "evidence": evidence}
        best = max(gains, key=lambda key: gains[key][0])
        if results[best]["evidence"] == "none" or stage == _MOST_ROUNDS - 1:
            break
        rest, model = rest - bases[best] @ (bases[best].T @ rest), np.column_stack([model, bases[best]])
        del designs[best]
        for key in designs:  # What is left of it is measured in the next round, unless nothing is left to explain.
            results[key] |= {"share": 0.0, "evidence": "none" if rest @ rest < 1e-9 * whole else "unknown"}
    return sorted(results.values(), key=lambda result: -result["share"])


def _distinct(settings: Mapping[str, Sequence[Any]], rest: Array) -> tuple[dict[str, Array], dict[str, dict[str, Any]]]:
    designs: dict[str, Array] = {}
    results: dict[str, dict[str, Any]] = {}
    seen: dict[bytes, str] = {}
    for key, values in settings.items():
        design, trend = _design(values, rest)
        if not design.shape[1]:
            continue
        probe = np.sin(np.arange(1, len(rest) + 1) ** 2)  # Equal projections of it mean equal spaces.
        same = seen.setdefault((np.round(design @ (design.T @ probe), 8) + 0.0).tobytes(), key)
        if same != key:
            results[same]["confounded"].append(key)
            continue
        results[key] = {"key": key, "share": 0.0, "evidence": "unknown", "trend": trend, "confounded": []}
        if design.shape[1] < max(len(rest) // 2, 2):  # A name that nearly each run has to itself explains anything.
            designs[key] = design
    return designs, results


def _design(values: Sequence[Any], rest: Array) -> tuple[Array, float | None]:
    """A number's effect may bend once, as a learning rate's does. Any other setting has a level for each value."""
    is_number = np.array([isinstance(value, int | float) and not isinstance(value, bool) for value in values])
    trend = None
    if is_number.any() and all(value is None for value, known in zip(values, is_number, strict=True) if not known):
        order = np.zeros(len(values))
        order[is_number] = _ranks(np.array([value for value in values if value is not None], np.float64))
        order[is_number] -= order[is_number].mean()
        order /= max(np.abs(order).max(), 1)
        scores = rest[is_number] - rest[is_number].mean()
        if scale := np.linalg.norm(order) * np.linalg.norm(scores):
            trend = float(order[is_number] @ scores / scale)
        columns = np.column_stack([order, ~is_number, *(order**power for power in range(2, 2 + len(values) // 6)[:2])])
    else:
        levels = np.unique([json.dumps(value, sort_keys=True) for value in values], return_inverse=True)[1]
        columns = np.eye(levels.max() + 1)[levels]
    return _basis(columns - columns.mean(axis=0)), trend


def _basis(columns: Array) -> Array:
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > 1e-8]


def _gain(basis: Array, trials: Array, freedom: int) -> Array:
    """The share of each trial that the basis explains, less what that many columns explain of noise."""
    explained = ((basis.T @ trials) ** 2).sum(axis=0) / np.maximum((trials**2).sum(axis=0), 1e-300)
    return 1 - (1 - explained) * freedom / (freedom - basis.shape[1])


def _ranks(values: Array) -> Array:
    """Ties share their mean rank."""
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[levels]
