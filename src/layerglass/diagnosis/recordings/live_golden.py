"""A golden that can run, against a recording."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.capturing.one_run import capture_run
from layerglass.diagnosis.pipeline import Options, diagnose
from layerglass.diagnosis.recordings.api import Request, compare_recordings
from layerglass.diagnosis.recordings.reporting import leading, report_of, unless_skipped
from layerglass.formats.calls import MODULE, OPERATOR, Call, CallTree, Place, Recording
from layerglass.formats.recordings import open_recording
from layerglass.locating.recorded.findings import Cause
from layerglass.locating.recorded.mapping import read_overrides
from layerglass.locating.recorded.outcome import Outcome
from layerglass.locating.recorded.ranks import Ruling
from layerglass.report.result import Report
from layerglass.runtimes.capture.model import CapturedModel, model_calls
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.trace import GRADIENT, Kind, Trace

_WRAPPERS = ("module.", "_orig_mod.")


def diff_with_model(golden: Model, path: Any, inputs: Any, backward: bool, request: Request) -> Report:
    suspect = open_recording(path, request.tensors)
    if request.scheduler:
        raise LayerglassError("--scheduler is for two recordings, since the golden runs here; leave it out")
    places = request.chosen(suspect)
    tree = suspect.parts[places[0]]().suspect
    if not tree.tensors or not any(slot.load for call in tree.root.walk() for slot in call.outputs):
        return _with_statistics(golden, suspect, places[0], tree, inputs, backward, request)
    overrides = read_overrides(request.maps)
    if overrides.layers or overrides.optional:
        raise LayerglassError("--map: msprobe's mapping files are for two recordings; give GOLDEN=SUSPECT")
    mapping = {own: theirs for theirs, own in overrides.names.items()}
    options = Options(False, mapping, request.ignore, request.tolerance, request.progress)
    rulings: list[Ruling] = []
    for place in places:
        tree = tree if place == places[0] else suspect.parts[place]().suspect
        own = [
            _replayed(golden, CapturedModel(tree, call, suspect.label, backward), place, options)
            for call in model_calls(tree)
        ]
        if not own or not tree.finished:
            reason = "The recording breaks off in the middle of the step."
            if tree.finished:
                reason = (
                    "It holds no call of the whole model, so the golden cannot be replayed. Capture the golden too."
                )
            own.append(Ruling(Outcome(place), "inconclusive", reason))
        elif apart := [c for c in tree.root.children if c.kind == MODULE and c.module and not c.backward and c.outputs]:
            reason = (
                f"{apart[0].name} ran outside the model's own call, so it was not replayed. Capture the golden too."
            )
            own.append(Ruling(Outcome(place), "inconclusive", reason))
        rulings.append(dataclasses.replace(leading(own), culprits=[entry for part in own for entry in part.culprits]))
        shown = leading(rulings)
        for ruling in rulings:  # Only one graph is kept.
            ruling.outcome.graph = ruling.outcome.graph if ruling is shown else None
    report = report_of(rulings, shown.outcome, [], (golden.label, suspect.label), [])
    unused = ["The inputs given are not used: the golden ran on the capture's own."] * (inputs is not None)
    headline = shown.reason if len(rulings) == 1 and len(report.culprits) == len(shown.outcome.findings) else None
    return dataclasses.replace(report, headline=headline or report.headline, notes=unused + report.notes)


def _replayed(golden: Model, suspect: CapturedModel, place: Place, options: Options) -> Ruling:
    with _trained_weights(golden, suspect) if place.step else contextlib.nullcontext(False) as replaced:
        report = diagnose(fed := _Golden(golden, suspect), suspect, _nested(suspect.example), options)
    if fed.draws and not suspect.has_operators:
        reason = "The golden draws random numbers, and only a capture at level 'op' holds the suspect's to lend it."
        return Ruling(Outcome(place), "inconclusive", reason)
    outcome = Outcome(place, coverage=report.coverage, output_error=report.output_error, graph=report.graph)
    outcome.largest_error, outcome.outputs, outcome.contributors = (
        report.output_error,
        report.outputs,
        report.contributors,
    )
    outcome.not_compared, outcome.notes = report.not_compared, report.notes
    if replaced:
        outcome.notes.append("Training has changed the weights, so the golden ran with the capture's.")
        outcome.not_compared.append("the weights")
    outcome.findings = [(Cause.CALL, dataclasses.replace(c, **place._asdict())) for c in report.culprits]
    return Ruling(outcome, report.verdict, report.headline, outcome.findings)


class _Golden:
    """The golden, taking the capture's settings, and the gradients of its outputs as inputs."""

    def __init__(self, model: Any, suspect: CapturedModel) -> None:
        self._model = model
        self.label, self.folder, self.example, self.notes = model.label, model.folder, None, model.notes
        self.takes_any_keyword, self.names_its_tensors = model.takes_any_keyword, model.names_its_tensors
        self.differentiates = model.differentiates
        self.draws = False
        self._seeds = [name for name in suspect.example if name.startswith(GRADIENT)]
        if self._seeds and not model.differentiates:
            raise LayerglassError("--backward needs a PyTorch golden; leave it out to compare the forward pass")
        names = {spec.name for spec in model.input_specs()} if model.differentiates else set()
        self._settings = {name: setting for name, setting in suspect.settings.items() if name in names}

    def input_specs(self) -> list[InputSpec]:
        specs = [spec for spec in self._model.input_specs() if spec.name not in self._settings]
        return [*specs, *map(InputSpec, self._seeds)]

    def run(self, feeds: Mapping[str, Any], record: bool) -> Trace:
        arguments = {**self._settings, **{name: feed for name, feed in feeds.items() if name not in self._seeds}}
        if not self._seeds:
            trace: Trace = self._model.run(arguments, record)
            self.draws = Kind.RANDOM in trace.kinds
            return trace
        seeds = {name.removeprefix(GRADIENT): feeds[name] for name in self._seeds}
        if lacking := seeds.keys() - self._model.run(arguments, False).graph.outputs.keys():
            raise LayerglassError(f"{self.label}: it has no output {min(lacking)!r} to seed; leave out --backward")
        trace = self._model.run(arguments, record, seeds)
        for name in trace.graph.inputs:  # A capture has the gradients of weights only.
            trace.graph.outputs.pop(GRADIENT + name, None)
        return trace


