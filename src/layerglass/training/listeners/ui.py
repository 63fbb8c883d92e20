"""`UIListener`: what the dashboard shows and the diagnoses read."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal

from layerglass.base.errors import LayerglassError
from layerglass.training import measuring
from layerglass.training.listeners.base import Listener, check_counts

if TYPE_CHECKING:
    from layerglass.training.loop import Training

_HISTOGRAMS = ("parameters", "gradients", "updates", "activations")
_JUMP = 4.0
_PACE = 10


class UIListener(Listener):
    """Each number is a frequency in steps, and 0 turns that measure off. The first step is always measured.

    `histograms` is one frequency for all of parameters, gradients, updates and activations, or one for each by name.
    Only rank 0 measures the model.
    """

    def __init__(
        self,
        *,
        graph: bool = True,
        loss: int = 1,
        learning_rate: int = 10,
        metrics: int = 1,
        update_ratios: int = 50,
        ratio: Literal["mean_magnitude", "l2"] = "mean_magnitude",
        gradient_norms: int = 25,
        activations: int = 25,
        histograms: int | Mapping[str, int] = 250,
    ) -> None:
        named = dict(histograms) if isinstance(histograms, Mapping) else dict.fromkeys(_HISTOGRAMS, histograms)
        if unknown := sorted(named.keys() - set(_HISTOGRAMS)):
            raise LayerglassError(f"UIListener: no histograms of {unknown[0]!r}; choose from {', '.join(_HISTOGRAMS)}")
        if ratio not in ("mean_magnitude", "l2"):
            raise LayerglassError(f"UIListener: ratio is {ratio!r}; give 'mean_magnitude' or 'l2'")
        self._measures = {"update_ratios": update_ratios, "gradient_norms": gradient_norms, "units": activations}
        self._measures |= named
        check_counts(self, 0, loss=loss, learning_rate=learning_rate, metrics=metrics, activations=activations)
        check_counts(self, 0, **self._measures)
        self._graph, self._loss, self._learning_rate, self._metrics = graph, loss, learning_rate, metrics
        self._order = 1 if ratio == "mean_magnitude" else 2

    def on_start(self, training: Training) -> None:
        self._first = training.steps + 1
        self._due: set[str] = set()
        self._highest = -math.inf
        self._logged: dict[str, int] = {}
        self._seconds, self._waited, self._timed = 0.0, 0.0, 0
        self._probe: Any = None
        if training.run.rank == 0 and training.model is not None:
            self._probe = measuring.probe_for(training, self._order)
            self._arm(training, self._measures)

    def on_step(self, training: Training) -> None:
        step, run, loss = training.steps, training.run, training.loss
        # A loss that is not finite is news whenever it comes.
        if loss is not None and (self._is_due(self._loss, step) or (self._loss and not math.isfinite(loss))):
            run.log({"loss": loss, **{f"losses/{name}": part for name, part in training.losses.items()}}, step)
        if self._is_due(self._learning_rate, step):
            run.log(training.learning_rates, step)
        self._log_pace(training)
        if self._probe is None:
            return
        due = [name for name, every in self._measures.items() if self._is_due(every, step + 1)]
        rates = training.learning_rates.values()
        if step == self._first and rates and not any(rates):  # A warm-up starts by moving nothing.
            due += measuring.OF_UPDATES & self._measures.keys()
        if loss is not None and loss > self._highest:
            if loss > _JUMP * self._highest > 0:  # An explosion is over long before the next regular measure.
                due += ["update_ratios", "gradient_norms"]
            self._highest = loss
        try:
            if self._due:
                scalars, histograms, self._due = self._probe.collect(training)
                run.log(scalars, step)
                for tag, sample in histograms.items():
                    run.log_histogram(tag, sample, step)
            if self._graph and step == self._first:
                training.record_graph()
        except Exception:
            self._due = set()
            raise
        finally:
            self._arm(training, due)

    def on_metrics(self, training: Training, metrics: Mapping[str, float]) -> None:
        step, every = training.steps, self._metrics
        due = [tag for tag in metrics if every == 1 or (every and step - self._logged.get(tag, -every) >= every)]
        self._logged |= dict.fromkeys(due, step)
        training.run.log({tag: metrics[tag] for tag in due}, step)

    def on_epoch(self, training: Training) -> None:
        training.run.log({"epoch": training.epoch}, training.steps)

    def on_end(self, training: Training) -> None:
        if self._probe is not None:
            self._probe.close()

    def _is_due(self, every: int, step: int) -> bool:
        return bool(every) and (step % every == 0 or step == self._first)

    def _arm(self, training: Training, names: Collection[str]) -> None:
        self._due |= {name for name in names if self._measures[name]}
        self._probe.arm(training, self._due)

    def _log_pace(self, training: Training) -> None:
        seconds, waited = training.timing
        if training.steps != self._first:  # The first step pays for starting workers and compiling.
            self._seconds, self._waited, self._timed = (
                self._seconds + seconds,
                self._waited + (waited or 0),
                self._timed + 1,
            )
        if training.steps % _PACE == 0 and self._timed:
            wait = None if waited is None else self._waited / self._timed
            training.run.log({"time/step": self._seconds / self._timed, "time/data_wait": wait}, training.steps)
            self._seconds, self._waited, self._timed = 0.0, 0.0, 0
