"""What the pattern of failures over one dimension says, and the report on a suspect that does not run."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from layerglass.base.errors import one_line
from layerglass.diagnosis.sweep.dimensions import Dimension
from layerglass.diagnosis.sweep.trials import Trial, TrialStatus
from layerglass.report.result import Culprit, Report
from layerglass.report.status import CULPRIT, NOT_COMPARED
from layerglass.runtimes.abilities import LocatingErrors
from layerglass.runtimes.model import Model

_RUNTIME_PREFIX = re.compile(r".*Status Message: (\S+:\d+ .*?\) )?")


def fixed_size(dimension: Dimension, trials: Sequence[Trial], exported: bool) -> dict[str, Any] | None:
    """An entry of the report's `fixed_sizes`, if the suspect is right at the given size and the golden at others."""
    others = [trial for trial in trials if trial.golden_ran and trial.size is not None]
    larger = [trial for trial in others if (trial.size or 0) > dimension.size]
    smaller = [trial for trial in others if 1 < (trial.size or 0) < dimension.size]
    subject = f"{dimension.name[0].upper()}{dimension.name[1:]} {dimension.size}"
    subject += " was fixed at export" if exported else " is fixed in the suspect"
    if others and all(trial.status is TrialStatus.DECLINED for trial in others):
        how, sentence = "declared", f"{subject}: its input declares it, though the golden takes other sizes."
    elif not larger or not all(trial.is_wrong for trial in larger):
        return None
    elif all(trial.status is TrialStatus.FAILS or trial.reason for trial in larger):
        reach = "any other" if all(trial.is_wrong for trial in smaller) else "a larger one"
        does = "fails" if larger[0].status is TrialStatus.FAILS else "gives outputs of the wrong shape"
        how, sentence = "traced", f"{subject}: the suspect {does} at {reach}."
    elif smaller and all(trial.is_wrong for trial in smaller):
        # With no smaller size to try, any fault that needs a longer input would look the same.
        how, sentence = "traced", f"{subject}: the suspect runs at smaller and larger sizes, and is wrong at them."
    else:
        return None
    return {"dimension": dimension.name, "size": dimension.size, "how": how, "explanation": sentence}


def crash_report(working: Report, trial: Trial, suspect: Model, diagnosis: BaseException | None) -> Report:
    """`working` is the report on an input that the suspect runs on, which supplies the graph."""
    assert trial.failure is not None
    failure = diagnosis or trial.failure
    nodes = working.graph.nodes
    text = str(failure)
    found = next(
        (i for i, n in enumerate(nodes) if f"at {n.name} ({n.op})" in text or f"Name:'{n.name}'" in text), None
    )
    cause = failure
    while cause.__cause__:
        cause = cause.__cause__
    if found is None:
        module, source = suspect.locate_error(cause) if isinstance(suspect, LocatingErrors) else (None, None)
        place: dict[str, Any] = {"node": module or suspect.label, "module": module, "source": source}
        place["operator"] = type(cause).__name__
    else:
        node = nodes[found]
        place = {"node": node.name, "module": ".".join(node.scope) or None, "operator": node.op, "source": node.source}
    message = one_line(Exception(_RUNTIME_PREFIX.sub("", " ".join(str(cause).split()))), 200).rstrip(".")
    culprit = Culprit(
        **place,
        error=math.nan,  # There is no result to measure.
        expected=0.0,
        precision="float32",
        explanation=f"The suspect stops here, where the golden runs: {message}.",
        stage="forward",
        golden_node=None,
        region=[place["node"]],
        repeats=[],
    )
    status = {index: CULPRIT if index == found else NOT_COMPARED for index in range(len(nodes))}
    return dataclasses.replace(
        working,
        verdict="diverged",
        headline="1 fault. The suspect does not run.",
        output_error=None,
        coverage=0.0,
        culprits=[culprit],
        contributors=[],
        outputs=[],
        not_compared=["all of them, on this input"],
        graph=dataclasses.replace(working.graph, overlays={"status": status, "error": {}, "expected": {}}),
    )
