"""Cuts the steps around a culprit out of a model's run."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from layerglass.graph import ABSENT
from layerglass.runtimes.dataflow import Dataflow


@dataclass(frozen=True, slots=True)
class Cut:
    flow: Dataflow
    steps: list[int]
    target: int
    tensor: Callable[[int], Any]

    @classmethod
    def of(cls, flow: Dataflow, target: int, boundary: Container[int], tensor: Callable[[int], Any]) -> Cut:
        """Masks and tables come ready made, but weights come as stored, with the steps that unpack them."""
        steps = flow.cone([target], boundary, static=not flow.signal[target])
        weights = [read for step in steps for read in flow.reads[step] if flow.is_weight(read)]
        steps = sorted({*steps, *flow.cone(weights, boundary, static=True)})
        # A random draw is an input, so that the script gives the same result each time.
        return cls(flow, [step for step in steps if flow.reads[step]], target, tensor)

    @property
    def given(self) -> list[int]:
        """The values that the steps read and do not make."""
        made = {value for step in self.steps for value in self.flow.outputs_of(step)}
        read = (value for step in self.steps for value in self.flow.steps[step].inputs)
        return [value for value in dict.fromkeys((*read, self.target)) if value != ABSENT and value not in made]
