"""Takes the rounding out of a model's trace, so that what remains can be compared as strictly as float32.

Each weight that is a rounding of the golden's is put back as it was (`weights`), and each step whose result is a
rounding of its exact result runs in float32 (`arithmetic`). Whatever fails those tests stays in, for the replay
to find.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import FLOAT32_ROUNDOFF, Array, dtype_name, is_numeric, roundoff
from layerglass.base.distance import MASKED_BELOW, norm, ratio, relative_error
from layerglass.graph import ABSENT, Value
from layerglass.graph.operators import Op
from layerglass.locating.noise import exact_kernels
from layerglass.locating.noise.arithmetic import rounds_honestly
from layerglass.locating.noise.counterparts import GoldenWeights
from layerglass.locating.noise.stored import is_narrow, stored_weights
from layerglass.locating.noise.weights import Damage, Fit, Restored, Stored
from layerglass.runtimes.dataflow import Dataflow, Uncertain
from layerglass.runtimes.store import TensorStore, require_room
from layerglass.runtimes.trace import UNIFORM_ERROR, Kind, StepError, Trace

_HELD = 1 << 16
_LEVELS = 256
_WORSE_THAN_NEAREST = 1.5
"""GPTQ exists to beat rounding to nearest on a layer's result. On other inputs it may do a little worse."""


class Unrounded(Dataflow):
    """Its steps and values have the numbers of the `rounded` trace's."""

    def __init__(self, rounded: Dataflow, golden: GoldenWeights | None = None) -> None:
        """`golden` is given for a suspect. The golden's own weights and kernels are taken on trust."""
        built = _Builder(rounded, golden)
        super().__init__(rounded.model, rounded.feeds, golden is not None, built.trace)
        self.rounded, self._is_golden = rounded, golden is None
        self.uncertain, self.inexact, self.tipped = built.uncertain, built.inexact, built.tipped
        self.weights, self.grids = built.weights, built.grids
        self.disowned = built.disowned
        self.corrected = {bias: size for bias, (_, size) in built.corrected.items() if bias in self.uncertain}
        self.damage.update(built.damage)
        self.kept: set[int] = built.kept
        """The steps that still round or cut values off."""
        self.wrong_sums = built.wrong_sums
        """The integer products whose recorded sums are not exact, each with a way to get the right ones."""
        self.certain: set[str] = set()
        self.roundoff = max([self.roundoff, *(one.error for one in self.uncertain.values())])
        self.is_float32 = self.is_float32 and self.roundoff <= FLOAT32_ROUNDOFF

    def retraced(self, replaced: Mapping[int, Array]) -> Dataflow | None:
        if not self._is_golden or (rounded := self.rounded.retraced(replaced)) is None:
            return None
        again = Unrounded(rounded)
        again.trust({value for value in again.uncertain if again.values[value].name in self.certain})
        return again

    def trust(self, values: set[int]) -> None:
        """The other model was given these very weights, so their rounding no longer counts."""
        self.certain.update(self.values[value].name for value in values)
        self.uncertain = {value: shake for value, shake in self.uncertain.items() if value not in values}


def without_rounding(golden: Dataflow, suspect: Dataflow) -> tuple[Dataflow, Dataflow]:
    """Both as they are if the suspect's steps cannot run again, or if the two round alike."""
    if not suspect.can_rerun or _are_identical(golden, suspect):
        return golden, suspect
    exact = golden if golden.is_float32 else Unrounded(golden)
    weights = GoldenWeights(exact, exact.weights if isinstance(exact, Unrounded) else {})
    unrounded = Unrounded(suspect, weights)
    if isinstance(exact, Unrounded):
        exact.trust(weights.found - unrounded.disowned)
    return exact, unrounded


def _are_identical(golden: Dataflow, suspect: Dataflow) -> bool:
    """Then they round alike, and a fault that they share is none of the suspect's."""
    own, theirs = (list(flow.trace.outputs().values()) for flow in (golden, suspect))
    same_steps = golden.canonical == suspect.canonical and len(own) == len(theirs)
    return same_steps and all(
        is_numeric(x) and np.shape(y) == x.shape and not relative_error(x, y) for x, y in zip(own, theirs, strict=True)
    )


