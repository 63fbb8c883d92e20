"""Compares a live golden model with a suspect that was captured elsewhere."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError
from layerglass.capturing.one_run import capture_run
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.pipeline import diagnose
from layerglass.diagnosis.recordings.compare import Request, compare_recordings
from layerglass.diagnosis.recordings.reporting import first_worst, report_of, unless_skipped
from layerglass.diagnosis.stages.run import Runs, runs_of
from layerglass.formats.calls import MODULE, OPERATOR, Call, CallTree, Place, Recording
from layerglass.formats.precisions import infer_precisions, note_of
from layerglass.formats.recordings import open_recording
from layerglass.locating.recorded.jumps import JumpKind
from layerglass.locating.recorded.mapping import read_overrides
from layerglass.locating.recorded.ranks import StepVerdict
from layerglass.locating.recorded.step_result import StepResult
from layerglass.report.result import Report
from layerglass.runtimes.abilities import Differentiable, Reloadable
from layerglass.runtimes.capture.model import CapturedModel, model_calls
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import GRADIENT

_WRAPPERS = ("module.", "_orig_mod.")


def diff_with_model(golden: Model, suspect: Recording, inputs: Any, request: Request, options: Options) -> Report:
    backward = options.backward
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
    options = dataclasses.replace(options, backward=False, mapping=mapping, accumulates=False)
    verdicts: list[StepVerdict] = []
    for place in places:
        tree = tree if place == places[0] else suspect.parts[place]().suspect
        inferred = note_of("suspect", infer_precisions(tree))
        own = [
            _replayed(golden, CapturedModel(tree, call, suspect.label, backward), place, options)
            for call in model_calls(tree)
        ]
        if reason := _why_not_replayed(tree):
            own.append(StepVerdict(StepResult(place), "inconclusive", reason))
        for part in own:
            part.result.notes += inferred
        culprits = [entry for part in own for entry in part.culprits]
        verdicts.append(dataclasses.replace(first_worst(own), culprits=culprits))
        shown = first_worst(verdicts)
        for judged in verdicts:  # Only one graph is kept.
            judged.result.graph = judged.result.graph if judged is shown else None
    report = report_of(verdicts, shown.result, [], (golden.label, suspect.label), [])
    unused = ["The inputs given are not used: the golden ran on the capture's own."] * (inputs is not None)
    headline = shown.reason if len(verdicts) == 1 and len(report.culprits) == len(shown.result.findings) else None
    return dataclasses.replace(report, headline=headline or report.headline, notes=unused + report.notes)


def _why_not_replayed(tree: CallTree) -> str | None:
    if not tree.finished:
        return "The recording stops in the middle of the step."
    if not model_calls(tree):
        return "It holds no call of the whole model, so the golden cannot be replayed. Capture the golden too."
    if apart := [c for c in tree.root.children if c.kind == MODULE and c.module and not c.backward and c.outputs]:
        return f"{apart[0].name} ran outside the model's own call, so it was not replayed. Capture the golden too."
    return None


def _replayed(golden: Model, suspect: CapturedModel, place: Place, options: Options) -> StepVerdict:
    weights = _trained_weights(golden, suspect) if place.step else {}
    try:
        with golden.using_weights(weights) if isinstance(golden, Reloadable) else contextlib.nullcontext():
            inputs = _nested(suspect.example) if suspect.is_hooked else suspect.example
            report = diagnose(golden, suspect, inputs, options, _run_in_either_layout)
    except _NoDrawsError:
        reason = "The golden draws random numbers, and only a capture at level 'op' holds the suspect's for it to use."
        return StepVerdict(StepResult(place), "inconclusive", reason)
    shared = ("coverage", "output_error", "outputs", "contributors", "not_compared", "notes", "graph", "proof")
    result = StepResult(place, largest_error=report.output_error, **{name: getattr(report, name) for name in shared})
    if weights:
        result.notes.append("Training has changed the weights, so the golden ran with the capture's.")
        result.not_compared.append("the weights")
    result.findings = [(JumpKind.CALL, dataclasses.replace(c, **place._asdict())) for c in report.culprits]
    return StepVerdict(result, report.verdict, report.headline, result.findings)


class _NoDrawsError(Exception):
    pass


def _run_in_either_layout(golden: Model, suspect: CapturedModel, inputs: dict[str, Any], options: Options) -> Runs:
    """The captured model may take its images with the channels last, and the golden with them first."""
    try:
        return _run_beside_capture(golden, suspect, inputs, options)
    except LayerglassError:
        if images := {name: np.moveaxis(x, -1, 1) for name, x in inputs.items() if getattr(x, "ndim", 0) > 3}:
            with contextlib.suppress(LayerglassError):
                return _run_beside_capture(golden, suspect, inputs | images, options)
        raise


def _run_beside_capture(golden: Model, suspect: CapturedModel, inputs: dict[str, Any], options: Options) -> Runs:
    """The golden takes the capture's settings, and the gradients that the captured loss gave its outputs."""
    names = {spec.name for spec in golden.input_specs() if spec.shape is None}
    settings = {name: setting for name, setting in suspect.settings.items() if name in names}
    feeds, notes = fit_inputs((golden, suspect), settings | inputs, options.mapping)
    feeds[0].arguments |= settings
    if suspect.seeds:
        if not isinstance(golden, Differentiable):
            raise LayerglassError(f"{golden.label}: its runtime has no backward pass; leave out --backward")
        golden = golden.with_backward(suspect.seeds)
        for own in feeds:
            own.origins |= {GRADIENT + name: GRADIENT + name for name in suspect.seeds}
    flow = Dataflow(golden, feeds[0].arguments, keep_all=False)
    if flow.random_draws and not suspect.has_operators:
        raise _NoDrawsError
    for name in flow.trace.graph.inputs:  # A capture has the gradients of weights only.
        flow.trace.graph.outputs.pop(GRADIENT + name, None)
    notes = [note for note in notes if not note.startswith(f"{suspect.label} does not take")]
    return runs_of((flow, Dataflow(suspect, feeds[1].arguments, keep_all=True)), feeds, options.mapping, notes, options)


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


