"""One run of a model, whatever the framework: the steps that it took, and the means to take any of them again."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from layerglass.base.arrays import Array, dtype_name
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.runtimes.store import TensorStore

GRADIENT = "gradient of "
"""Begins the names of the inputs and outputs of a backward pass."""

UNIFORM_ERROR = 12**-0.5
"""The root mean square of rounding to integers."""

OUTLIER_SHARE = 0.02
"""Calibration may cut this share of a tensor's values off. More is saturation, which is a fault."""


class Kind(enum.Enum):
    ARITHMETIC = enum.auto()
    MOVE = enum.auto()
    """Rearranges, selects or converts values without computing new ones."""
    SHAPE = enum.auto()
    """Depends on its inputs' shapes only."""
    RANDOM = enum.auto()


class StepError(Exception):
    """A step cannot run on the inputs given."""


class Kernel(Protocol):
    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        """Run a step. With `exact`, leave out the rounding to integers and to floats narrower than float32."""


@dataclass(frozen=True, slots=True)
class Grid:
    """The real numbers that a quantized tensor's integers stand for. The arrays broadcast against it."""

    scale: Array
    zero_point: Array

    def real(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float32) - self.zero_point) * self.scale, np.float32)


@dataclass(frozen=True, slots=True)
class Quantization:
    """The rounding that one step does beyond that of its dtypes."""

    label: str
    weights: Mapping[int, float] = field(default_factory=dict)
    """For each weight, by its number of elements: the rounding error relative to its size."""
    input_step: float = 0.0
    """The spacing of the values that the step's activations can take."""
    result: tuple[float, float, float] | None = None
    """For a step that gives integers: the spacing, the lowest and the highest of the values that they stand for."""
    removable: bool = False
    """The step leaves this rounding out when it runs with `exact`."""


@dataclass(slots=True)
class Execution:
    """`graph` has one node per step taken: a loop's body appears once per turn, and a branch only if it ran."""

    graph: Graph = field(default_factory=Graph)
    kinds: list[Kind] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    store: TensorStore = field(default_factory=TensorStore)
    """Inputs, outputs and whatever cannot be computed again; in a full recording, the other activations too."""
    guards: set[int] = field(default_factory=set)
    """Values that decided which steps followed, or their shapes."""
    grids: dict[int, Grid] = field(default_factory=dict)
    quantization: dict[int, Quantization] = field(default_factory=dict)
    compute_dtypes: dict[int, str] = field(default_factory=dict)
    """Steps that compute in less precision than their tensors show, as with TF32 on a GPU."""
    backward_from: int | None = None
    """The first step of the backward pass."""
    idle_modules: list[tuple[int, tuple[str, ...]]] = field(default_factory=list)
    """Modules that were called and did nothing, each with the step that came next."""
    skipped: list[tuple[str, int]] = field(default_factory=list)
    """Parts of the model that this run does not show, each with the number of its nodes that did not run."""
    rerun: Callable[[Mapping[int, Array]], Execution] | None = None
    """Run the model again with some values replaced. The steps up to the last of them keep their numbers."""
    deployed: Callable[[bool], dict[str, Any]] | None = None
    """The outputs of the same call with nothing watching; given True, with compilers off too. Raises StepError."""

    def add_tensor(self, name: str, tensor: Any) -> int:
        if isinstance(tensor, np.ndarray):
            return self.graph.add_value(Value(name, dtype_name(tensor.dtype), tensor.shape))
        return self.graph.add_value(Value(name))

    def add_step(self, node: Node, kind: Kind, kernel: Kernel) -> int:
        self.graph.nodes.append(node)
        self.kinds.append(kind)
        self.kernels.append(kernel)
        return len(self.kinds) - 1

    def outputs(self) -> dict[str, Any]:
        return {name: self.store.get(value) for name, value in self.graph.outputs.items() if value != ABSENT}
