"""See inside a neural network and name the layer at fault."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from layerglass.base.display import DisplayedWithGraph
from layerglass.base.errors import LayerglassError

if TYPE_CHECKING:
    from layerglass.api import Report, assert_matches, diff
    from layerglass.capturing.session import capture
    from layerglass.drawing import render
    from layerglass.drawing.summary import summary
    from layerglass.formats.reader import Reader
    from layerglass.formats.registry import open_graph
    from layerglass.op_support import analyze
    from layerglass.profiling import profile
    from layerglass.training.log import read_run
    from layerglass.training.loop import watch
    from layerglass.training.run import Run
    from layerglass.viewer.server import view


__all__ = [
    "LayerglassError",
    "Reader",
    "Report",
    "Run",
    "analyze",
    "assert_matches",
    "capture",
    "diff",
    "open_graph",
    "profile",
    "read_run",
    "render",
    "summary",
    "view",
    "watch",
]

# Each is imported at its first use, so that `import layerglass` loads no other library.
_HOMES = {
    "Reader": "formats.reader",
    "Report": "api",
    "Run": "training.run",
    "analyze": "op_support",
    "assert_matches": "api",
    "capture": "capturing.session",
    "diff": "api",
    "open_graph": "formats.registry",
    "profile": "profiling",
    "read_run": "training.log",
    "render": "drawing",
    "summary": "drawing.summary",
    "view": "viewer.server",
    "watch": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def _html_of(caption: str, result: Any) -> str:
    from layerglass.viewer.notebooks.cells import inline

    return inline(caption, result)


DisplayedWithGraph.html_of = _html_of


def load_ipython_extension(shell: Any) -> None:
    from layerglass.viewer.notebooks.magic import layerglass

    shell.register_magic_function(layerglass)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
