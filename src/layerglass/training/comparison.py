"""Compares runs: what differs in their lineage, and the first step at which their curves differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.files import strict
from layerglass.training.capture_hint import Launch, capture_commands
from layerglass.training.listing import differing, flat
from layerglass.training.log import RunLog
from layerglass.training.tags import Curve

_ROUNDING = 1e-6  # One of the tools may have stored float32.
_CLEAR_GAP = 0.05


class Side(NamedTuple):
    """All that is compared of a run, so that only one run has to be open at a time."""

    facts: dict[str, Any]
    curves: dict[str, Curve]
    launch: Launch

    @classmethod
    def of(cls, run: RunLog) -> Side:
        curves = {tag: run.scalar(tag) for tag in run.tags() if not tag.startswith("time/")}
        return cls(_flat_lineage(run), curves, Launch(run.lineage.get("command"), len(run.ranks)))


def differing_facts(sides: Sequence[Side]) -> dict[str, list[Any]]:
    return {key: [side.facts.get(key) for side in sides] for key in differing([side.facts for side in sides])}


def compare_curves(first: Side, second: Side) -> dict[str, dict[str, Any]]:
    return {tag: _difference(curve, second.curves[tag]) for tag, curve in first.curves.items() if tag in second.curves}


def commands_to_capture(first: Side, second: Side, curves: dict[str, dict[str, Any]]) -> list[str]:
    """Empty if the curves do not part."""
    parted = {tag: curve["parts_at"] for tag, curve in curves.items() if curve["parts_at"] is not None}
    if not parted:
        return []
    tag = min(parted, key=parted.__getitem__)
    shared = np.intersect1d(first.curves[tag][0], second.curves[tag][0])
    agrees_at = max(shared[shared < parted[tag]].tolist(), default=None)
    return capture_commands(first.launch, second.launch, agrees_at, parted[tag])


def compare_runs(first: RunLog, second: RunLog) -> dict[str, Any]:
    """The document of `layerglass runs A B --json`."""
    sides = Side.of(first), Side.of(second)
    curves = compare_curves(*sides)
    return strict(
        {
            "runs": [str(run.path) + f"@{run.attempt}" * (not run.is_latest) for run in (first, second)],
            "lineage": differing_facts(sides),
            "parts_at": min(
                (found["parts_at"] for found in curves.values() if found["parts_at"] is not None), default=None
            ),
            "curves": curves,
            "commands": commands_to_capture(*sides, curves),
            "only": [sorted(set(a.tags()) - set(b.tags())) for a, b in ((first, second), (second, first))],
        }
    )


def _flat_lineage(run: RunLog) -> dict[str, Any]:
    """The lineage, flat, in the form in which runs are compared."""
    facts = {"status": run.status, **run.lineage}
    facts["checkpoints"] = len(facts.get("checkpoints", ()))
    stages, named = facts.pop("pipeline", []), dict[str, Any]()
    for stage in stages:  # By name and not by position, so that one added transform is one difference.
        earlier = sum(name.partition(" ")[0] == stage["name"] for name in named)
        named[stage["name"] + f" {earlier + 1}" * bool(earlier)] = stage["parameters"]
    order = [stage["name"] for stage in stages] or None
    found = flat({**facts, "pipeline": order, "stage": {name: got for name, got in named.items() if got}})
    found.pop("resumed_from.time", None)  # It only tells which attempt saved the checkpoint.
    # MindSpore's hyperparameters are in the config as well.
    return strict({key: fact for key, fact in found.items() if fact != {} and found.get(f"config.{key}", ()) != fact})


def _difference(first: Curve, second: Curve) -> dict[str, Any]:
    """`parts_at` is the first difference beyond rounding, and `apart_at` the first over 5% of the larger value."""
    at_first, at_second = _paired(first[0], second[0])
    steps, a, b = first[0][at_first], first[1][at_first], second[1][at_second]
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(a - b) / np.maximum(np.abs(a), np.abs(b)), nan=1.0)
    gaps[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    parts, apart = (np.flatnonzero(gaps > limit)[:1].tolist() for limit in (_ROUNDING, _CLEAR_GAP))
    return {
        "shared_steps": len(steps),
        "parts_at": int(steps[parts[0]]) if parts else None,
        "values": [float(a[parts[0]]), float(b[parts[0]])] if parts else None,
        "apart_at": int(steps[apart[0]]) if apart else None,
    }


def _paired(first: Array, second: Array) -> tuple[Array, Array]:
    """The positions of the shared steps, in the order of logging. A step's nth point goes with the other's nth."""
    if not all((steps[1:] > steps[:-1]).all() for steps in (first, second)):
        known = np.union1d(first, second)
        first, second = (known.searchsorted(steps) + len(known) * _repeats(steps) for steps in (first, second))
    _, at_first, at_second = np.intersect1d(first, second, assume_unique=True, return_indices=True)
    order = np.argsort(at_first, kind="stable")
    return at_first[order], at_second[order]


def _repeats(steps: Array) -> Array:
    """How often each point's step has come before."""
    order = np.argsort(steps, kind="stable")
    counts = np.empty(len(steps), np.int64)
    counts[order] = np.arange(len(steps)) - steps[order].searchsorted(steps[order])
    return counts