class _Builder:
    def __init__(self, flow: Dataflow, golden: GoldenWeights | None) -> None:
        self._flow, self._golden = flow, golden
        self._forms = flow.real_forms()
        self.corrected = self._forms.corrected
        self.grids = flow.trace.grids | self._forms.grids
        self._stored = stored_weights(flow, self._forms)
        self.weights: dict[int, Callable[[], Stored]] = {}
        """Those in low precision, by their value in the new trace."""
        self.uncertain: dict[int, Uncertain] = {}
        self.inexact = dict(flow.inexact)
        self.tipped: dict[int, Array] = {}
        self.damage: dict[int, Damage] = {}
        self.kept: set[int] = set()
        self.wrong_sums: dict[int, Callable[[], Array]] = {}
        self.disowned: set[int] = set()
        """The golden's weights whose counterpart turned out to be no rounding of them."""
        self._live: dict[int, Any] = {ABSENT: None}
        self._as_stored: dict[int, Array] = {}
        self._undecided: dict[int, tuple[int, Stored, Restored]] = {}
        self._dropped: set[int] = set()
        self._choices = _choices(flow)
        self._changed, self._keys = TensorStore(), itertools.count()
        source = flow.trace
        graph = dataclasses.replace(
            source.graph, nodes=list(flow.steps), values=list(flow.values), outputs=dict(source.graph.outputs)
        )
        lists: Any = {name: list(getattr(source, name)) for name in ("kinds", "kernels", "canonical")}
        self.trace: Trace = dataclasses.replace(
            source, graph=graph, store=TensorStore(), grids={}, quantization={}, accumulators={}, **lists
        )
        self.trace.compute_dtypes = dict(source.compute_dtypes)
        if golden is not None:
            require_room(flow.activation_count() * np.float32().itemsize)
        self._run()

    def _run(self) -> None:
        flow, trace = self._flow, self.trace
        ends = {*trace.graph.outputs.values(), *trace.guards} - {ABSENT}
        readers = Counter([*(value for node in flow.steps for value in node.inputs), *ends, ABSENT])
        for value in trace.graph.inputs.values():
            trace.store.put(value, self._tensor(value))
        for step, node in enumerate(flow.steps):
            if len(node.outputs) == 1 and node.outputs[0] in self._stored:
                self._as_constant(step)
            else:
                self._take(step)
            readers.subtract(node.inputs)
            for value in (*node.inputs, *node.outputs):
                if readers[value] <= 0:
                    self._live.pop(value, None)
                    self._as_stored.pop(value, None)
                elif value != ABSENT and flow.is_loaded_late(value) and value not in self._undecided:
                    self._live.pop(value, None)
                    self._as_stored.pop(value, None)
                    self._dropped.add(value)
        for value in ends:
            # The golden's guards say what its steps were traced with.
            is_traced = self._golden is None and value in trace.guards
            if value not in trace.store or is_traced:
                trace.store.put(value, exact_kernels.wide(flow.tensor(value)) if is_traced else self._tensor(value))

    def _tensor(self, value: int) -> Any:
        if value not in self._live:
            if value in self._dropped:
                self._live[value] = self.trace.graph.values[value].load()  # type: ignore[misc]
            elif value in self._stored:
                self._live[value] = self._weight(value, value)
            else:
                self._live[value] = self._describe(value, exact_kernels.wide(self._flow.tensor(value)))
        return self._live[value]

    def _describe(self, value: int, tensor: Any) -> Any:
        flow, old = self._flow, self.trace.graph.values[value]
        if is_numeric(tensor) and (dtype_name(tensor.dtype), tensor.shape) != (old.dtype, old.shape):
            load = self._loader(tensor, lambda: exact_kernels.wide(flow.tensor(value))) if old.constant else None
            self.trace.graph.values[value] = dataclasses.replace(
                old, dtype=dtype_name(tensor.dtype), shape=tensor.shape, load=load
            )
        return tensor

    def _loader(self, tensor: Array, again: Callable[[], Array] | None) -> Callable[[], Array]:
        """A large model's weights are made again each time, or else kept on disk."""
        if not self._flow.is_large or tensor.size < _HELD:
            return lambda: tensor
        if again is None:
            self._changed.put(key := next(self._keys), tensor)
        return again or functools.partial(self._changed.get, key)

    def _as_constant(self, step: int) -> None:
        """A weight that steps unpack becomes a constant of its own, named after the largest stored part."""
        flow, trace = self._flow, self.trace
        (value,) = flow.steps[step].outputs
        parts = [
            read
            for inner in flow.cone([value], (), static=True)
            for read in flow.reads[inner]
            if flow.values[read].constant
        ]
        name = flow.values[max(parts, key=flow.sizes.__getitem__, default=value)].name
        constant = trace.graph.add_value(Value(name, constant=True))
        self._live[value] = self._describe(value, self._weight(value, constant))
        trace.graph.nodes[step] = dataclasses.replace(flow.steps[step], inputs=(constant,))
        trace.kinds[step], trace.canonical[step], trace.kernels[step] = Kind.MOVE, Op.CAST, exact_kernels.unchanged

    def _weight(self, value: int, constant: int) -> Any:
        flow = self._flow
        is_plain = flow.values[value].constant and flow.real[value] and value not in self._forms.weights
        is_plain = is_plain and value not in self._forms.corrected
        if (
            is_plain
            and roundoff(flow.values[value].dtype) <= FLOAT32_ROUNDOFF
            and not (self._golden and self._golden.has_rounded)
        ):
            return flow.tensor(value)
        stored = (read := self._stored[value])()
        if is_plain and (flow.values[value].dtype == "float64" or _is_exact(stored.numbers)):
            return self._describe(constant, exact_kernels.wide(flow.tensor(value)))
        # With a norm folded into the layer, its bias may lie within a correction of the norm's own, and yet be another.
        is_folded = value in self._forms.corrected and self._forms.corrected[value][0] in self.uncertain
        golden = None if is_folded else self._golden
        found = golden.restored(stored) if golden else Restored(Fit.UNRELATED, stored.real)
        if found.fit is Fit.UNRELATED and found.tensor is stored.real:
            found = dataclasses.replace(found, load=lambda: read().real)
        if not is_plain:
            self._as_stored[value] = stored.real
        if not is_plain or is_narrow(stored.numbers):
            self.weights[constant] = self._stored[value]
        if found.fit is Fit.MOVED:
            self._undecided[value] = constant, stored, found
        return self._settle(constant, stored, found)

    def _settle(self, constant: int, stored: Stored, found: Restored) -> Array:
        tensor, values = found.tensor, self.trace.graph.values
        values[constant] = dataclasses.replace(
            values[constant], dtype="float32", shape=tensor.shape, load=(load := self._loader(tensor, found.load))
        )
        if found.damage:
            self.damage[constant] = found.damage
        if found.fit is Fit.UNRELATED and constant in self.weights:
            error = ratio(
                UNIFORM_ERROR * norm(np.broadcast_to(stored.step, tensor.shape)[tensor > MASKED_BELOW]),
                norm(tensor[tensor > MASKED_BELOW]),
            )
            self.uncertain[constant] = Uncertain(
                min(error, 1.0), functools.partial(_rounded_anew, self.weights[constant])
            )
        elif (errors := found.factor_error) is not None:
            self.uncertain[constant] = Uncertain(
                float(errors.mean()),
                lambda chance: np.asarray(load() * (1 + errors * _signs(chance, errors.shape)), np.float32),
            )
        return tensor

    def _take(self, step: int) -> None:
        flow, trace, node = self._flow, self.trace, self._flow.steps[step]
        inputs = [self._tensor(value) for value in node.inputs]
        if trace.kinds[step] is Kind.RANDOM:
            results: list[Any] = [
                exact_kernels.wide(flow.tensor(value)) if value != ABSENT else None for value in node.outputs
            ]
        else:
            try:
                results = self._exactly(step, inputs)
            except StepError:
                kernel = trace.kernels[step] = exact_kernels.AsRecorded(flow, step, self.grids)
                results = list(kernel(inputs))
                self.kept.add(step)
                if step in flow.trace.quantization:
                    trace.quantization[step] = flow.trace.quantization[step]
                if step in flow.trace.accumulators:
                    trace.accumulators[step] = flow.trace.accumulators[step]
        for value, tensor in zip(node.outputs, results, strict=True):
            if value in self._choices and not np.array_equal(tensor, recorded := flow.tensor(value)):
                self.tipped[value], tensor = tensor, recorded
            if value != ABSENT:
                self._live[value] = self._describe(value, tensor)
                is_costly = self._golden is not None and flow.signal[value] and flow.works[step]
                if is_costly or value in self._choices or trace.kinds[step] in (Kind.SHAPE, Kind.RANDOM):
                    trace.store.put(value, tensor)

    def _exactly(self, step: int, inputs: list[Any]) -> list[Any]:
        """Raises StepError if the step has to keep its rounding."""
        flow, node = self._flow, self._flow.steps[step]
        kernel = exact_kernels.exact_kernel(flow, step, self._forms, self.grids, inputs)
        if self._golden and self._may_round(step):
            recorded = [self._recorded(value) for value in node.inputs]
            if not rounds_honestly(flow, step, kernel.unlimited, recorded, self.grids):
                if not _adds_integers(flow, step):
                    raise StepError("its result is no rounding of the exact one")
                self.wrong_sums[step] = functools.partial(self._right_sums, step, kernel)
        results = list(kernel(inputs))
        if self._decide(step, kernel, inputs, results):
            results = list(kernel([self._tensor(value) for value in node.inputs]))
        if len(results) != len(node.outputs):
            raise StepError("it gives another number of results")
        for value, tensor in zip(node.outputs, results, strict=True):
            is_scratch = value == ABSENT or not flow.consumers[value] or value in self._choices
            if not is_scratch and is_numeric(tensor) and flow.signal[value] and tensor.shape != flow.shapes[value]:
                raise StepError("it gives another shape")
        if step in flow.by_hand and flow.canonical[step] is Op.ROUND:
            # Fractions of a level lose digits beside a zero point.
            typical = float(np.median(np.abs(results[0] - np.median(results[0]))))
            self.inexact[step] = _LEVELS * FLOAT32_ROUNDOFF / max(typical, 0.1)
        if kernel.saturates:
            self.kept.add(step)
        self.trace.kernels[step] = kernel
        if step in self._forms.kernels:
            self.trace.compute_dtypes.pop(step, None)
        return results

    def _right_sums(self, step: int, kernel: exact_kernels.Exact) -> Array:
        flow, inputs = self._flow, self._flow.steps[step].inputs
        real = [
            self._stored[value]().real if value in self._forms.weights else self._recorded(value) for value in inputs
        ]
        sums, grid = kernel.unlimited(real)[0], self.grids.get(flow.outputs_of(step)[0])
        return np.rint(sums / grid.scale + grid.zero_point if grid else sums).astype(np.int32)

    def _may_round(self, step: int) -> bool:
        flow = self._flow
        made = [value for value in flow.outputs_of(step) if flow.sizes[value]]
        keeps_its_kernel = step in flow.trace.compute_dtypes and step not in self._forms.kernels
        if not made or keeps_its_kernel or not (flow.works[step] or flow.canonical[step] is Op.CAST):
            return False
        if not flow.signal[made[0]]:
            return False
        return step in self._forms.kernels or any(
            roundoff(flow.values[value].dtype) > FLOAT32_ROUNDOFF for value in made
        )

    def _recorded(self, value: int) -> Any:
        if value in self._as_stored and (value in self._forms.weights):
            return self._as_stored[value]
        if value in self._dropped and value in self._forms.weights:
            return self._stored[value]().real
        tensor = None if value == ABSENT else self._flow.tensor(value)
        return self.grids[value].real(tensor) if value in self.grids else tensor  # type: ignore[arg-type]

    def _decide(self, step: int, kernel: exact_kernels.Run, inputs: list[Any], results: list[Any]) -> bool:
        """Judges each moved weight on the result of its first layer. True if one has to stay as it is stored."""
        flow, reads = self._flow, self._flow.steps[step].inputs
        if not self._undecided or not any(flow.signal[read] for read in flow.reads[step]):
            return False
        static = [read for read in flow.reads[step] if not flow.signal[read]]
        steps = flow.cone(static, self._undecided, static=True)

        def carried(value: int, weight: Array) -> dict[int, Any]:
            moved = {value: weight}
            for inner in (inner for inner in steps if not moved.keys().isdisjoint(flow.reads[inner])):
                tensors = [moved[v] if v in moved else self._recomputed(v) for v in flow.steps[inner].inputs]
                moved.update(zip(flow.steps[inner].outputs, self.trace.kernels[inner](tensors), strict=True))  # type: ignore[misc]
            return moved

        def error_with(value: int, weight: Array) -> float:
            moved = carried(value, weight)
            return relative_error(results[0], kernel([moved.get(v, x) for v, x in zip(reads, inputs, strict=True)])[0])

        changed = False
        for value in {*static, *(read for inner in steps for read in flow.reads[inner])} & self._undecided.keys():
            constant, stored, found = self._undecided.pop(value)
            errors = np.random.default_rng(0).random(found.tensor.shape, np.float32) - 0.5
            if error_with(value, stored.real) > _WORSE_THAN_NEAREST * error_with(
                value, found.tensor + errors * stored.step
            ):
                self._live.update(carried(value, self._settle(constant, stored, Restored(Fit.UNRELATED, stored.real))))
                if self._golden and (source := self._golden.counterpart(stored)):
                    self.disowned.add(source.value)
                changed = True
        return changed

    def _recomputed(self, value: int) -> Any:
        return self._live[value] if value in self._live else exact_kernels.wide(self._flow.tensor(value))


