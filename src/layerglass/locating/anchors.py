"""The golden's values while it is replayed on the suspect's tensors."""

from __future__ import annotations

import bisect
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.layouts import SAME_ORDER, Layout
from layerglass.graph import ABSENT
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.store import RecentTensors


@dataclass(frozen=True, slots=True)
class Anchor:
    """A suspect value that takes the place of a golden one, its *counterpart*. Later steps are compared from it."""

    counterpart: int
    layout: Layout = SAME_ORDER
    error: float = 0.0
    expected: float = 0.0
    verifies: bool = True
    """The two were found equal, which clears the steps that made the counterpart."""
    precision: str = "float32"
    blames: bool = False
    """The two were found to differ, and a fault says where among those steps."""


class Replay:
    """A golden value is *anchored*, or computed from anchored ones. It is *unmatched* if that takes arithmetic."""

    def __init__(self, golden: Dataflow, suspect: Dataflow, parent: Replay | None = None) -> None:
        """With a parent this is a trial: it sees the parent's state, and changes only its own."""
        self.golden = golden
        self.suspect = suspect
        self._parent = parent
        self.anchors: MutableMapping[int, Anchor] = ChainMap({}, parent.anchors) if parent else {}
        self.taken: MutableMapping[int, int] = ChainMap({}, parent.taken) if parent else {}
        """For each counterpart, a golden value that it anchors."""
        self.unmatched_depth: MutableMapping[int, int] = ChainMap({}, parent.unmatched_depth) if parent else {}
        """The longest chain of arithmetic between a value and the anchors."""
        self.latest: MutableMapping[int, int] = ChainMap({}, parent.latest) if parent else {}
        """The last counterpart among the anchors that a value is computed from."""
        self.padding: Array | None = parent.padding if parent else None
        """Which positions of a padded batch are real, if differences at the others are to be excused."""
        self._recent = RecentTensors()

    def trial(self) -> Replay:
        return Replay(self.golden, self.suspect, self)

    def without(self, values: Iterable[int]) -> Replay:
        """A copy in which these golden values are computed, not taken from the suspect."""
        copy = Replay(self.golden, self.suspect)
        computed = {value for value in values if self.golden.given(value) is None}
        copy.anchors = {value: anchor for value, anchor in self.anchors.items() if value not in computed}
        copy.taken = {anchor.counterpart: value for value, anchor in copy.anchors.items()}
        copy.padding = self.padding
        return copy

    def in_same_call(self, value: int, counterpart: int) -> bool:
        """Two decoders make the same calls. A token that comes twice gives like values in each, but no counterparts."""
        own, theirs = self.golden.trace.calls, self.suspect.trace.calls
        if len(own) != len(theirs) or len(own) < 2 or (step := self.suspect.producer[counterpart]) == ABSENT:
            return True
        return bisect.bisect(own, self.golden.producer[value], 1) == bisect.bisect(theirs, step, 1)

    def anchor(self, value: int, anchor: Anchor) -> None:
        self.anchors[value] = anchor
        self.taken[anchor.counterpart] = value
        self.unmatched_depth[value] = 0
        self.latest[value] = anchor.counterpart
        self._recent.drop(value)

    def release(self, value: int) -> None:
        """Forget what is known of a value, because its inputs have changed."""
        anchor = self.anchors.pop(value, None)
        if anchor and self.taken.get(anchor.counterpart) == value:
            del self.taken[anchor.counterpart]
        self.unmatched_depth.pop(value, None)
        self._recent.drop(value)

    def forget_tensors(self) -> None:
        self._recent = RecentTensors()

    def advance(self, step: int) -> None:
        """Work out how far the step's outputs are from the anchors. Their tensors are computed when asked for."""
        golden = self.golden
        unmatched_depth, latest = 0, -1
        for value in golden.reads[step]:
            unmatched_depth = max(unmatched_depth, self.unmatched_depth.get(value, 0))
            latest = max(latest, self.latest.get(value, -1))
        for value in golden.outputs_of(step):
            self._recent.drop(value)
            self.unmatched_depth[value] = unmatched_depth + golden.works[step] if golden.signal[value] else 0
            self.latest[value] = latest

    def tensor(self, value: int) -> Any:
        """Raises StepError if the golden's steps cannot run on what the suspect gave them."""
        tensor = self._known(value)
        return self.golden.evaluate(value, self._known, self._recent.put, exact=False) if tensor is None else tensor

    def tensor_if(self, value: int, replaced: Mapping[int, Any], steps: list[int]) -> Any:
        """What `value` would be with some of its ancestors replaced. `steps` are those that make it."""
        golden = self.golden
        changed = {*replaced} if golden.producer[value] == ABSENT else {value, *replaced}
        for step in steps:
            if changed.intersection(golden.reads[step]):
                changed.update(made for made in golden.outputs_of(step) if made not in self.anchors)

        def known(wanted: int) -> Any:
            return replaced.get(wanted) if wanted in changed else self.tensor(wanted)

        return golden.evaluate(value, known, lambda *_: None, exact=False)

    def as_golden(self, value: int, counterpart: int, layout: Layout) -> Array:
        """A suspect value in the shape and dtype of a golden one."""
        arranged = layout.arrange(self.suspect.numbers(counterpart), self.golden.shapes[value])
        return np.asarray(arranged, numpy_dtype(self.golden.values[value].dtype or "float32"))

    def _known(self, value: int) -> Any:
        tensor = self._recent.get(value)
        if tensor is not None:
            return tensor
        if self._parent and value not in self.unmatched_depth.maps[0]:  # type: ignore[attr-defined]
            return self._parent.tensor(value)
        anchor = self.anchors.get(value)
        if anchor is None:
            return self.golden.given(value)
        tensor = self.as_golden(value, anchor.counterpart, anchor.layout)
        self._recent.put(value, tensor)
        return tensor
