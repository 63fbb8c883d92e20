"""Turns each name into a model or a recording, once, and chooses the comparison that fits the two."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.extras import Extras, compare_models
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.pipeline import collecting_seldom
from layerglass.diagnosis.user_inputs import UserInputs
from layerglass.formats.mappings import MappingSpec, name_pairs
from layerglass.formats.recordings import is_recording, open_recording
from layerglass.report.result import Report
from layerglass.runtimes.abilities import Distributed
from layerglass.runtimes.model import Placement
from layerglass.runtimes.registry import open_model


@dataclass(frozen=True, slots=True)
class Selection:
    """The options that only recordings take."""

    step: int | None
    rank: int | None
    tensors: tuple[Path, ...]
    scheduler: str | None
    jobs: int | None


def compare(
    sides: tuple[Any, Any],
    placements: tuple[Placement, Placement],
    given: UserInputs,
    maps: Sequence[MappingSpec],
    options: Options,
    extras: Extras,
    selection: Selection,
) -> Report:
    golden, suspect = sides if sides[1] is not None else (None, sides[0])
    chosen = {name: value for name, value in dataclasses.asdict(selection).items() if value not in (None, ())}
    if not is_recording(suspect):
        _refuse_as_recording(suspect, is_recording(golden), bool(chosen))
        options = dataclasses.replace(options, mapping=name_pairs(maps))
        with collecting_seldom(), contextlib.ExitStack() as stack:
            models = open_model(golden, placements[0], "golden"), open_model(suspect, placements[1], "suspect")
            for model in models:
                if isinstance(model, Distributed):
                    stack.enter_context(model.together())
            return compare_models(models, given.as_sets(models, options.mapping), options, extras)

    from layerglass.diagnosis.recordings.compare import Request, compare_recordings

    extras.refuse_for_recordings()
    request = Request(
        **chosen,
        maps=tuple(maps),
        ignore=options.ignore,
        tolerance=options.tolerance,
        progress=options.progress,
        limits=options.limits,
    )
    if placements[1] != Placement():
        raise LayerglassError(f"{suspect}: a recording has run already; leave out its device, dtype and weights")
    if golden is not None and not is_recording(golden):
        from layerglass.diagnosis.recordings.live_golden import diff_with_model

        model = open_model(golden, placements[0], "golden")
        return diff_with_model(
            model, open_recording(suspect, request.tensors), given.as_one(model.folder), request, options
        )
    if placements[0] != Placement() or given.as_one(None) is not None:
        raise LayerglassError(f"{suspect}: nothing runs when recordings are compared; leave out inputs and devices")
    if golden is not None and request.tensors:
        raise LayerglassError("--tensors is for one .vis or .vis.db file with both sides; leave it out")
    own, theirs = golden and open_recording(golden), open_recording(suspect, request.tensors)
    if own and own.training and theirs.training:
        from layerglass.diagnosis.recordings.training import are_training_runs, compare_training

        if are_training_runs(own, theirs, request):
            return compare_training(own, theirs, request)
    return compare_recordings(own, theirs, request)


def _refuse_as_recording(suspect: Any, golden_is_one: bool, has_their_options: bool) -> None:
    """Raises if the rest of the call shows that the suspect was meant to be a recording."""
    if not golden_is_one and not has_their_options:
        return
    is_name = isinstance(suspect, str | os.PathLike)
    name = suspect if is_name else f"the {type(suspect).__name__}"
    if is_name and not os.path.lexists(suspect) and ":" not in str(suspect):
        raise LayerglassError(f"{name}: no such file or folder; check the path")
    if golden_is_one:
        raise LayerglassError(f"{name}: it is not a recording, but the golden is; capture it too, or swap the two")
    raise LayerglassError(f"{name}: it is not a recording; name two models, without --step, --rank or similar options")
