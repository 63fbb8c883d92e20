"""Groups similar culprits for the text, since a mistake in a layer's code shows in every copy of the layer."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from layerglass.report.result import Cause, Culprit

_MEASURED = {"range", "factors", "count", "moved", "distribution", "step"}
"""Details whose figures are the data's, not the mistake's."""
_PATH = re.compile(r"[\w./:]*(?:[A-Za-z][./_]\w|[./_][A-Za-z])[\w./:]*")
_FIGURE = re.compile(r"\d+(?:[.,]\d+)*(?:e[-+]\d+)?%?")


class Entry(NamedTuple):
    number: int
    culprit: Culprit
    alike: list[Culprit]


def folded(culprits: list[Culprit]) -> list[Entry]:
    entries: dict[Hashable, Entry] = {}
    for number, culprit in enumerate(culprits, 1):
        if (key := _likeness(culprit)) in entries:
            entries[key].alike.append(culprit)
        else:
            entries[key] = Entry(number, culprit, [])
    return list(entries.values())


def _likeness(culprit: Culprit) -> Hashable:
    module = _unnumbered(culprit.module or "")
    if culprit.cause and "metadata" in culprit.cause.details:  # One key to fix, whichever layers read it.
        return culprit.cause.text
    if culprit.cause:
        return _gist(culprit.cause), culprit.operator, culprit.source or module
    # With no cause to go by, everything else has to agree. Only the first few culprits get a pattern.
    place = culprit.source, module, culprit.stage, culprit.step, culprit.rank
    return _unnumbered(culprit.explanation), culprit.operator, place


def _gist(cause: Cause) -> str:
    if _MEASURED & cause.details.keys():
        return cause.kind
    text = cause.text
    for name in filter(None, map(cause.details.get, ("weight", "node"))):
        text = text.replace(str(name), "")
    return _PATH.sub(lambda name: _unnumbered(name[0]), text)


def _unnumbered(text: str) -> str:
    """Exporters number all but the first of the nodes with one name."""
    return _FIGURE.sub("", re.sub(r"_\d+", "", text))
