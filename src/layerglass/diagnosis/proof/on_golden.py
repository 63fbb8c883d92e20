"""For a suspect that cannot run again: runs the golden with the suspect's faults put into it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.locating.anchors import Replay
from layerglass.locating.outputs import Outputs
from layerglass.locating.replay.faults import Fault
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.store import RecentTensors
from layerglass.runtimes.trace import StepError


def faulty_values(replay: Replay, faults: Sequence[Fault]) -> Iterator[dict[int, Array]]:
    """What to put into the golden: each cause's result, or the suspect's own where no cause is known.

    A pair that differs need not be true counterparts, so the pairs at which the replay met the faults come next.
    """
    draws = {value: replay.tensor(value) for value in replay.golden.random_draws if value in replay.anchors}
    for at_origin in (True, False):
        values = dict(draws)
        for fault in faults:
            if fault.origin is None or fault.noticed is None:
                return
            if fault.explained and fault.predicted is not None:
                value = fault.explained.pair.value
                values[value] = np.asarray(fault.predicted, numpy_dtype(replay.golden.values[value].dtype or "float32"))
            else:
                pair = fault.origin.pair if at_origin else fault.noticed
                values[pair.value] = replay.as_golden(*pair)
        yield values


def outputs_with(golden: Dataflow, replaced: Mapping[int, Array]) -> Outputs:
    """Only the steps that follow from a replaced value are taken again. Raises StepError."""
    affected = set(replaced)
    for step, reads in enumerate(golden.reads):
        if not affected.isdisjoint(reads):
            affected.update(golden.outputs_of(step))
    recent = RecentTensors()

    def known(value: int) -> Any:
        return replaced.get(value, recent.get(value)) if value in affected else golden.tensor(value)

    def tensor(value: int) -> Any:
        return golden.evaluate(value, known, recent.put, exact=False)

    trace = golden.trace
    for guard in sorted(trace.guards & affected):
        if not np.array_equal(tensor(guard), golden.tensor(guard)):
            if guard < max(replaced) or (retraced := golden.retraced(replaced)) is None:
                raise StepError("with the faults in it, the golden takes other steps")
            return Outputs.of_run(retraced.trace)
    return Outputs(Outputs.of_run(trace).shapes, lambda name: tensor(trace.graph.outputs[name]))
