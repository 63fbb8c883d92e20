"""The folder that `--repro` fills: one folder per culprit, each tested before the user gets it."""

from __future__ import annotations

import dataclasses
import math
import runpy
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from layerglass.base.arrays import widened
from layerglass.base.distance import comparable
from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.layouts import SAME_ORDER
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.repro.script import script
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.judge import Judge
from layerglass.locating.pieces.trace import JoinedTrace
from layerglass.locating.replay.faults import Extent, Fault
from layerglass.locating.replay.resync import Pair
from layerglass.report.result import Culprit, Report
from layerglass.runtimes.abilities import Reproducing
from layerglass.runtimes.cut import Cut
from layerglass.runtimes.trace import StepError

_LEAST_TOLERANCE = 1e-6
_PARTIAL = ".partial-"


class ReproFolder:
    def __init__(self, path: Path) -> None:
        """Refuses at once, rather than after a long comparison."""
        self._path = path
        self._count = 0
        self._notes: list[str] = []
        if path.exists() and (not path.is_dir() or set(path.iterdir()) - set(path.glob(f"{_PARTIAL}*"))):
            raise LayerglassError(f"{path}: it already holds something; give --repro a new or empty folder")
        for left in path.glob(f"{_PARTIAL}*"):  # By a run that was killed.
            shutil.rmtree(left, ignore_errors=True)

    def fill(self, diagnose: Callable[[Options], Report], options: Options, earlier: Report | None) -> Report:
        """`earlier` is a report on the same inputs, from a sweep or from advice. It no longer holds the tensors."""
        if earlier and not earlier.culprits:
            return earlier
        try:
            report = diagnose(dataclasses.replace(options, reproduce=self._add))
        except LayerglassError:
            if earlier is None:
                raise
            note = "There is no reproducer, since the suspect does not run on this input; --save-input keeps the input."
            return dataclasses.replace(earlier, notes=[*earlier.notes, note])
        if earlier:
            scripts = {culprit.node: culprit.repro for culprit in report.culprits}
            culprits = [dataclasses.replace(culprit, repro=scripts.get(culprit.node)) for culprit in earlier.culprits]
            report = dataclasses.replace(earlier, culprits=culprits)
        return dataclasses.replace(report, notes=report.notes + self._notes)

    def _add(self, replay: Replay, fault: Fault, culprit: Culprit) -> str | None:
        """Culprits come in the report's order. Returns the script's path, or notes why there is none."""
        self._count += 1
        target = self._path / f"culprit_{self._count}"
        failure = "its result has no counterpart of the same size"
        pairs = [fault.origin.pair, fault.noticed] if fault.origin and fault.noticed else []
        extents = [fault.explained, *(Extent(pair, frozenset([pair.value])) for pair in pairs)]
        for extent in dict.fromkeys(filter(None, extents)):
            try:
                self._path.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=self._path) as scratch:
                    (partial := Path(scratch, "culprit")).mkdir()
                    _write(partial, replay.without(extent.released), extent.pair, culprit)
                    _try(partial / "check.py")
                    partial.rename(target)
                return str(target / "check.py")
            except StepError as error:
                failure = str(error)
            except OSError as error:
                failure = f"{self._path} cannot be written ({error.strerror})"
        self._notes.append(f"Culprit {self._count} has no reproducer: {failure}.")
        return None


def _write(folder: Path, replay: Replay, pair: Pair, culprit: Culprit) -> None:
    cuts = {
        "golden": Cut.of(replay.golden, pair.value, replay.anchors, replay.tensor),
        "suspect": Cut.of(replay.suspect, pair.counterpart, replay.taken, replay.suspect.tensor),
    }
    optimizer = culprit.stage == "optimized"  # Then the graph as written is both sides, with and without optimizations.
    functions = []
    for side in ("suspect", "golden"):
        cut = cuts["golden" if optimizer else side]
        if not isinstance(model := cut.flow.model, Reproducing):
            raise StepError(f"the {side}'s runtime cannot write one")
        if isinstance(trace := cut.flow.trace, JoinedTrace) and {*trace.members, *trace.added}.intersection(cut.steps):
            raise StepError(f"the {side} computes that step in several {trace.unit}s")
        name = "model" if optimizer else side
        functions.append(model.write_reproducer(cut, folder, name, side, optimizer and side == "suspect"))
    grids = {side: cuts["golden" if optimizer else side] for side in cuts}
    found = {side: cut.flow.trace.grids.get(cut.target) for side, cut in grids.items()}
    for side, grid in found.items():
        if grid:
            np.savez(folder / f"{side}_grid.npz", scale=grid.scale, zero_point=grid.zero_point)
    expected = replay.tensor(pair.value)
    expected = found["golden"].real(expected) if found["golden"] else expected
    np.save(folder / "expected.npy", expected if expected.dtype.kind == "c" else widened(expected))
    judgement = Judge(None).weigh(replay, *pair)
    tolerance = min(max(judgement.allowed, _LEAST_TOLERANCE), judgement.error / 2 if judgement.error else math.inf)
    masked = comparable(expected, expected)[0].size < int(np.isfinite(widened(expected)).sum())
    layout = SAME_ORDER if optimizer else pair.layout
    summary = f"{culprit.node}: {culprit.explanation}"
    text = script(summary, functions, tolerance, layout, (found["golden"], found["suspect"]), masked, optimizer)
    (folder / "check.py").write_text(text, encoding="utf-8")


def _try(path: Path) -> None:
    """A script that passes with the fault, or fails without it, would mislead whoever gets it."""
    try:
        defined = runpy.run_path(str(path))
        passes = [bool(defined["error_of"](side) <= defined["TOLERANCE"]) for side in ("suspect", "golden")]
    except Exception as error:
        raise StepError(f"cut out of the model, it does not run ({one_line(error)})") from error
    if passes != [False, True]:
        raise StepError("cut out of the model, it does not show the fault")
