"""The one exception that users are meant to see."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType


class LayerglassError(Exception):
    """Bad input. The message is one line with the cause and, where there is one, the remedy."""


def one_line(error: BaseException | str, limit: int = 240) -> str:
    """Another library's message, short enough to sit inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}"


def refuse_newer(subject: str, version: int, known: int) -> None:
    """`subject` is as in "a.json: the report". A version that is no number raises TypeError."""
    if version > known:
        raise LayerglassError(
            f"{subject} is from a newer layerglass (version {version}; this one reads {known}); upgrade layerglass"
        )


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LayerglassError(
            f"{purpose} needs {module} ({one_line(error)}); install the extra: pip install 'layerglass[{extra}]'"
        ) from error


def require_installed(module: str, extra: str, purpose: str) -> None:
    """The same for a top-level module that only a child process is to import."""
    if importlib.util.find_spec(module) is None:
        raise LayerglassError(
            f"{purpose} needs {module}, which is not installed; install the extra: pip install 'layerglass[{extra}]'"
        )
