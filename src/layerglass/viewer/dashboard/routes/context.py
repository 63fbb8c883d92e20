"""What the dashboard's routes share: the catalog of runs, and the parsing of requests."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import flask
import msgspec

from layerglass.base.errors import LayerglassError
from layerglass.training.log import RunLog
from layerglass.training.logfiles import format_of
from layerglass.training.storage import is_remote, locate
from layerglass.viewer.dashboard.catalog import RunCatalog
from layerglass.viewer.replies import current_workspace, reply

_Request = TypeVar("_Request")
_creating = threading.Lock()


def catalog() -> RunCatalog:
    extensions, workspace = flask.current_app.extensions, current_workspace()
    with _creating:
        if "runs" not in extensions:
            local = [path for path in workspace.paths if path.is_dir() or format_of(path, True)]
            outermost = [path for path in local if not any(other in path.parents for other in local)]
            extensions["runs"] = RunCatalog([*outermost, *map(locate, workspace.remote)], workspace.holds)
        return extensions["runs"]


def opened(name: str) -> AbstractContextManager[RunLog]:
    return catalog().find(name).opened()


def is_inside(named: str) -> bool:
    """Whether the viewer may read a file that a log names. A log may name files anywhere."""
    workspace = current_workspace()
    if is_remote(named):
        return any(str(locate(named)).startswith(f"{locate(root)}/") for root in workspace.remote)
    return workspace.holds(Path(named))


def call_with_request(handler: Callable[..., Any]) -> flask.Response:
    """The handler's parameters name the request's fields and their types. What it returns is sent as JSON."""
    result = handler(**msgspec.structs.asdict(parse_request(_parameters_of(handler))))
    return result if isinstance(result, flask.Response) else reply(result)


@functools.cache
def _parameters_of(handler: Callable[..., Any]) -> type[msgspec.Struct]:
    fields = [
        (name, each.annotation) if each.default is each.empty else (name, each.annotation, each.default)
        for name, each in inspect.signature(handler, eval_str=True).parameters.items()
    ]
    return msgspec.defstruct(handler.__name__, fields)


def parse_request(shape: type[_Request]) -> _Request:
    """The JSON body of a POST, or else the query."""
    request = flask.request
    try:
        if request.method == "POST":
            return msgspec.json.decode(request.get_data(), type=shape)
        return msgspec.convert(request.args.to_dict(), shape, strict=False)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise LayerglassError(f"the request is malformed ({error}); reload the page") from error
