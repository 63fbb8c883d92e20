"""One server for all the viewers of a Jupyter: a page that starts and lists them, and each under its own prefix."""

from __future__ import annotations

import atexit
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast, get_args

import flask

from layerglass.viewer.access import Access
from layerglass.viewer.app import blank_api
from layerglass.viewer.http_server import HttpServer
from layerglass.viewer.middleware import AccessMiddleware
from layerglass.viewer.notebooks.viewers import IfOpen, Viewers
from layerglass.viewer.replies import body_of, reply


def serve(folder: Path, access: Access, port: int = 0) -> int:
    """On this machine alone, until the process ends. Returns the port."""
    viewers = Viewers(folder, access)
    atexit.register(lambda: viewers.close(list(viewers.running)))
    return HttpServer(_with_viewers(viewers, access), access, port).port


def _with_viewers(viewers: Viewers, access: Access) -> Any:
    own = AccessMiddleware(access, "hub", _own_api(viewers))

    def app(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        first, slash, rest = environ["PATH_INFO"].removeprefix("/").partition("/")
        if not slash or (viewer := viewers.running.get(first)) is None:
            return own(environ, start_response)
        return viewer.app({**environ, "SCRIPT_NAME": f"/{first}", "PATH_INFO": f"/{rest}"}, start_response)

    return app


def _own_api(viewers: Viewers) -> flask.Flask:
    app = blank_api()

    @app.get("/api/viewers")
    def listed() -> flask.Response:
        return reply(viewers.described())

    @app.post("/api/open")
    def start() -> flask.Response:
        asked = body_of(path=str, if_open=str, cell=str)
        if asked["if_open"] not in get_args(IfOpen):
            flask.abort(400, f"if_open is one of {', '.join(get_args(IfOpen))}")
        return reply(viewers.open(asked["path"], cast(IfOpen, asked["if_open"]), asked["cell"]) | viewers.described())

    @app.post("/api/close")
    def close() -> flask.Response:
        viewers.close(body_of(ids=list)["ids"])
        return reply(viewers.described())

    @app.errorhandler(404)
    def gone(_: Exception) -> flask.Response:
        return reply({"error": "this viewer has been shut down; start another"}, 404)

    return app
