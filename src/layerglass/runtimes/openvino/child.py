"""The way to OpenVINO, which runs in a child process."""

from __future__ import annotations

import re
from typing import Any

from layerglass.base.errors import one_line
from layerglass.base.hosting import Host, Hosted
from layerglass.base.processes import ChildError
from layerglass.runtimes.trace import StepError

HOST = Host("OpenVINO")
LIBRARY = HOST.make("layerglass.runtimes.openvino.engine:Library")
_OWN_SOURCES = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")


def call(hosted: Hosted, method: str, *arguments: Any) -> Any:
    """Raises StepError, whose text leaves out the lines of OpenVINO's source."""
    try:
        return hosted.call(method, *arguments)
    except ChildError as error:
        raise StepError(one_line(_OWN_SOURCES.sub("", str(error)).strip() or error, 300)) from error
