"""Profiles a few steps in the middle of a training loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from layerglass.base.errors import one_line
from layerglass.graph import Graph
from layerglass.profiling.measured import DATA, OTHER, PYTHON, Place, Step
from layerglass.profiling.result import Profile
from layerglass.profiling.torch.layers import layers_of, record_layers
from layerglass.profiling.torch.session import COMPILED, Session
from layerglass.profiling.totals import to_profile
from layerglass.runtimes.torch.hooks import NoCollectives
from layerglass.runtimes.torch.modules import device_of
from layerglass.training.pytorch.shards import is_sharded
from layerglass.training.secret_texts import masked_text

if TYPE_CHECKING:
    from layerglass.training.loop import Training


class ProfileWindow:
    def __init__(self, training: Training) -> None:
        model = training.model
        self._name, self._layers = type(model).__name__, layers_of(model)
        self._waits: list[float | None] = []
        self._notes: list[str] = []
        self._graph = Graph()
        if training.compiled:  # A hook inside would have it compiled again.
            self._notes.append(COMPILED)
        else:
            self._record_graph(training)
        modules = {"": training._outermost} if training.compiled else dict(model.named_modules())
        self._session = Session(modules, device_of(model), in_training=True)

    @property
    def steps(self) -> int:
        return len(self._waits)

    def begin_step(self) -> None:
        self._session.begin_step()

    def end_step(self, waited: float | None) -> None:
        self._session.end_step()
        self._waits.append(waited)

    def close(self) -> Profile | None:
        """None if no step was ended."""
        self._session.stop()
        if not self._waits:
            return None
        measured = self._session.measured(self._name, self._layers, self._graph, self._notes)
        for step, waited in zip(measured.steps, self._waits, strict=True):
            _count_wait(step, waited or 0.0)
        return to_profile(measured)

    def _record_graph(self, training: Training) -> None:
        call = training._nan_detector.last_call()
        if call is None or is_sharded(training.model):
            self._notes.append("There is no graph: the model is sharded, or its call was not seen.")
            return
        try:
            with NoCollectives():
                self._graph = record_layers(call.module, call.inputs(), self._layers, call.path)
        except Exception as error:  # The times are worth having without it.
            self._notes.append(f"There is no graph: {one_line(Exception(masked_text(str(error))))}.")


def _count_wait(step: Step, waited: float) -> None:
    """The trace shows only PyTorch's own loaders, but the loop times any. An accelerator may work meanwhile."""
    for place in [place for place in step.costs if place.phase == OTHER]:  # Some of these operators may be a loader's.
        del step.costs[place]
    counted = sum(cost.seconds for place, cost in step.costs.items() if place.phase == DATA)
    unexplained = step.seconds - sum(cost.seconds for cost in step.costs.values())
    step.costs[Place(DATA, None, PYTHON)].seconds += max(min(waited - counted, unexplained), 0.0)
