"""For `--advise`: the parts of a model that compute in low precision, and how to keep some of them in float."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from layerglass.base.arrays import FLOAT32_ROUNDOFF, roundoff
from layerglass.runtimes.dataflow import CONVERSIONS, Dataflow
from layerglass.runtimes.model import Model

Tensors = Mapping[str, Any]


class Part(NamedTuple):
    """What can be kept in float on its own: a module, or a node under its name in the float model."""

    name: str
    operator: str
    weights: int


class LowPrecision:
    """The suspect's modules that round. A runtime whose tools work on other parts has a subclass."""

    scheme = "pytorch"
    """How the precision was lowered, for the report."""
    keyword = "keep_in_float"
    """The name under which the advice lists the parts."""

    def __init__(self, suspect: Dataflow) -> None:
        self.suspect = suspect
        steps = (step for step, op in enumerate(suspect.canonical) if suspect.reads[step] and op not in CONVERSIONS)
        self.parts = {step: self._part(step) for step in steps if self._rounds(step)}
        self.weights: dict[str, int] = {}
        for part in self.parts.values():
            self.weights[part.name] = max(part.weights, self.weights.get(part.name, 0))

    def to_keep(self, steps: Iterable[int]) -> frozenset[str]:
        """The parts to keep in float so that these steps do not round."""
        return frozenset(self.parts[step].name for step in steps if step in self.parts)

    def _is_low(self, value: int) -> bool:
        return value in self.suspect.trace.grids or roundoff(self.suspect.values[value].dtype) > FLOAT32_ROUNDOFF

    def _is_unpacked(self, value: int) -> bool:
        """A weight that the model's own code makes from stored integers."""
        return (
            not self.suspect.signal[value] and self.suspect.producer[self.suspect.whole(value)] in self.suspect.by_hand
        )

    def _rounds(self, step: int) -> bool:
        suspect = self.suspect
        if (
            step in suspect.trace.quantization
            or step in suspect.by_hand
            or any(map(self._is_unpacked, suspect.reads[step]))
        ):
            return True
        return suspect.works[step] and any(map(self._is_low, suspect.outputs_of(step)))

    def _part(self, step: int) -> Part:
        suspect, node = self.suspect, self.suspect.steps[step]
        quantization = suspect.trace.quantization.get(step)
        matrices = (read for read in suspect.reads[step] if suspect.is_matrix(read) or self._is_unpacked(read))
        stored = sum(suspect.sizes[suspect.source[read]] for read in matrices)
        weights = sum(quantization.weights) if quantization and quantization.weights else stored
        return Part(".".join(node.scope) or node.name, node.op, weights)


class Recipe(Protocol):
    """The call of a quantizer or converter that makes the suspect from the golden."""

    runtime: str
    """Whose tool it is, for the report."""
    settings: dict[str, str]
    """Keyword arguments, as source text."""

    def finer(self) -> Iterator[Recipe]:
        """Other settings of the same tool that may round less, and keep every weight in its type."""

    def code(self, keep: Sequence[str]) -> str:
        """Python source for the user, which makes the model with these parts in float."""

    def built(self, keep: Sequence[str], calibration: Sequence[Tensors]) -> AbstractContextManager[Model]:
        """The model that the code makes. `calibration` holds feeds of the golden. Raises StepError."""

    def runners(self, model: Model) -> list[Callable[[Tensors], Tensors]]:
        """The ways to run the suspect or a built model, as deployed first. The worst counts. Raises StepError."""


def list_source(keyword: str, names: Sequence[str]) -> str:
    """Python source that assigns the list of names to `keyword`."""
    return f"{keyword} = [{wrapped_items(list(map(string_source, names)))}]"


def string_source(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def wrapped_items(items: Sequence[str]) -> str:
    rows: list[str] = []
    for item in items:
        if rows and len(rows[-1]) + len(item) < 96:
            rows[-1] += f" {item},"
        else:
            rows.append(f"    {item},")
    return "\n".join(["", *rows, ""]) if rows else ""
