"""One run of a model in any runtime: the steps that it took, and the means to run any of them again."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from layerglass.base.arrays import Array, dtype_name
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.graph.operators import Op, OperatorTable
from layerglass.runtimes.blocks import BlockWeight
from layerglass.runtimes.store import TensorStore

GRADIENT = "gradient of "
"""Begins the names of the inputs and outputs of a backward pass."""

UNIFORM_ERROR = 12**-0.5
"""The root mean square of rounding to integers."""

OUTLIER_SHARE = 0.02
"""Calibration may cut this share of a tensor's values off. More may be saturation, which is a fault."""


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
        """Run a step. With `exact`, compute in float32 where the step uses a narrower float."""


@runtime_checkable
class Adjustable(Protocol):
    """A kernel whose settings hypotheses can change: an axis, an epsilon, a padding."""

    def settings(self) -> dict[str, Any]: ...

    def changed(self, settings: Mapping[str, Any]) -> Kernel: ...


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
    bits: int = 0
    """For a step whose inside was not recorded: its products round to integers of this width, on unknown grids."""
    input_block: int = 0
    """Its activations are rounded to 8 bits in blocks of this many, each with a scale. `input_step` is the mean."""


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    levels: Array
    """Its integers, unpacked into the weight's own shape."""
    grid: Grid

    @classmethod
    def from_codes(cls, codes: Array, scales: Array, codebook: Array) -> QuantizedWeight:
        """For levels that are not evenly spaced, such as NF4's. Each element gets the larger gap beside its level."""
        numbers, ranks = np.unique(codebook.astype(np.float32), return_inverse=True)
        gaps, levels = np.diff(numbers), ranks[codes].astype(np.float32)
        spacing = np.maximum(np.append(gaps, 0), np.insert(gaps, 0, 0)).astype(np.float32)[ranks][codes]
        return cls(levels, Grid(spacing * scales, levels - numbers[ranks][codes] / spacing))


@dataclass(slots=True)
class RealForms:
    """A trace's quantized parts in real numbers. Each tensor that has a grid is replaced by what it stands for."""

    weights: dict[int, Callable[[], QuantizedWeight | BlockWeight]] = field(default_factory=dict)
    """By value."""
    kernels: dict[int, Callable[[Sequence[Any]], Sequence[Any]]] = field(default_factory=dict)
    """By step: the step on real numbers, with no rounding and no limits."""
    grids: dict[int, Grid] = field(default_factory=dict)
    """For stored integers, and for the rows that are looked up in them."""
    corrected: dict[int, tuple[int, Array]] = field(default_factory=dict)
    """For each bias that was moved to cancel a layer's mean error: the layer's weight, and that error's usual size."""


@dataclass(slots=True)
class Trace:
    """`graph` has one node per step taken: a loop's body appears once per turn, and a branch only if it ran."""

    graph: Graph = field(default_factory=Graph)
    operators: OperatorTable = field(default=OperatorTable())
    """How the framework spells the canonical operators and their settings."""
    canonical: list[Op] = field(default_factory=list)
    """Each step's canonical operator."""
    kinds: list[Kind] = field(default_factory=list)
    kernels: list[Kernel | None] = field(default_factory=list)
    """None for a step that cannot run again."""
    scopes_are_calls: bool = False
    """Each scope is a module whose call was seen. Else scopes come from names, and an empty one means "unknown"."""
    store: TensorStore = field(default_factory=TensorStore)
    """Inputs, outputs and whatever cannot be computed again; in a full recording, the other activations too."""
    guards: set[int] = field(default_factory=set)
    """Values that decided which steps followed, or their shapes."""
    grids: dict[int, Grid] = field(default_factory=dict)
    quantization: dict[int, Quantization] = field(default_factory=dict)
    compute_dtypes: dict[int, str] = field(default_factory=dict)
    """Steps that compute in less precision than their tensors show, as with TF32 on a GPU."""
    accumulators: dict[int, str] = field(default_factory=dict)
    """Products that add up in this dtype, which is narrower than float32."""
    inexact: dict[int, float] = field(default_factory=dict, kw_only=True)
    """How far approximate kernels have moved a step's result, relative to its size; infinite if that is not known.
    It is given for those kernels, and for the steps after them up to the next matrix product."""
    backward_from: int | None = None
    """The first step of the backward pass."""
    idle_modules: list[tuple[int, tuple[str, ...]]] = field(default_factory=list)
    """Modules that were called and did nothing, each with the step that came next."""
    skipped: list[tuple[str, int]] = field(default_factory=list)
    """Parts of the model that this run does not show, each with the number of its nodes that did not run."""
    files: list[tuple[int, str]] = field(default_factory=list)
    """For a model in several files: each step at which a run of one of them begins, with that file's name."""
    calls: list[int] = field(default_factory=list)
    """For a decoder: the first step of each call."""
    ranks: dict[int, int] = field(default_factory=dict)
    """For a model that is spread over ranks: the rank of each step, except those that all ranks take alike."""
    by_rank: dict[str, int | None] = field(default_factory=dict)
    """The outputs that differ between ranks. Each holds all of theirs side by side, or the one at the given place."""

    def add_tensor(self, name: str, tensor: Any) -> int:
        if isinstance(tensor, np.ndarray):
            return self.graph.add_value(Value(name, dtype_name(tensor.dtype), tensor.shape))
        return self.graph.add_value(Value(name))

    def add_step(self, node: Node, kind: Kind, kernel: Kernel | None, canonical: Op | None = None) -> int:
        """Without `canonical`, the step's operator is looked up in `operators`."""
        self.graph.nodes.append(node)
        self.canonical.append(Op(canonical) if canonical else self.operators.canonical(node.op))
        self.kinds.append(kind)
        self.kernels.append(kernel)
        return len(self.kinds) - 1

    def add_input(self, name: str, array: Array) -> int:
        value = self.graph.inputs[name] = self.add_tensor(name, array)
        self.store.put(value, array)
        return value

    def add_weight(self, name: str, array: Array) -> int:
        return self.graph.add_value(Value(name, dtype_name(array.dtype), array.shape, True, lambda: array))

    def add_output(self, name: str, value: int) -> None:
        self.graph.outputs[name] = value

    def record(
        self,
        name: str,
        op: str,
        inputs: Sequence[int],
        results: Sequence[Array],
        *,
        kernel: Kernel | None = None,
        kind: Kind = Kind.ARITHMETIC,
        canonical: Op | None = None,
        module: str = "",
        source: str | None = None,
    ) -> tuple[int, ...]:
        """Add a step and keep its results. Returns their values, for later steps to read."""
        made = tuple(self.add_tensor(f"{name}:{index}" if index else name, x) for index, x in enumerate(results))
        for value, result in zip(made, results, strict=True):
            self.store.put(value, result)
        scope = tuple(module.split(".")) if module else ()
        self.add_step(Node(name, op, tuple(inputs), made, scope, source=source), kind, kernel, canonical)
        return made

    def outputs(self) -> dict[str, Any]:
        return {name: self.store.get(value) for name, value in self.graph.outputs.items() if value != ABSENT}
