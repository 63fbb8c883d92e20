"""Runs a recipe's code, and measures the model that it writes."""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.distance import relative_error
from layerglass.diagnosis.advice.lowering import Scheme
from layerglass.diagnosis.advice.recipes import RESULT, Recipe
from layerglass.locating.outputs import OutputPair, Outputs, output_errors
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.onnx.model import OnnxModel
from layerglass.runtimes.trace import StepError

# The user's calibration data is not at hand, so the ranges that it gave are taken from the suspect.
_CALIBRATION = """
import json, pathlib, numpy
from onnxruntime.quantization import CalibrationDataReader

class Reader(CalibrationDataReader):
    stored = json.loads(pathlib.Path("calibration.json").read_text())
    batches = iter(stored["batches"])

    def get_next(self):
        batch = next(self.batches, None)
        return batch and {name: numpy.load(file) for name, file in batch.items()}

reader = Reader()
grids = {
    name: [{"scale": numpy.array(scale, numpy.float32), "zero_point": numpy.array(zero_point, dtype)}]
    for name, (scale, zero_point, dtype) in reader.stored["grids"].items()
}
"""


class Sample(NamedTuple):
    """One set of inputs, and how its report measured the output error."""

    inputs: Any
    expected: dict[str, Any]
    pairs: list[OutputPair]
    padding: Array | None


class Workshop:
    def __init__(
        self, models: Sequence[OnnxModel], recipe: Recipe, samples: Sequence[Sample], aliases: Mapping[str, str]
    ) -> None:
        self._golden, self._suspect = models
        self._recipe = recipe
        self._samples = samples
        self._feeds = [[own.arguments for own in fit_inputs(models, x.inputs, aliases)[0]] for x in samples]

    def error_of(self, model: OnnxModel) -> float:
        """The root mean square over the samples. Raises StepError."""
        runs = [model.session()]
        if self._recipe.scheme is Scheme.FLOAT16:  # The CPU provider computes in float32, which a GPU does not.
            runs.append(lambda feeds: model.trace(feeds, False).outputs())
        squares = [
            max(_error(sample, run(feeds[1])) for run in runs) ** 2
            for sample, feeds in zip(self._samples, self._feeds, strict=True)
        ]
        return math.sqrt(sum(squares) / len(squares))

    def uncertainty(self) -> float:
        """The relative standard error of the suspect's output error, from how it varies between a batch's rows."""
        session, squares = self._suspect.session(), []
        for sample, feeds in zip(self._samples, self._feeds, strict=True):
            pair = max(sample.pairs, key=lambda pair: sample.expected[pair.golden].size)
            own, theirs = sample.expected[pair.golden], session(feeds[1])[pair.suspect]
            if own.ndim > 1 and own.shape == theirs.shape:
                squares += [relative_error(*rows) ** 2 for rows in zip(own, theirs, strict=True)]
        if len(squares) < 2 or not 0 < sum(squares) < math.inf:
            return 0.0
        return float(np.std(squares, ddof=1) / np.mean(squares)) / math.sqrt(len(squares)) / 2

    def error_keeping(self, keep: Sequence[str], recipe: Recipe) -> float:
        """The quantizers log, print and may crash, so they get a process of their own. Raises StepError."""
        source = str(self._golden.path.absolute())
        with tempfile.TemporaryDirectory(prefix="layerglass-", ignore_cleanup_errors=True) as folder:
            if self._recipe.scheme in (Scheme.QDQ, Scheme.OPERATORS):
                self._write_calibration(Path(folder))
                script = _CALIBRATION + recipe.code(source, keep, 'extra_options={"TensorQuantOverrides": grids}')
            else:
                script = recipe.code(source, keep)
            child = subprocess.run([sys.executable, "-P", "-"], input=script.encode(), capture_output=True, cwd=folder)
            if child.returncode:
                said = child.stderr.decode(errors="replace").strip().splitlines()
                raise StepError(said[-1][:200] if said else f"it ended with status {child.returncode}")
            return self.error_of(OnnxModel(Path(folder, RESULT), self._suspect.providers[0]))

    def _write_calibration(self, folder: Path) -> None:
        batches = []
        for index, feeds in enumerate(self._feeds):
            batches.append({name: f"{index}-{place}.npy" for place, name in enumerate(feeds[0])})
            for name, file in batches[-1].items():
                np.save(folder / file, feeds[0][name])
        (folder / "calibration.json").write_text(json.dumps({"batches": batches, "grids": self._recipe.grids}))


def _error(sample: Sample, outputs: Mapping[str, Any]) -> float:
    error, _ = output_errors(Outputs.of(sample.expected), Outputs.of(outputs), sample.pairs, sample.padding)
    return math.inf if error is None else error
