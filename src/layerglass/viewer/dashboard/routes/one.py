"""Answers about one run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Literal

import flask
from msgspec import Meta, Struct

from layerglass.base.errors import LayerglassError
from layerglass.graph import Graph
from layerglass.training.log import RunLog
from layerglass.viewer.dashboard import layers, notes
from layerglass.viewer.dashboard.details import describe
from layerglass.viewer.dashboard.routes.asking import asked, catalog, is_inside, opened
from layerglass.viewer.dashboard.tensors import tensor_window
from layerglass.viewer.replies import current_workspace, reply

_LONGEST_TEXT = 200_000
# By their first bytes. Whatever else a log calls an image, SVG above all, is not sent as one.
_PICTURES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}


class _Run(Struct):
    run: str


def answer_run() -> flask.Response:
    attempt = catalog().find(asked(_Run).run)
    with attempt.opened() as run:
        details = describe(run) | {"id": attempt.row["id"]}
    if outside := [saved for saved in details["checkpoints"] if "number" in saved and not is_inside(saved["path"])]:
        details["checkpoints"] = [saved for saved in details["checkpoints"] if saved not in outside]
        folder = os.path.normpath(Path(outside[0]["path"]).parent)
        details["problems"].append(f"{folder}: to see the checkpoints there, name it on the command line too")
    return reply(details)


class _Tag(_Run):
    tag: str


class _Histograms(_Tag):
    most: Annotated[int, Meta(ge=2, le=1000)] = 160
    first: Annotated[int, Meta(ge=0)] = 0
    end: int | None = None


def answer_histograms() -> flask.Response:
    series = asked(_Histograms)
    attempt = catalog().find(series.run)
    with attempt.opened() as run:
        survey = attempt.folder.surveys[run.attempt_id, series.tag]
        return reply(survey.selection(run, series.tag, series.most, series.first, series.end))


class _Series(_Tag):
    kind: Literal["image", "text", "tensor"]


def answer_steps() -> flask.Response:
    series = asked(_Series)
    with opened(series.run) as run:
        return reply(run.steps(series.tag, series.kind).tolist())


class _Entry(_Tag):
    position: Annotated[int, Meta(ge=0)]
    """In the tag's steps, which may repeat."""
    start: str = ""
    """In a tensor: an index for each axis, with commas between."""


def answer_image() -> flask.Response:
    entry = asked(_Entry)
    with opened(entry.run) as run:
        encoded = run.entry(entry.tag, "image", position=entry.position).encoded
    kind = next((kind for start, kind in _PICTURES.items() if encoded.startswith(start)), None)
    if kind is None:
        raise LayerglassError(f"this image of {entry.tag} is no PNG, JPEG, GIF or WebP file; log it as one")
    return flask.Response(encoded, mimetype=kind)


def answer_text() -> flask.Response:
    entry = asked(_Entry)
    with opened(entry.run) as run:
        text = run.entry(entry.tag, "text", position=entry.position)
    return reply({"text": text[:_LONGEST_TEXT], "cut": max(len(text) - _LONGEST_TEXT, 0)})


def answer_tensor() -> flask.Response:
    entry = asked(_Entry)
    start = entry.start.split(",") if entry.start else []
    if not all(index.isdecimal() and len(index) < 19 for index in start):
        raise LayerglassError(f"{entry.start!r} is no index; give whole numbers with commas between")
    with opened(entry.run) as run:
        return reply(tensor_window(run.entry(entry.tag, "tensor", position=entry.position), list(map(int, start))))


class _Layer(_Run):
    layer: str = ""
    operator: str = ""


def answer_graph() -> flask.Response:
    """Also the node to select for a layer that a finding names."""
    question = asked(_Layer)
    with opened(question.run) as run:
        if (shown := _graph_of(run)) is None:
            return reply({"source": None, "select": None})
    source, graph = shown
    return reply({"source": source, "select": layers.node_for(graph, question.layer, question.operator)})


class _Measure(_Run):
    measure: Literal["update_ratio", "gradient_norm", "dead", "saturated"]
    step: int | None = None


def answer_layers() -> flask.Response:
    question = asked(_Measure)
    with opened(question.run) as run:
        found, shown = layers.at_step(run, question.measure, question.step), _graph_of(run)
    graph = Graph() if shown is None else shown[1]
    placement = layers.Placement(graph)
    found["layers"].sort(key=lambda layer: min(placement.nodes(layer["name"]), default=len(graph.nodes)))
    for layer in found["layers"]:
        layer["nodes"] = [graph.nodes[index].name for index in placement.nodes(layer["name"])]
    return reply(found)


def _graph_of(run: RunLog) -> tuple[str, Graph] | None:
    """Its key in the workspace, and the graph. It is read again only when the run has logged another."""
    if not (ranks := run.ranks_of("", "graph")):
        return None
    logged = run.times("", "graph", ranks[0])[-1:].tolist()
    key, workspace = f"run:{run.folder_name}:{run.attempt_id}:{logged[0] if logged else ''}", current_workspace()
    if not workspace.is_registered(key):
        workspace.register(run.graph(), run.folder_name, key)
    return key, workspace.registered[key].model


class _Edit(_Run):
    note: tuple[str, str] | None = None
    add: list[str] = []
    remove: list[str] = []


def answer_notes() -> flask.Response:
    edit = asked(_Edit)
    run = catalog().find(edit.run).folder
    try:
        notes.edit_notes(run.path, edit.note, edit.add, edit.remove)
    except notes.Conflict as error:
        flask.abort(409, str(error))
    finally:
        if run.update_notes():
            catalog().announce(run)
    return reply(run.notes)
