"""What the dashboard's routes share: the catalog, checked requests and quick replies."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import flask
import msgspec

from layerglass.base.errors import LayerglassError
from layerglass.training.log import RunLog
from layerglass.training.logfiles import format_of
from layerglass.training.storage import is_remote, locate
from layerglass.viewer.dashboard.catalog import Catalog
from layerglass.viewer.replies import current_workspace

_Question = TypeVar("_Question")
_creating = threading.Lock()


def catalog() -> Catalog:
    extensions, workspace = flask.current_app.extensions, current_workspace()
    with _creating:
        if "runs" not in extensions:
            local = [path for path in workspace.paths if path.is_dir() or format_of(path, True)]
            outermost = [path for path in local if not any(other in path.parents for other in local)]
            extensions["runs"] = Catalog([*outermost, *map(locate, workspace.remote)], workspace.holds)
        return extensions["runs"]


def opened(name: str) -> AbstractContextManager[RunLog]:
    return catalog().find(name).opened()


def is_inside(named: str) -> bool:
    """A log may name files anywhere."""
    workspace = current_workspace()
    if is_remote(named):
        return any(str(locate(named)).startswith(f"{locate(root)}/") for root in workspace.remote)
    return workspace.holds(Path(named))


def asked(shape: type[_Question]) -> _Question:
    """The JSON body of a POST, or else the query."""
    request = flask.request
    try:
        if request.method == "POST":
            return msgspec.json.decode(request.get_data(), type=shape)
        return msgspec.convert(request.args.to_dict(), shape, strict=False)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise LayerglassError(f"the request is malformed ({error}); reload the page") from error


def numbers(data: Any) -> flask.Response:
    """Like `reply`, but many times faster on long lists of numbers, of which the non-finite become null."""
    return flask.Response(msgspec.json.encode(data), mimetype="application/json")
