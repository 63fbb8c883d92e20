"""The readers of live models and of our own results. They sit here because `formats` may not import what they read."""

from pathlib import Path
from typing import Any

from layerglass.formats.builtin import is_profile, is_pytorch, is_report, read_with
from layerglass.formats.reader import Reader


def _is_live(model: Any) -> bool:
    """Opening a file does not pay for importing the runtimes."""
    if isinstance(model, Path):
        return False
    from layerglass.runtimes.reader import is_live

    return is_live(model)


LIVE = Reader("live", _is_live, read_with("runtimes.reader"))
PROFILE = Reader("profile", is_profile, read_with("profiling.reader"))
PYTORCH = Reader("pytorch", is_pytorch, read_with("runtimes.torch.reader"), (".pt2",))
REPORT = Reader("report", is_report, read_with("report.reader"))