def _nested(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A capture names the tensors in a tuple or a dictionary with dots. Caches are put together by `fit_inputs`."""
    groups: dict[str, Any] = {}
    for name, array in inputs.items():
        head, dot, rest = name.partition(".")
        if dot and not name.startswith((GRADIENT, "past_key_values.", "cache.")) and head not in inputs:
            groups.setdefault(head, {})[rest] = array
        else:
            groups[name] = array
    for name, group in groups.items():
        if isinstance(group, dict):
            group = _nested(group)
            groups[name] = tuple(group.values()) if list(group) == list(map(str, range(len(group)))) else group
    return groups


@contextlib.contextmanager
def _trained_weights(golden: Any, suspect: CapturedModel) -> Iterator[bool]:
    """Lends a PyTorch golden the capture's weights, if most have changed. A few that differ are a fault."""
    if not golden.differentiates:
        yield False
        return
    from layerglass.formats.pytorch.tensors import to_tensor

    own = dict((*golden.module.named_parameters(), *golden.module.named_buffers()))
    lent, changed, learning = [], 0, 0
    for name, slot in suspect.weights().items():
        tensor = next((own[n] for n in (name, *map(name.removeprefix, _WRAPPERS)) if n in own), None)
        if tensor is not None and tuple(tensor.shape) == slot.shape and slot.load:
            recorded = to_tensor(slot.load())
            learning += tensor.requires_grad
            if not tensor.detach().to(recorded).equal(recorded):
                lent.append((tensor, tensor.data, recorded))
                changed += tensor.requires_grad
    lent = lent if 2 * changed > learning else []
    try:
        for tensor, _, recorded in lent:
            tensor.data = recorded.to(tensor)
        yield bool(lent)
    finally:
        for tensor, before, _ in lent:
            tensor.data = before


def _with_statistics(
    golden: Model, suspect: Recording, place: Place, tree: CallTree, inputs: Any, backward: bool, request: Request
) -> Report:
    """There is nothing to replay on, so the golden is recorded too."""
    if inputs is None and golden.example is None:
        raise LayerglassError(
            f"{suspect.label}: only a capture with tensors can be replayed; give its inputs with --input, "
            "or record the golden too"
        )

    def is_ours(call: Call) -> bool:
        return call.kind == OPERATOR and tree.tensors is not None

    level = "op" if not golden.differentiates or any(map(is_ours, tree.root.walk())) else "module"
    with tempfile.TemporaryDirectory(prefix="layerglass-") as folder:
        notes = capture_run(golden, inputs, folder, level, False, backward)
        own = Recording(golden.label, open_recording(folder).parts)
        report = compare_recordings(own, Recording(suspect.label, {place: suspect.parts[place]}), request, not backward)
    skipped = request.chosen(suspect)[1:]
    report, others = unless_skipped(report, skipped), ["the other steps and ranks"] * bool(skipped)
    return dataclasses.replace(report, notes=notes + report.notes, not_compared=report.not_compared + others, tasks=())
