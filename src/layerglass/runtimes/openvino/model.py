"""An IR as a model: run as written, one layer at a time, or as OpenVINO runs it for users."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.errors import LayerglassError
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.generated import table_limits
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.openvino.deployment import Deployment
from layerglass.runtimes.openvino.plan import Plan
from layerglass.runtimes.openvino.quantization import real_forms
from layerglass.runtimes.openvino.tracer import Tracer
from layerglass.runtimes.trace import RealForms, StepError, Trace

if TYPE_CHECKING:
    from layerglass.runtimes.decoding import Decoder

BEAMS = "beam_idx"
"""The input with which a stateful decoder reorders the rows of its cache."""


class OpenVinoModel(Model):
    optimizer = "OpenVINO"
    operator_domain = "openvino"

    def __init__(self, label: str, plan: Plan, deployment: Deployment) -> None:
        super().__init__(label)
        self.plan, self.deployment = plan, deployment

    def input_specs(self) -> list[InputSpec]:
        graph = self.plan.graph
        limits = table_limits(graph, {"Gather": (0, 1)}, ("Convert", "Reshape", "Unsqueeze", "Squeeze"))
        return [
            InputSpec(name, value.dtype, value.shape, required=name != BEAMS, limit=limits.get(index))
            for name, index in graph.inputs.items()
            for value in [graph.values[index]]
        ]

    def load(self) -> None:
        """Raises LayerglassError with the reason, if the device does not take the model."""
        try:
            self.deployment.properties  # noqa: B018
        except StepError as error:
            raise LayerglassError(f"{self.label}: OpenVINO cannot load it: {error}") from error

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        outputs = self.run_on(self.deployment, feeds)
        if (note := self.deployment.note()) and note not in self.notes:
            self.notes.append(note)
        return outputs

    def run_on(self, deployment: Deployment, feeds: Mapping[str, Any], number: int = 0) -> dict[str, Any]:
        return dict(zip(self.plan.graph.outputs, deployment.run(self._arrays(feeds), number), strict=True))

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        return self.trace_with(feeds, keep_all, {})

    def trace_with(self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array]) -> Trace:
        return self.traced(feeds, keep_all, replaced).trace

    def traced(self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array]) -> Tracer:
        tracer = Tracer(self.plan, keep_all, replaced)
        try:
            tracer.run(feeds, self._defaults(feeds))
        except StepError as error:
            self.load()
            raise LayerglassError(f"{self.label}: OpenVINO cannot run it {error}; check the inputs") from error
        return tracer

    def real_forms(self, flow: Dataflow) -> RealForms:
        return real_forms(flow)

    def deployed_rounding(self, flow: Dataflow) -> dict[int, str]:
        return self.deployment.rounding(flow, has_state=bool(self.plan.variables))

    def decoder(self) -> Decoder | None:
        from layerglass.runtimes.openvino.decoder import decoder_of

        return decoder_of(self)

    def optimized_forms(self) -> Iterator[Model]:
        yield _Exposed(self)

    def find_fix(
        self, feeds: Mapping[str, Any], error_of: Callable[[Mapping[str, Any]], float], rounding: float | None
    ) -> dict[str, Any] | None:
        return self.fix_for(lambda deployment: self.run_on(deployment, feeds), error_of)

    def fix_for(
        self, run: Callable[[Deployment], Mapping[str, Any]], error_of: Callable[[Mapping[str, Any]], float]
    ) -> dict[str, Any] | None:
        """A model that runs with no settings at all cannot be deployed, so it gets an error and not a verdict."""
        if (found := self.deployment.fix(lambda deployment: error_of(run(deployment)))) is None:
            self.load()
            try:
                run(self.deployment)
            except StepError as error:
                raise LayerglassError(f"{self.label}: its layers run one by one, but not together: {error}") from error
        return found

    def _defaults(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        graph = self.plan.graph
        if BEAMS not in graph.inputs or BEAMS in feeds:
            return {}
        rows = next((len(array) for array in feeds.values() if np.ndim(array)), 1)
        return {BEAMS: np.arange(rows, dtype=numpy_dtype(graph.values[graph.inputs[BEAMS]].dtype or "int32"))}

    def _arrays(self, feeds: Mapping[str, Any]) -> list[Array]:
        given = {**self._defaults(feeds), **feeds}
        return [given[name] for name in self.plan.graph.inputs]


class _Exposed(Model):
    """The model on its device, with every layer's result as an output. That undoes fusions, and so may hide a fault."""

    def __init__(self, model: OpenVinoModel) -> None:
        super().__init__(f"{model.label}, compiled")
        self._model = model

    def input_specs(self) -> list[InputSpec]:
        return self._model.input_specs()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._model.run(feeds)

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        model, own = self._model, self._model.deployment
        ports = model.traced(feeds, False, {}).ports
        exposed = Deployment(str(model.plan.path.absolute()), own.device, own.config, list(ports.values()))
        arrays = exposed.run(model._arrays(feeds))[len(model.plan.graph.outputs) :]
        trace = model.trace_with(feeds, True, dict(zip(ports, arrays, strict=True)))
        for step, dtype in model.deployed_rounding(Dataflow(self, feeds, True, trace)).items():
            trace.compute_dtypes[step] = dtype if "float" in dtype else "bfloat16"  # It is about as fine as int8.
        for step, node in enumerate(trace.graph.nodes):
            if not ports.keys().isdisjoint(node.outputs):
                trace.kernels[step] = None
        return trace
