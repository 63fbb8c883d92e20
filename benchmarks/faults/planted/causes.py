"""Checks the causes, the proof and the reproducers of a planted fault.

A cause is true if its kind and its numbers are those of the fault that was planted, as written down in TRUTH.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import layerglass
from faults.planted.pairings import Case

Check = Callable[[str, dict[str, Any]], bool]


def kind(wanted: str, **details: Any) -> Check:
    def same(found: Any, expected: Any) -> bool:
        if isinstance(expected, float):
            return isinstance(found, float) and math.isclose(found, expected, rel_tol=0.02)
        return expected in found if isinstance(expected, str) and isinstance(found, str) else found == expected

    return lambda found, given: found == wanted and all(same(given.get(key), value) for key, value in details.items())


TANH_GELU = kind("activation", golden="exact GELU", suspect="tanh")
# Each culprit must meet one of its fault's checks.
TRUTH: dict[str, list[Check]] = {
    "norm-eps": [kind("epsilon", golden=1e-12, suspect=1e-3)],
    "rms-eps": [kind("epsilon", golden=1e-6, suspect=1e-3)],
    # Two exports have both folded the BatchNorm into the convolution, so that no epsilon is left in either.
    "bn-eps": [kind("epsilon", golden=1e-5, suspect=1e-3), kind("weight-scaled", axis=0)],
    "tanh-gelu": [TANH_GELU],
    "transposed": [kind("weight-transposed")],
    "two-faults": [kind("weight-transposed"), TANH_GELU],
    "attention-scale": [kind("scale", golden=32**-0.5, suspect=384**-0.5)],
    "weight-scale": [kind("quantization-scale", factor=2.0)],
    "minilm-gradient": [kind("scale", suspect=1.05)],
    "llama-gradient": [lambda found, given: found == "clip" and given["range"][0] == 0],
    "rope-interleaved": [kind("rotary-pairing", suspect="interleaved")],
    "gate-up-swapped": [kind("weight-swapped")],
    "overflow": [kind("overflow")],
    "same-padding": [kind("padding", golden=[1, 1], suspect=[0, 0])],
    "kernel-flipped": [kind("weight-flipped", axes=[2, 3])],
    "bn-training": [kind("training-mode")],
    "relu6": [kind("activation", golden="ReLU", suspect="ReLU6")],
}


def checks(case: Case, report: layerglass.Report) -> Iterator[tuple[str, bool]]:
    accepted = TRUTH.get(case.label) or TRUTH[case.name]
    for cause in (culprit.cause for culprit in report.culprits if culprit.cause):
        yield "true causes", any(check(cause.kind, cause.details) for check in accepted)
    yield "proofs that reach noise", bool(report.proof and report.proof.complete)
    # `diff` keeps a reproducer only if it fails on the suspect and passes on the golden.
    yield "working reproducers", bool(report.culprits) and all(culprit.repro for culprit in report.culprits)
