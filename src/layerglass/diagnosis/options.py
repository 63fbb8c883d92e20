"""What the user asks of one comparison."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING

from layerglass.base.errors import LayerglassError
from layerglass.locating.limits import Limits

if TYPE_CHECKING:
    from layerglass.causes import Hypothesis
    from layerglass.locating.anchors import Replay
    from layerglass.locating.fitness import Fitness
    from layerglass.locating.replay.faults import Fault
    from layerglass.locating.replay.log import ReplayLog
    from layerglass.report.result import Culprit, Report


@dataclass(frozen=True, slots=True)
class Options:
    backward: bool = False
    mapping: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    tolerance: float | None = None
    progress: Callable[[str, int, int], None] = lambda task, done, total: None
    """Takes what is being done, and how many of how many steps are."""
    hypotheses: Sequence[Hypothesis] = ()
    """The user's own."""
    reproduce: Callable[[Replay, Fault, Culprit], str | None] | None = None
    """Writes a culprit's reproducer, and returns its path."""
    adviser: Callable[[ReplayLog, Report], Report] | None = None
    """Adds to a report what only the finished replay can tell."""
    accumulates: bool = False
    """Measure the accumulated error at every step, for the viewer."""
    limits: Limits = field(default_factory=Limits)
    judge_outputs: Callable[[Limits], Fitness] | None = None
    """Judges more outputs than the traced ones, in their place."""
    call_names: Sequence[str] = ()
    """For a decoder: what to call the group of each call's nodes in the report's graph."""
    checks_names: bool = True
    """False if another trace has already shown that the names in `ignore` exist."""

    def __post_init__(self) -> None:
        if self.tolerance is not None and not (isinstance(self.tolerance, Real) and 0 <= self.tolerance < math.inf):
            raise LayerglassError(f"the tolerance is {self.tolerance!r}; give a relative error such as 1e-3")
