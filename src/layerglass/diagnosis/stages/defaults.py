"""Says which argument to pass, where a culprit's cause is one of a framework's defaults."""

from __future__ import annotations

import dataclasses
import itertools

from layerglass.locating.replay.faults import Fault
from layerglass.report.result import Culprit
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.registry import runtimes


def with_argument(culprit: Culprit, fault: Fault, suspect: Dataflow) -> Culprit:
    """Every runtime's defaults are tried, since a capture may come from any of them."""
    if (cause := culprit.cause) is None:
        return culprit
    blamed = suspect.steps[fault.step]
    beside = (suspect.steps[step] for step in fault.region)
    nodes = [blamed, *(node for node in beside if (node.scope, node.source) == (blamed.scope, blamed.source))]
    for node, default in itertools.product(nodes, [one for runtime in runtimes() for one in runtime.defaults]):
        if advice := default.advice(node, cause.kind, cause.details):
            argument, sentence = advice
            text, details = f"{cause.text} {sentence}", {**cause.details, "argument": argument}
            return dataclasses.replace(
                culprit, cause=dataclasses.replace(cause, text=text, details=details), explanation=text
            )
    return culprit