def _adds_integers(flow: Dataflow, step: int) -> bool:
    return flow.is_product(step) and [flow.values[value].dtype for value in flow.outputs_of(step)] == ["int32"]


def _choices(flow: Dataflow) -> set[int]:
    """The indices and flags that decided which steps ran. They stay as recorded, or the trace would not fit."""
    found: set[int] = set()
    stack = list(flow.trace.guards)
    while stack:
        value = stack.pop()
        if value not in found and flow.signal[value] and not flow.real[value] and flow.producer[value] != ABSENT:
            found.add(value)
            stack += flow.reads[flow.producer[value]]
    return found


def _is_exact(tensor: Array) -> bool:
    """Zeros, ones, halves and masks were not rounded on their way into a narrow float."""
    for part in (tensor.reshape(-1)[:64], tensor):
        wide = part.astype(np.float32)
        if not ((np.frexp(wide)[0] * 8 % 1 == 0) & ((np.abs(wide) > 1e-4) | (wide == 0)) | (wide < MASKED_BELOW)).all():
            return False
    return True


def _rounded_anew(load: Callable[[], Stored], chance: np.random.Generator) -> Array:
    """No error is small by chance, as one draw decides a whole channel of a bias. A single number gets the largest."""
    stored = load()
    errors = _signs(chance, stored.real.shape) * (0.5 if stored.real.size < 8 else UNIFORM_ERROR)
    return np.asarray(np.where(stored.real < MASKED_BELOW, stored.real, stored.real + errors * stored.step), np.float32)


def _signs(chance: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.asarray(chance.integers(0, 2, shape) * 2 - 1, np.float32)
