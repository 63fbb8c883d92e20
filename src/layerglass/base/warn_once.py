"""Turns failures into warnings, since an error in logging must not stop training."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from layerglass.base.errors import one_line

# Not `warnings`, which a filter can turn into an exception.
_LOGGER = logging.getLogger("layerglass")


class Warner:
    """Logs one warning for each topic."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _LOGGER.warning("layerglass: %s", message)

    @contextlib.contextmanager
    def shielding(self, task: str) -> Iterator[None]:
        """`task` completes the sentence "cannot ..."."""
        try:
            yield
        except Exception as error:
            _LOGGER.debug("layerglass: cannot %s", task, exc_info=True)
            cause = error.strerror if isinstance(error, OSError) and error.strerror else one_line(error)
            self.warn(task, f"cannot {task} ({cause}); training goes on")
