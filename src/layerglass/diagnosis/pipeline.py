"""One comparison of two models, in four stages: run, locate, explain, report."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.explain import explain
from layerglass.diagnosis.stages.locate import locate
from layerglass.diagnosis.stages.report import report_on
from layerglass.diagnosis.stages.run import Runs, run_both
from layerglass.report.result import Report
from layerglass.runtimes.model import Model
from layerglass.runtimes.store import plan_for

_OBJECTS_PER_COLLECTION = 50_000  # A trace is many small objects, which the collector would visit again and again.


def diagnose(
    golden: Model, suspect: Model, inputs: Any, options: Options, run: Callable[..., Runs] = run_both
) -> Report:
    try:
        with collecting_seldom(), np.errstate(all="ignore"):  # NaN and Inf are what is being looked for.
            runs = run(golden, suspect, inputs, options)
            located = locate(runs, options)
            explained = explain(runs, located, options)
            return report_on(runs, located, explained, options)
    finally:
        plan_for(0)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _OBJECTS_PER_COLLECTION), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
