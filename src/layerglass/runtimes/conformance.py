"""Tests that every runtime must pass. Subclass `RuntimeConformance` in a pytest file, and give it a model."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np

from layerglass.base.arrays import FLOAT32_OUTPUT, dtype_name, is_float, is_numeric, roundoff
from layerglass.base.distance import relative_error
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.runtimes.abilities import Decoding, Differentiable, Replacing
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.decoding import LOGITS, TOKENS, Decoder
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.inputs.nesting import leaves
from layerglass.runtimes.model import Model, Placement, Runtime
from layerglass.runtimes.registry import open_model, runtimes
from layerglass.runtimes.trace import GRADIENT, Adjustable, Kind

__all__ = ["RuntimeConformance"]


class RuntimeConformance:
    """A test of an optional ability passes if the model lacks that ability."""

    runtime: Runtime

    def example(self) -> tuple[Any, Any]:
        """A small model with weights and no random steps, named as `diff` takes it, and its inputs."""
        raise NotImplementedError

    @functools.cached_property
    def _opened(self) -> tuple[Model, dict[str, Any]]:
        named, inputs = self.example()
        model = open_model(named, Placement(), "model")
        return model, fit_inputs([model], inputs)[0][0].arguments

    def _flow(self, keep_all: bool = True) -> Dataflow:
        return Dataflow(*self._opened, keep_all)

    def test_it_is_installed_and_alone_recognizes_its_model(self) -> None:
        assert [other for other in runtimes() if other.recognizes(self.example()[0])] == [self.runtime]

    def test_it_recognizes_nothing_else(self) -> None:
        assert not any(map(self.runtime.recognizes, (None, object(), "no such model", 3, np.zeros(2))))

    def test_it_names_its_inputs(self) -> None:
        model, feeds = self._opened
        specs = model.input_specs()
        assert {spec.name for spec in specs if spec.required} <= feeds.keys() <= {spec.name for spec in specs}
        assert self._flow().trace.graph.inputs.keys() == {
            leaf for name, x in feeds.items() for leaf, _ in leaves(name, x)
        }

    def test_each_step_reads_only_what_exists_by_then(self) -> None:
        graph = self._flow().trace.graph
        known = {ABSENT, *graph.inputs.values(), *(index for index, x in enumerate(graph.values) if x.constant)}
        for node in graph.nodes:
            assert known.issuperset(node.inputs), f"{node.name} reads a value that no earlier step made"
            known.update(node.outputs)
        assert graph.nodes and graph.outputs and known.issuperset(graph.outputs.values())

    def test_steps_have_names_of_their_own(self) -> None:
        names = [node.name for node in self._flow().steps]
        assert all(names) and len(set(names)) == len(names)

    def test_steps_with_weights_have_canonical_operators(self) -> None:
        flow = self._flow()
        assert len(flow.canonical) == len(flow.steps), "add steps with `Trace.add_step` or `Trace.record`"
        for step, node in enumerate(flow.steps):
            if flow.works[step] and any(map(flow.is_matrix, flow.reads[step])):
                assert flow.canonical[step] is not Op.OTHER, f"{node.op} has no canonical operator"

    def test_every_tensor_is_as_declared(self) -> None:
        flow = self._flow()
        for index, value in enumerate(flow.values):
            if is_numeric(tensor := flow.tensor(index)):
                assert (dtype_name(tensor.dtype), tensor.shape) == (value.dtype, value.shape), value.name
        assert any(map(flow.is_weight, range(len(flow.values)))), "no weight is marked as constant"

    def test_the_trace_gives_the_outputs_of_the_run_as_deployed(self) -> None:
        model, feeds = self._opened
        for keep_all in (True, False):
            _assert_close(self._flow(keep_all).trace.outputs(), model.run(feeds))

    def test_nothing_given_is_changed_and_runs_repeat(self) -> None:
        model, feeds = self._opened
        before, first = copy.deepcopy(feeds), copy.deepcopy(model.run(feeds))
        self._flow()
        np.testing.assert_equal(feeds, before)
        np.testing.assert_equal(model.run(feeds), first)

    def test_each_kernel_repeats_its_step_and_leaves_its_inputs(self) -> None:
        flow = self._flow()
        for step, (node, kernel) in enumerate(zip(flow.steps, flow.trace.kernels, strict=True)):
            if kernel is not None and flow.trace.kinds[step] is not Kind.RANDOM:
                inputs = [None if value == ABSENT else flow.tensor(value) for value in node.inputs]
                before, recorded = copy.deepcopy(inputs), {v: flow.tensor(v) for v in flow.outputs_of(step)}
                for same in (kernel, *([kernel.changed({})] if isinstance(kernel, Adjustable) else [])):
                    _assert_close(recorded, dict(zip(node.outputs, same(inputs, False), strict=True)))
                np.testing.assert_equal(inputs, before)

    def test_kernels_compute_from_what_they_are_given(self) -> None:
        flow = self._flow()
        if flow.can_rerun:
            _assert_differs(flow.trace.outputs(), _outputs_if(flow, *_first_activation(flow)))

    def test_a_replaced_tensor_reaches_the_outputs(self) -> None:
        flow = self._flow()
        if isinstance(flow.model, Replacing):
            value, tensor = _first_activation(flow)
            outputs = flow.model.trace_with(flow.feeds, True, {value: tensor}).outputs()
            _assert_differs(flow.trace.outputs(), outputs)
            if flow.can_rerun:
                _assert_close(_outputs_if(flow, value, tensor), outputs)

    def test_the_backward_pass_gives_each_parameter_its_gradient(self) -> None:
        model, feeds = self._opened
        if isinstance(model, Differentiable):
            seeds = {name: np.ones_like(x) for name, x in model.run(feeds).items() if is_float(dtype_name(x.dtype))}
            whole = model.with_backward(seeds)
            trace = whole.trace(feeds, True)
            assert trace.backward_from and {GRADIENT + name for name in seeds} <= trace.graph.inputs.keys()
            for name, parameter in model.parameters().items():
                assert not parameter.learns or trace.outputs()[GRADIENT + name].shape == parameter.load().shape
            _assert_close(trace.outputs(), whole.run(feeds))

    def _decoding(self) -> tuple[Decoder, dict[str, Any]] | None:
        model, feeds = self._opened
        if not isinstance(model, Decoding) or (decoder := model.decoder()) is None:
            return None
        context = {spec.name: feeds[spec.name] for spec in decoder.input_specs() if spec.name in feeds}
        return decoder, {**context, TOKENS: [np.array([tokens], np.int64) for tokens in ([1, 5, 3], [4], [2])]}

    def test_a_decoder_remembers_its_tokens_until_it_starts_again(self) -> None:
        if found := self._decoding():
            decoder, feeds = found
            first, last = decoder.run(feeds), f"{LOGITS}.2"
            other = decoder.run({**feeds, TOKENS: [feeds[TOKENS][0] + 1, *feeds[TOKENS][1:]]})
            assert first[last].shape[:-1] == (1, 1)
            _assert_differs({last: first[last]}, other)
            np.testing.assert_equal(decoder.run(feeds), first)

    def test_a_decoders_trace_follows_the_cache_from_call_to_call(self) -> None:
        if found := self._decoding():
            flow = Dataflow(*found, keep_all=True)
            graph, calls = flow.trace.graph, flow.trace.calls
            assert len(calls) == 3 and calls == sorted(set(calls))
            assert list(graph.outputs) == [f"{LOGITS}.{call}" for call in range(3)]
            assert graph.inputs[f"{TOKENS}.0"] in graph.needed_for([graph.outputs[f"{LOGITS}.2"]])
            _assert_close(flow.trace.outputs(), found[0].run(found[1]))
            if flow.can_rerun:
                value = graph.inputs[f"{TOKENS}.0"]
                other = {**found[1], TOKENS: [flow.tensor(value) + 1, *found[1][TOKENS][1:]]}
                _assert_close(
                    _outputs_if(flow, value, other[TOKENS][0].astype(flow.tensor(value).dtype)), found[0].run(other)
                )


def _first_activation(flow: Dataflow) -> tuple[int, Any]:
    """The first computed activation that reaches an output, and other values for it."""
    made = (flow.outputs_of(step)[0] for step in sorted(flow.used_steps) if flow.works[step])
    value = next(value for value in made if flow.signal[value] and flow.real[value])
    tensor = flow.tensor(value)
    if value in flow.trace.grids:
        return value, np.full_like(tensor, tensor.max())
    return value, np.random.default_rng(0).standard_normal(tensor.shape).astype(tensor.dtype)


def _outputs_if(flow: Dataflow, value: int, tensor: Any) -> dict[str, Any]:
    def known(wanted: int) -> Any:
        return tensor if wanted == value else flow.given(wanted)

    return {name: flow.evaluate(end, known, lambda *_: None, False) for name, end in flow.trace.graph.outputs.items()}


def _assert_close(expected: dict[Any, Any], found: dict[Any, Any]) -> None:
    for name, tensor in expected.items():
        if is_numeric(tensor):
            assert found[name].shape == tensor.shape, f"{name} has another shape"
            error = relative_error(tensor, found[name])
            assert error <= max(FLOAT32_OUTPUT, 10 * roundoff(dtype_name(tensor.dtype))), f"{name} is off by {error}"


def _assert_differs(first: dict[str, Any], second: dict[str, Any]) -> None:
    errors = [relative_error(tensor, second[name]) for name, tensor in first.items() if is_numeric(tensor)]
    assert max(errors) > FLOAT32_OUTPUT, "the outputs ignore a changed activation"