def _trained_weights(golden: Model, suspect: CapturedModel) -> dict[str, Array]:
    """The capture's weights under the golden's names, if most have changed. A few that differ are a fault."""
    if not isinstance(golden, Differentiable) or not isinstance(golden, Reloadable):
        return {}
    own, changed, learning = golden.parameters(), {}, 0
    for recorded, slot in suspect.weights().items():
        name = next((name for name in (recorded, *map(recorded.removeprefix, _WRAPPERS)) if name in own), None)
        if name and slot.load and (array := own[name].load()).shape == slot.shape:
            learning += own[name].learns
            if not np.array_equal(array.astype((theirs := slot.load()).dtype), theirs):
                changed[name] = theirs
    return changed if 2 * sum(own[name].learns for name in changed) > learning else {}


def _with_statistics(
    golden: Model, suspect: Recording, place: Place, tree: CallTree, inputs: Any, backward: bool, request: Request
) -> Report:
    """The recording has no tensors to replay on, so the golden is recorded too, and the two are compared."""
    if inputs is None and golden.example is None:
        raise LayerglassError(
            f"{suspect.label}: only a capture with tensors can be replayed; give its inputs with --input, "
            "or record the golden too"
        )

    def is_ours(call: Call) -> bool:
        return call.kind == OPERATOR and tree.tensors is not None

    level = "op" if not isinstance(golden, Differentiable) or any(map(is_ours, tree.root.walk())) else "module"
    with tempfile.TemporaryDirectory(prefix="layerglass-") as folder:
        notes = capture_run(golden, inputs, folder, level, False, backward)
        own = Recording(golden.label, open_recording(folder).parts)
        report = compare_recordings(own, Recording(suspect.label, {place: suspect.parts[place]}), request, not backward)
    skipped = request.chosen(suspect)[1:]
    report, others = unless_skipped(report, skipped), ["the other steps and ranks"] * bool(skipped)
    return dataclasses.replace(report, notes=notes + report.notes, not_compared=report.not_compared + others, tasks=())
