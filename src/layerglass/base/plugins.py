"""Loads what packages register under our entry point groups."""

from __future__ import annotations

import functools
import warnings
from importlib.metadata import entry_points
from typing import Any

from layerglass.base.errors import one_line


@functools.cache
def installed(group: str, kind: Any) -> list[Any]:
    """The group's objects of that class. Other packages' come first, so that they can take over from ours."""
    found = []
    for entry in sorted(entry_points(group=group), key=lambda entry: entry.value.startswith("layerglass.")):
        try:
            if not isinstance(plugin := entry.load(), kind):
                raise TypeError(f"{entry.value} is not a {kind.__name__}")
            found.append(plugin)
        except Exception as error:  # One broken package must not cost the user all the others.
            warnings.warn(f"the {kind.__name__.lower()} {entry.name!r} is skipped: {one_line(error)}", stacklevel=1)
    return found
