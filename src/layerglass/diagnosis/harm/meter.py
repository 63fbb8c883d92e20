"""Measures harm to the outputs as one number, in the measure that the deciding output is judged by."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.layouts import SAME_ORDER
from layerglass.diagnosis.stages.locate import Located
from layerglass.locating.output_kinds import CHOICES, OutputKind
from layerglass.locating.output_measures import as_rows, compare_choices, worst_cosine, worst_part
from layerglass.locating.outputs import Outputs, output_errors

_BY_IMPORTANCE = (*CHOICES, OutputKind.EMBEDDINGS, OutputKind.OTHER, OutputKind.IDS)
_MOST_IN_FLOAT64 = 1 << 22
"""One step's KL divergence can be below float32's rounding. Outputs with more elements average that out."""


class Meter:
    def __init__(self, located: Located, real: Array | None) -> None:
        """`real` marks the positions that are no padding."""
        replay, meanings = located.log.exact or located.log.replay, located.fitness.meanings
        unfit = {output.suspect for output in located.fitness.outputs if output.shortfall}
        pairs = [pair for pair in located.log.pairs if pair.layout and pair.suspect in meanings]
        judged = [pair for pair in pairs if meanings[pair.suspect].kind in _BY_IMPORTANCE]
        judged.sort(key=lambda pair: (pair.suspect not in unfit, _BY_IMPORTANCE.index(meanings[pair.suspect].kind)))
        self._pairs, self._real = judged[:1] or pairs, real
        self._meaning = meanings[judged[0].suspect] if judged else None
        golden, suspect = (Outputs.of_run(flow.trace) for flow in (replay.golden, replay.suspect))
        self._shapes = golden.shapes
        self.outputs = [pair.suspect for pair in self._pairs]
        self.golden = {pair.suspect: golden.tensor(pair.golden) for pair in self._pairs}
        self._unrounded = self._arranged({name: suspect.tensor(name) for name in self.outputs})
        kind = self._meaning and self._meaning.kind
        self.measure = "kl" if kind in CHOICES else "cosine" if kind is OutputKind.EMBEDDINGS else "error"

    def harm(self, outputs: Mapping[str, Any]) -> float:
        """How far the suspect's outputs have moved from where they are without rounding."""
        return self.distance(self._arranged(outputs))

    def distance(self, outputs: Mapping[str, Any]) -> float:
        """The same for tensors in the golden's layout."""
        meaning, name = self._meaning, self.outputs[0]
        own, theirs = self._unrounded[name], outputs[name]
        if meaning and self.measure == "kl":
            wide = np.float64 if own.size <= _MOST_IN_FLOAT64 else np.float32
            rows = [as_rows(np.asarray(side, wide), meaning.axis, self._real) for side in (own, theirs)]
            found = compare_choices(rows[0], rows[1], meaning.kind is OutputKind.PROBABILITIES).kl
        elif meaning and self.measure == "cosine":
            found = max(1 - worst_cosine(own, theirs, meaning.axis, self._real), 0.0)
        else:
            same = [pair._replace(golden=pair.suspect, layout=SAME_ORDER) for pair in self._pairs]
            found = output_errors(Outputs.of(self._unrounded), Outputs.of(outputs), same, self._real)[0] or 0.0
            if meaning and meaning.kind is OutputKind.OTHER and (part := worst_part(own, theirs, self._real)):
                found = max(found, part.error)
        return math.inf if math.isnan(found) else found

    def _arranged(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            pair.suspect: pair.layout.arrange(outputs[pair.suspect], self._shapes[pair.golden])
            for pair in self._pairs
            if pair.layout
        }
