"""What a hypothesis is given, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_numeric, widened
from layerglass.base.distance import relative_error, sample_positions
from layerglass.causes.segment import Segment, complex_like
from layerglass.locating.noise.judge import Judgement
from layerglass.locating.replay.faults import Extent

_FLOAT32_NOISE = 3e-6


@dataclass(frozen=True, slots=True)
class Guess:
    """It becomes the cause only if `result` equals the suspect's to within noise."""

    kind: str
    text: str
    result: Array | None
    """What the golden would give if the guess were true."""
    details: Mapping[str, Any] = field(default_factory=dict)
    reference: Array | None = None
    """What `result` has to equal instead: the golden's result, say, for a guess that fixes the suspect."""
    is_seen: bool = field(default=False, kw_only=True)
    """The suspect's own numbers show it. It then need not be far above the rounding, only leave no more than that."""


@dataclass(frozen=True, slots=True)
class Weight:
    """A stored tensor that the golden reads, and the suspect's in the same layout if that was found."""

    value: int
    name: str
    golden: Array
    suspect: Array | None
    roundoff: float
    """How far the suspect's can be off only through the way that it is stored."""


@dataclass(frozen=True, slots=True)
class Scene:
    """Both models' steps from the last tensors on which they agree to one on which they do not."""

    golden: Segment
    suspect: Segment
    operator: str
    """The culprit's, as people call it."""
    judgement: Judgement
    weights: list[Weight]
    """Those that are known to differ, the largest first."""
    backward: bool
    extent: Extent

    @property
    def rounds(self) -> bool:
        flow = self.suspect.flow
        reads = (read for step in self.suspect.steps for read in flow.reads[step]) if flow.uncertain else ()
        return self.judgement.precision != "float32" or any(read in flow.uncertain for read in reads)

    @property
    def noise(self) -> float:
        """The most that a true guess may leave unexplained."""
        error, expected = self.judgement.error, self.judgement.expected
        if self.rounds:
            return min(2.5 * expected, error / 3)
        return min(max(_FLOAT32_NOISE, 6 * expected), error / 10)

    def leaves_only_rounding(self, remaining: float) -> bool:
        return remaining < min(1.5 * self.judgement.expected, self.judgement.error)

    @property
    def spreads_nan(self) -> bool:
        """The suspect's inputs hold NaN, and its result holds more than the golden's."""
        if self.judgement.error < math.inf:
            return False
        flow, steps = self.suspect.flow, self.suspect.steps
        starts = {read for step in steps for read in flow.reads[step] if flow.producer[read] not in steps}
        return any(flow.real[value] and math.isnan(flow.sketch(value).norm) for value in starts)

    def remaining(self, result: Array | None, reference: Array | None = None) -> float:
        reference = self.suspect.result if reference is None else reference
        if (
            result is None
            or not is_numeric(result)
            or (result := complex_like(result, reference)).shape != reference.shape
        ):
            return math.inf
        # Any number of wrong guesses give all NaN, or all zeros.
        parts = reference.flat[sample_positions(reference.size)], reference
        blank = reference.size > 1 and all(map(_is_blank, parts))
        return math.inf if blank and not self.weights else relative_error(reference, result)


def _is_blank(tensor: Array) -> bool:
    finite = widened(tensor)[np.isfinite(widened(tensor))]
    return bool(not finite.size or finite.min() == finite.max())


Hypothesis = Callable[[Scene], Iterable[Guess]]
