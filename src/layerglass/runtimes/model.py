"""What every runtime has to provide. What it may add is in `abilities`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from layerglass.graph import Shape
from layerglass.runtimes.trace import Trace

if TYPE_CHECKING:
    from layerglass.runtimes.defaults import Default


@dataclass(frozen=True, slots=True)
class InputSpec:
    name: str
    dtype: str | None = None
    shape: Shape | None = None
    """The shape that the model declares and insists on."""
    hint: Shape | None = None
    """A shape that probably works, for a model that declares none."""
    required: bool = True
    limit: int | None = None
    """For an index into a table: the number of rows."""
    levels: str | None = None
    """For real numbers that the model takes quantized: its integer type. An input of that type stays as it is."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where and how a model is to run, if the user asks for a change."""

    device: str | None = None
    provider: str | None = None
    dtype: str | None = None
    weights: Path | Mapping[str, Any] | None = None
    compile: bool = False


class Model(abc.ABC):
    """One model, ready to run. No method changes the user's object, or the arrays that it is given."""

    folder: str | None = None
    """A hub name or folder that may hold the model's tokenizer or processor."""
    example: Any = None
    """Inputs that came with the model."""
    takes_other_settings = False
    """It takes keywords that `input_specs` does not list, as a function with `**kwargs` does."""
    takes_other_tensors = False
    """Those keywords may be tensors too."""
    operator_domain = ""
    """The `domain` that a capture stores with each of its operators."""
    others: Mapping[str, Model] = MappingProxyType({})
    """Other builds that the same name stands for, as a folder may hold. A suspect passes only if they do too."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.notes: list[str] = []
        """Sentences for the report."""

    @abc.abstractmethod
    def input_specs(self) -> list[InputSpec]:
        """The inputs that it takes."""

    @abc.abstractmethod
    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, from a run as deployed: optimized, and with nothing watching. Raises StepError."""

    @abc.abstractmethod
    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        """Run it one step at a time. Raises LayerglassError if it does not run on these inputs.

        Unless `keep_all`, the results of steps that have a kernel need not be stored.
        """


@dataclass(frozen=True)
class Runtime:
    """One way to run models, registered under the entry point group `layerglass.runtimes`.

    Both functions get a `Path` for a file or folder, the object behind `file.py:name`, and anything else as it is.
    """

    name: str
    recognizes: Callable[[Any], bool]
    """It is asked about other runtimes' models too, so it must be quick and import no framework."""
    open: Callable[[Any, Placement], Model]
    """Raises LayerglassError for bad input."""
    options: tuple[str, ...] = ()
    """The fields of `Placement` that it follows. A user who sets another one gets an error."""
    takes: str = ""
    """Its kinds of model, for the manual."""
    extra: str = ""
    """The extra of layerglass that installs what it needs."""
    defaults: Sequence[Default] = ()
    """With these, a report says which argument to pass."""
