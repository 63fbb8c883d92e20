"""Chooses between running two models and reading recordings, for the command and the function alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerglass.diagnosis.extras import Extras, inquire
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.user_inputs import Given
from layerglass.formats.mappings import MappingSpec, name_pairs
from layerglass.formats.recordings import is_recording
from layerglass.report.result import Report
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
    given: Given,
    maps: Sequence[MappingSpec],
    options: Options,
    extras: Extras,
    selection: Selection,
) -> Report:
    golden, suspect = sides
    chosen = {name: value for name, value in dataclasses.asdict(selection).items() if value not in (None, ())}
    if suspect is None or is_recording(golden) or is_recording(suspect) or chosen:
        from layerglass.diagnosis.recordings.api import Request, diff_recordings

        extras.refuse_for_recordings()
        request = Request(
            **chosen, maps=tuple(maps), ignore=options.ignore, tolerance=options.tolerance, progress=options.progress
        )
        return diff_recordings(golden, suspect, request, placements, given.as_one, options.backward)
    options = dataclasses.replace(options, mapping=name_pairs(maps))
    models = open_model(golden, placements[0], "golden"), open_model(suspect, placements[1], "suspect")
    return inquire(models, given.as_sets(models, options.mapping), options, extras)
