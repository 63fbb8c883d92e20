"""What a model may be able to do besides running and tracing. A model has an ability if it has the methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from layerglass.base.arrays import Array
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import Trace

if TYPE_CHECKING:
    from layerglass.runtimes.cut import Cut


@dataclass(frozen=True, slots=True)
class Parameter:
    load: Callable[[], Array]
    learns: bool
    """False if it is frozen, or is a buffer."""


@runtime_checkable
class Replacing(Protocol):
    """Lets `diff` follow a model whose values choose its steps, as in a branch or a mixture of experts."""

    def trace_with(self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array]) -> Trace:
        """Trace again with some results replaced. The values up to the last of them keep their numbers."""


@runtime_checkable
class Differentiable(Protocol):
    """For `--backward`."""

    def parameters(self) -> dict[str, Parameter]:
        """Every stored tensor, by its dotted name."""

    def with_backward(self, seeds: Mapping[str, Array]) -> Model:
        """The same model, followed by its backward pass from these gradients of its outputs.

        Its trace has an input "gradient of NAME" for each seed. It has such an output for each parameter and
        floating input.
        """


@runtime_checkable
class Reloadable(Protocol):
    """Lets a golden run with the weights of a capture that was made later in training."""

    def using_weights(self, weights: Mapping[str, Array]) -> AbstractContextManager[None]:
        """Inside the block, the stored tensors with these names hold these values."""


@runtime_checkable
class Compiled(Protocol):
    """Lets `diff` show that compiled or fused code is what makes a run differ from the trace."""

    compiled_modules: list[str]

    def run_uncompiled(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """As `run`, with every compiler and fused kernel off."""


@runtime_checkable
class Optimizing(Protocol):
    """A graph that its runtime rewrites before it runs. The trace shows the graph as written."""

    optimizer: str
    """Whose optimizer it is, for the report."""

    def optimized_forms(self) -> Iterator[Model]:
        """The rewritten graph after each stage, as a model that can be traced. Raises StepError."""

    def find_cure(
        self, feeds: Mapping[str, Any], error_of: Callable[[Mapping[str, Any]], float], rounding: float | None
    ) -> dict[str, Any] | None:
        """The passes to switch off, as the report's `optimizer`. None if the model is as wrong with all of them off.

        `error_of` measures outputs against the trace's. `rounding` is the trace's own error, unless it is in float32.
        """


@runtime_checkable
class Reproducing(Protocol):
    """For `--repro`."""

    def write_reproducer(self, cut: Cut, folder: Path, name: str, side: str, optimized: bool) -> str:
        """Save what the steps need in files that start with `name`. Returns the source of `run_SIDE()`.

        That function finds the files in the folder `HERE`, and returns the cut's result. Raises StepError.
        """
