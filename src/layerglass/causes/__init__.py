"""Says why a culprit differs, by testing hypotheses on its recorded tensors.

docs/reference/extending.md shows how to add one.
"""

from layerglass.causes.scene import Guess, Hypothesis, Scene
from layerglass.causes.segment import Operation, Segment

__all__ = ["Guess", "Hypothesis", "Operation", "Scene", "Segment"]
