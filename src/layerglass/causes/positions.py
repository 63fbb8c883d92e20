"""Hypotheses that the suspect gives its tokens other positions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layerglass.base.arrays import Array
from layerglass.causes.scene import Guess, Scene
from layerglass.locating.replay.positions import differing_positions


def other_positions(scene: Scene) -> Iterator[Guess]:
    golden, suspect = scene.golden, scene.suspect
    for found in differing_positions(golden.flow, golden.steps, suspect.flow, suspect.steps):
        if described := _described(found.own, found.theirs, bool(suspect.flow.trace.calls)):
            kind, text, details = described
            if changed := found.for_golden(golden.flow):
                yield Guess(kind, text, golden.result_if({}, changed), details)
            else:
                yield Guess(kind, text, suspect.result_if({}, found.for_suspect(suspect.flow)), details, golden.result)


def _described(own: Array, theirs: Array, decodes: bool) -> tuple[str, str, dict[str, object]] | None:
    """Both have a row for each sequence. Only while decoding is a single integer known to be a position."""
    counts = [bool((np.diff(x) == 1).all()) for x in (own, theirs)]
    if all(counts) and (own.size > 1 or decodes) and not np.ptp(theirs - own):
        shift = int(theirs[0, 0] - own[0, 0])
        text = f"The positions are {abs(shift)} {'past' if shift > 0 else 'before'} the golden's"
        text += ", as when they leave out the cache's length." if theirs[0, 0] == 0 and shift < -2 else "."
        return "index-shift", text, {"shift": shift}
    if counts[0] == counts[1]:
        return None
    uneven = theirs if counts[0] else own
    if all(map(_skips_padding, uneven)):
        ways, how = ("count the padding", "start at each sequence's first real token"), "padding"
    elif ((np.diff(uneven) == 1) | (uneven[:, 1:] == uneven[:, :1])).all():
        ways, how = ("run on through the whole row", "start again with each packed sequence"), "packing"
    else:
        return None
    text = f"The positions {ways[counts[0]]}, where the golden's {ways[counts[1]]}."
    return "positions", text, {"positions": how}


def _skips_padding(row: Array) -> bool:
    """It counts up over one stretch, and stands still before and after that."""
    steps = np.diff(row)
    rising = np.flatnonzero(steps == 1)
    return not len(rising) or bool(np.ptp(rising) < len(rising) and np.count_nonzero(steps) <= len(rising) + 1)
