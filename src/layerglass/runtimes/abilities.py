"""What a model may be able to do besides running and tracing. A model has an ability if it has the methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from layerglass.base.arrays import Array
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import RealForms, Trace

if TYPE_CHECKING:
    from layerglass.formats.capture.writer import StepWriter
    from layerglass.runtimes.cut import Cut
    from layerglass.runtimes.dataflow import Dataflow
    from layerglass.runtimes.decoding import Decoder
    from layerglass.runtimes.low_precision import LowPrecision, Recipe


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
class Quantized(Protocol):
    """Lets `diff` take a quantized model's rounding out. Without it, that rounding is simulated, which hides more."""

    def real_forms(self, flow: Dataflow) -> RealForms:
        """`flow` is a trace of this model: `flow.steps` are its nodes, and `flow.tensor(value)` reads a value."""


@runtime_checkable
class Decoding(Protocol):
    """Lets `diff` check a language model's cache. Without it, `--generate` runs the whole text again for each token."""

    def decoder(self) -> Decoder | None:
        """None if this model keeps no cache. Every plain `diff` asks, so it must be quick."""


@runtime_checkable
class Distributed(Protocol):
    """A model that is spread over processes, each of which calls `diff`."""

    def together(self) -> AbstractContextManager[None]:
        """Lasts for a whole comparison. At its end the other processes learn not to wait for this one."""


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


@dataclass(frozen=True, slots=True)
class Generator:
    """The generated code that stored a result."""

    compiler: str
    kernel: str | None = None
    file: str | None = None


class CompiledBuild(Protocol):
    """What a compiler made of a model, for one set of inputs. Its methods raise StepError."""

    trace: Trace
    """The graph that the code was generated from. Each value in its store is what that code really computed."""
    generated: dict[int, Generator]
    """Where the graph's own operators give other bits, a step puts the real result in the place of theirs."""

    def stages(self) -> list[tuple[str, Model]]:
        """The model after each stage that changed its graph, in order, with a name for the stage."""

    def compiled_alone(self, calls: Mapping[int, Sequence[Any]]) -> dict[int, list[Any]]:
        """The results of some steps on these inputs, when each is compiled with nothing to fuse with."""


@runtime_checkable
class Recompiling(Protocol):
    """Lets `diff` name the layer, and the pass or the kernel, at which compiled code is wrong."""

    def recompiled(self, feeds: Mapping[str, Any]) -> AbstractContextManager[CompiledBuild]:
        """Compile it again with the same settings, and watch. Raises StepError."""


@runtime_checkable
class Optimizing(Protocol):
    """A graph that its runtime rewrites before it runs. The trace shows the graph as written."""

    optimizer: str
    """Whose optimizer it is, for the report."""

    def optimized_forms(self) -> Iterator[Model]:
        """The rewritten graph after each stage, as a model that can be traced. Raises StepError."""

    def find_fix(
        self, feeds: Mapping[str, Any], error_of: Callable[[Mapping[str, Any]], float], rounding: float | None
    ) -> dict[str, Any] | None:
        """The passes to switch off, as the report's `optimizer`. None if the model is as wrong with all of them off.

        `error_of` measures outputs against the trace's. `rounding` is the trace's own error, unless it is in float32.
        """


@runtime_checkable
class RoundsAsDeployed(Protocol):
    """A model whose device takes a lower precision than the trace has. Its steps are then compared more strictly."""

    def deployed_rounding(self, flow: Dataflow) -> Mapping[int, str]:
        """For each step of this trace that rounds more as deployed: a float's dtype, or integers such as "int8".

        It is asked only after `run` has worked.
        """


@runtime_checkable
class Requantizing(Protocol):
    """Lets `--advise` build and run the model that it advises. Without this, the new error is only estimated."""

    def low_precision(self, flow: Dataflow) -> LowPrecision:
        """The parts of this model's trace that round, under the names that the runtime's quantizer takes."""

    def recipe(self, parts: Any, golden: Model) -> Recipe | None:
        """How to make this model from `golden`, or None if that is unknown. `parts` comes from `low_precision`."""


@runtime_checkable
class Reproducing(Protocol):
    """For `--repro`."""

    def write_reproducer(self, cut: Cut, folder: Path, name: str, side: str, optimized: bool) -> str:
        """Save what the steps need in files that start with `name`. Returns the source of `run_SIDE()`.

        That function finds the files in the folder `HERE`, and returns the cut's result. Raises StepError.
        """


@runtime_checkable
class LocatingErrors(Protocol):
    """Lets `--sweep` say where a model stops, when the error's message names no step."""

    def locate_error(self, error: BaseException) -> tuple[str | None, str | None]:
        """The path of the module whose code raised the error, and the "file:line". Each is None if unknown."""


@runtime_checkable
class Seedable(Protocol):
    """Makes two captures of a model draw the same random numbers, if its traces are not always seeded."""

    def seeded(self) -> AbstractContextManager[None]:
        """Inside the block, a trace draws from a fixed seed."""


class StepRecorder(Protocol):
    """Writes what a model does to one step of a capture."""

    def run_eagerly(self) -> None:
        """In the steps that are recorded, compiled code is to run uncompiled."""

    def start(self, writer: StepWriter) -> None: ...

    def stop(self) -> bool:
        """False if nothing was recorded."""


@runtime_checkable
class Hookable(Protocol):
    """Lets `layerglass.capture` record the user's own calls as they run. Without this, it records traces.

    Only the built-in runtimes can have this ability, since the `StepWriter` that a recorder writes to is private.
    In another runtime, let your hooks call `add` on `layerglass.capture(None, folder)`.
    """

    def step_recorder(self, operators: bool, modules: Sequence[str]) -> StepRecorder:
        """`modules` are patterns for the paths to record, or none for all. Raises LayerglassError."""

    def run_captured(
        self, feeds: Mapping[str, Any], backward: bool, capture: Callable[[Any], AbstractContextManager[Any]]
    ) -> None:
        """Run once, seeded, inside `with capture(THING)`. THING is the framework's object, as a user would give it."""


@runtime_checkable
class Watchable(Protocol):
    """Lets `layerglass.capture` see the user's calls of a model that is not `Hookable`, and record a trace of each."""

    def watching(self, on_call: Callable[[Mapping[str, Any]], None]) -> AbstractContextManager[None]:
        """Inside the block, `on_call` gets the inputs of each call of the model, before that call runs."""
