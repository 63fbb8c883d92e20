"""What a format has to provide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from layerglass.graph import Graph


@dataclass(frozen=True)
class Reader:
    """One format, registered under the entry point group `layerglass.readers`.

    Both functions get a `Path` for a file or folder that exists, and anything else as the user gave it.
    """

    name: str
    recognizes: Callable[[Any], bool]
    """A quick look at the contents. It is asked about other formats' models too, so it imports no framework."""
    read: Callable[[Any], Graph]
    """Raises LayerglassError for bad input."""
    suffixes: tuple[str, ...] = ()
    """In lower case. The reader is asked first about such files, and explains those that no reader recognizes."""
    read_incomplete: Callable[[Any], Graph] | None = None
    """For the viewer. A value that nothing in the file makes is marked as missing, not refused."""
