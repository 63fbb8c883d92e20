"""Reads JSON requests and makes JSON replies, for every route."""

from __future__ import annotations

from typing import Any

import flask
import msgspec

from layerglass.base.files import to_json
from layerglass.viewer.workspace import Workspace


def current_workspace() -> Workspace:
    return flask.current_app.extensions["workspace"]


def reply(data: Any, status: int = 200) -> flask.Response:
    """Strict JSON, with non-finite numbers as "nan", "inf" and "-inf"."""
    return flask.Response(to_json(data), status, mimetype="application/json")


def plain_reply(data: Any) -> flask.Response:
    """Many times faster than `reply`, but numbers that are not finite become null."""
    return flask.Response(encoded(data), mimetype="application/json")


def encoded(data: Any) -> bytes:
    try:
        return msgspec.json.encode(data)
    except UnicodeEncodeError:  # A name with half a surrogate pair.
        return to_json(data).encode()


def body_of(**kinds: type) -> dict[str, Any]:
    """These fields of the request's JSON."""
    try:
        body = flask.request.get_json()
    except RecursionError:
        flask.abort(400, "the request is nested too deeply")
    for name, kind in kinds.items():
        if not isinstance(body, dict) or name not in body or not isinstance(body[name], kind):
            flask.abort(400, f"the request lacks {name}, as a {kind.__name__}")
    return {name: body[name] for name in kinds}
