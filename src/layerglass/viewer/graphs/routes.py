"""The graph page's requests. Each names a file, and perhaps a step and a rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import flask

from layerglass.base.errors import LayerglassError
from layerglass.viewer.graphs.document import Choice, Document, Outdated, Sheet
from layerglass.viewer.replies import body_of, plain_reply

if TYPE_CHECKING:
    from layerglass.viewer.graphs.library import Library
    from layerglass.viewer.graphs.vis_document import VisDocument

blueprint = flask.Blueprint("graphs", __name__)


def _number(name: str) -> int | None:
    text = flask.request.args.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20):
        flask.abort(400, f"{name} must be a whole number; check the link")
    return None if text is None else int(text)


def _library() -> Library:
    return flask.current_app.extensions["library"]


def _key() -> str:
    return flask.request.args.get("file", "")


@contextlib.contextmanager
def _asked() -> Iterator[tuple[Document, Choice]]:
    choice = Choice(_number("step"), _number("rank"), bool(_number("constants")))
    with _library().using(_key()) as document:
        yield document, choice


def _as_on_screen(sheet: Sheet) -> Sheet:
    if flask.request.args.get("numbering", sheet.numbering) != sheet.numbering:
        raise Outdated(f"{_key()}: it has changed since the page read it; load it again")
    return sheet


@contextlib.contextmanager
def _asked_to_edit() -> Iterator[tuple[VisDocument, Choice]]:
    from layerglass.viewer.graphs.vis_document import VisDocument

    with _asked() as (document, choice):
        if not isinstance(document, VisDocument):
            raise LayerglassError("this works on .vis and .vis.db files; write one with diff -o")
        yield document, choice


@blueprint.get("/sheet")
def sheet() -> flask.Response:
    while True:
        stamp = _library().stamp(_key())  # Taken first, so that a change during the reading is not missed.
        with _asked() as (document, choice):
            if not _number("patient") or not (work := document.pending_work(choice)):
                return plain_reply(document.opening(choice).described(stamp, flask.request.args.get("known")))
        work()


@blueprint.get("/shapes")
def shapes() -> flask.Response:
    """Waits for those that are slow to infer. Scenes and details have them from then on."""
    with _asked() as (document, choice):
        work = document.pending_work(choice)
    if work:
        work()
    with _asked() as (document, choice):
        return plain_reply(_as_on_screen(document.opening(choice)).about.get("ends", []))


@blueprint.get("/scene")
def scene() -> flask.Response:
    from layerglass.viewer.graphs.scene import scene_of

    opened = [int(entry) for entry in flask.request.args.get("open", "").split(".") if entry.isdecimal()]
    with _asked() as (document, choice):
        tree = _as_on_screen(document.sheet(choice)).tree(_number("side") or 0)
        return plain_reply(scene_of(tree, opened, _number("micro")))


@blueprint.get("/details")
def details() -> flask.Response:
    with _asked() as (document, choice):
        return plain_reply(_as_on_screen(document.sheet(choice)).details(_number("side") or 0, _number("entry") or 0))


@blueprint.get("/look")
def preview() -> flask.Response:
    side, entry, position = (_number(name) or 0 for name in ("side", "entry", "position"))
    with _asked() as (document, choice):
        sheet = _as_on_screen(document.sheet(choice))
        return plain_reply(sheet.preview(side, entry, flask.request.args.get("role", ""), position))


@blueprint.get("/metric")
def metric() -> flask.Response:
    from layerglass.viewer.graphs.tree import column

    with _asked_to_edit() as (document, choice):
        document.editable(choice)
        _as_on_screen(document.sheet(choice))
        return plain_reply(column(document.metric(choice, flask.request.args.get("statistics", "").split(","))))


@blueprint.get("/revision")
def revision() -> flask.Response:
    with _asked_to_edit() as (document, _):
        document.refresh()
        return plain_reply(document.revision)


@blueprint.get("/stamp")
def stamp() -> flask.Response:
    return plain_reply(_library().stamp(_key()))


@blueprint.post("/match")
def match() -> flask.Response:
    from layerglass.formats.msprobe.matching import matching

    asked = body_of(suspect=str, golden=str, children=bool)
    with _asked_to_edit() as (document, choice):
        place, graph = document.editable(choice)
        return plain_reply(document.edit(place, matching(graph, **asked)))


@blueprint.post("/unmatch")
def unmatch() -> flask.Response:
    from layerglass.formats.msprobe.matching import unmatching

    asked = body_of(suspect=str, children=bool)
    with _asked_to_edit() as (document, choice):
        place, graph = document.editable(choice)
        return plain_reply(document.edit(place, unmatching(graph, **asked)))


@blueprint.post("/undo")
def undo() -> flask.Response:
    asked = body_of(everything=bool)
    with _asked_to_edit() as (document, _):
        return plain_reply(document.edits.undo(**asked))


@blueprint.post("/import")
def import_matches() -> flask.Response:
    """From the `content` of a file of the user's or, if that is empty, from the file of that name beside the graph."""
    from layerglass.formats.msprobe.matching import from_config, parse_config

    asked: dict[str, Any] = body_of(name=str, content=str)
    with _asked_to_edit() as (document, choice):
        place, graph = document.editable(choice)
        pairs = parse_config(**asked) if asked["content"] else document.read_config(asked["name"])
        return plain_reply(document.edit(place, from_config(graph, pairs)))


@blueprint.post("/export")
def export_matches() -> flask.Response:
    asked = body_of(overwrite=bool)
    with _asked_to_edit() as (document, choice):
        return plain_reply(document.export_config(choice, **asked))


@blueprint.post("/save")
def save() -> flask.Response:
    with _asked_to_edit() as (document, _):
        return plain_reply(document.save())
