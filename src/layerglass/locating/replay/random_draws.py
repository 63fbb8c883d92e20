"""Models that draw random numbers are compared on the suspect's draws."""

from __future__ import annotations

from layerglass.base.errors import LayerglassError
from layerglass.locating.anchors import Replay
from layerglass.locating.outputs import Outputs
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import Kind


def random_draws(flow: Dataflow) -> list[int]:
    steps = [step for step, kind in enumerate(flow.trace.kinds) if kind is Kind.RANDOM]
    return [value for step in steps for value in flow.outputs_of(step)]


def outputs_on_shared_draws(replay: Replay) -> Outputs | None:
    """The golden's, from a run of its own. None if it has a draw that the suspect lacks, or that does not fit."""
    rerun, draws = replay.golden.trace.rerun, random_draws(replay.golden)
    if rerun is None or not all(value in replay.anchors for value in draws):
        return None
    try:
        trace = rerun({value: replay.tensor(value) for value in draws})
    except LayerglassError:
        return None
    return Outputs.of_run(trace)
