"""The commands that capture two runs where their curves part, so that `diff` can name the reason."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from layerglass.base.printing import printable

_LEAD = 2
"""A curve shows an update one step late, and many scripts count their steps from 1."""
_MOST_WITH_TENSORS = 8


class Launch(NamedTuple):
    command: str | None
    """That of one process."""
    ranks: int


def capture_commands(first: Launch, second: Launch, agrees_at: int | None, parts_at: int) -> list[str]:
    """`agrees_at` is the last step before `parts_at` that both runs logged."""
    start = max(0, (agrees_at or 0) - _LEAD)
    steps = max(parts_at, start) - start + 1
    options = [*["--start", str(start)] * bool(start), "--steps", str(steps)]
    options += ["--statistics"] * (steps > _MOST_WITH_TENSORS)
    launches = {"before": first, "after": second}
    captures = [["layerglass", "capture", "-o", name, *options, "--", *_words(one)] for name, one in launches.items()]
    return [printable(shlex.join(words)) for words in (*captures, ["layerglass", "diff", *launches])]


def _words(launch: Launch) -> list[str]:
    """The command comes from a log, so it is quoted anew and stays one command when it is pasted."""
    try:
        words = shlex.split(launch.command) if isinstance(launch.command, str) else []
    except ValueError:
        words = []
    if len(words) < 2:
        return ["YOUR_COMMAND"]
    if launch.ranks > 1:
        return ["torchrun", "--nproc-per-node", str(launch.ranks), *words[1 + (words[1] == "-u") :]]
    return words
