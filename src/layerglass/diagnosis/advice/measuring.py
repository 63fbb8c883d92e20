"""Measures the output error of the suspect, and of the models that are built to try the advice."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.distance import relative_error
from layerglass.locating.outputs import OutputPair, Outputs, output_errors
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.low_precision import Recipe
from layerglass.runtimes.model import Model


class Sample(NamedTuple):
    """One set of inputs, and how its report measured the output error."""

    inputs: Any
    expected: dict[str, Any]
    pairs: list[OutputPair]
    padding: Array | None


class ErrorMeter:
    def __init__(
        self, models: Sequence[Model], recipe: Recipe, samples: Sequence[Sample], aliases: Mapping[str, str]
    ) -> None:
        self._suspect = models[1]
        self._recipe = recipe
        self._samples = samples
        self._feeds = [[own.arguments for own in fit_inputs(models, x.inputs, aliases)[0]] for x in samples]

    def error_of(self, model: Model) -> float:
        """The root mean square over the samples. Raises StepError."""
        runs = self._recipe.runners(model)
        squares = [
            max(_error(sample, run(feeds[1])) for run in runs) ** 2
            for sample, feeds in zip(self._samples, self._feeds, strict=True)
        ]
        return math.sqrt(sum(squares) / len(squares))

    def uncertainty(self) -> float:
        """The relative standard error of the suspect's output error, from how it varies between a batch's rows."""
        session, squares = self._recipe.runners(self._suspect)[0], []
        for sample, feeds in zip(self._samples, self._feeds, strict=True):
            pair = max(sample.pairs, key=lambda pair: sample.expected[pair.golden].size)
            own, theirs = sample.expected[pair.golden], session(feeds[1])[pair.suspect]
            if own.ndim > 1 and own.shape == theirs.shape:
                squares += [relative_error(*rows) ** 2 for rows in zip(own, theirs, strict=True)]
        if len(squares) < 2 or not 0 < sum(squares) < math.inf:
            return 0.0
        return float(np.std(squares, ddof=1) / np.mean(squares)) / math.sqrt(len(squares)) / 2

    def error_keeping(self, keep: Sequence[str], recipe: Recipe) -> float:
        """The error of the model that `recipe` builds with these parts in float. Raises StepError."""
        with recipe.built(keep, [feeds[0] for feeds in self._feeds]) as model:
            return self.error_of(model)


def _error(sample: Sample, outputs: Mapping[str, Any]) -> float:
    error, _ = output_errors(Outputs.of(sample.expected), Outputs.of(outputs), sample.pairs, sample.padding)
    return math.inf if error is None else error
