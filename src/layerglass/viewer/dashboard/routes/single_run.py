"""Routes about one run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import flask
from msgspec import Meta

from layerglass.base.errors import LayerglassError
from layerglass.graph import Graph
from layerglass.training.log import RunLog
from layerglass.viewer.dashboard import layers, notes
from layerglass.viewer.dashboard.details import describe
from layerglass.viewer.dashboard.routes.context import catalog, is_inside, opened
from layerglass.viewer.dashboard.tensors import tensor_window
from layerglass.viewer.replies import current_workspace

_Position = Annotated[int, Meta(ge=0)]
"""An index into a tag's steps. A step itself would not do, since steps may repeat."""

_LONGEST_TEXT = 200_000
# By their first bytes. Whatever else a log calls an image, SVG above all, is not sent as one.
_PICTURES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}


def answer_run(run: str) -> dict[str, Any]:
    attempt = catalog().find(run)
    with attempt.opened() as log:
        details = describe(log) | {"id": attempt.row["id"]}
    if outside := [saved for saved in details["checkpoints"] if "number" in saved and not is_inside(saved["path"])]:
        details["checkpoints"] = [saved for saved in details["checkpoints"] if saved not in outside]
        folder = os.path.normpath(Path(outside[0]["path"]).parent)
        details["problems"].append(f"{folder}: to see the checkpoints there, name it on the command line too")
    return details


def answer_histograms(
    run: str, tag: str, most: Annotated[int, Meta(ge=2, le=1000)] = 160, first: _Position = 0, end: int | None = None
) -> dict[str, Any]:
    attempt = catalog().find(run)
    with attempt.opened() as log:
        return attempt.folder.histograms[log.attempt_id, tag].selection(log, tag, most, first, end)


def answer_steps(run: str, tag: str, kind: Literal["image", "text", "tensor"]) -> list[int]:
    with opened(run) as log:
        return log.steps(tag, kind).tolist()


def _entry(run: str, tag: str, kind: str, position: int) -> Any:
    with opened(run) as log:
        return log.entry(tag, kind, position=position)


def answer_image(run: str, tag: str, position: _Position) -> flask.Response:
    encoded = _entry(run, tag, "image", position).encoded
    kind = next((kind for start, kind in _PICTURES.items() if encoded.startswith(start)), None)
    if kind is None:
        raise LayerglassError(f"this image of {tag} is no PNG, JPEG, GIF or WebP file; log it as one")
    return flask.Response(encoded, mimetype=kind)


def answer_text(run: str, tag: str, position: _Position) -> dict[str, Any]:
    text = _entry(run, tag, "text", position)
    return {"text": text[:_LONGEST_TEXT], "cut": max(len(text) - _LONGEST_TEXT, 0)}


def answer_tensor(run: str, tag: str, position: _Position, start: str = "") -> dict[str, Any]:
    """`start` has an index for each axis, with commas between."""
    indices = start.split(",") if start else []
    if not all(index.isdecimal() and len(index) < 19 for index in indices):
        raise LayerglassError(f"{start!r} is no index; give whole numbers with commas between")
    return tensor_window(_entry(run, tag, "tensor", position), list(map(int, indices)))


def answer_graph(run: str, layer: str = "", operator: str = "") -> dict[str, Any]:
    """The graph's key, and the node to select for a layer that a finding names."""
    with opened(run) as log:
        source, graph = _graph_of(log)
    return {"source": source, "select": layers.node_for(graph, layer, operator)}


def answer_layers(run: str, measure: layers.Measure, step: int | None = None) -> dict[str, Any]:
    with opened(run) as log:
        found, (_, graph) = layers.at_step(log, measure, step), _graph_of(log)
    placement = layers.Placement(graph)
    found["layers"].sort(key=lambda layer: min(placement.nodes(layer["name"]), default=len(graph.nodes)))
    for layer in found["layers"]:
        layer["nodes"] = [graph.nodes[index].name for index in placement.nodes(layer["name"])]
    return found


def _graph_of(log: RunLog) -> tuple[str | None, Graph]:
    """Its key in the workspace, and the graph. It is read again only when the run has logged another."""
    if not (ranks := log.ranks_of("", "graph")):
        return None, Graph()
    logged = log.times("", "graph", ranks[0])[-1:].tolist()
    key, workspace = f"run:{log.folder_name}:{log.attempt_id}:{logged[0] if logged else ''}", current_workspace()
    if key not in workspace.registered:
        workspace.register(log.graph(), log.folder_name, key)
    return key, workspace.registered[key].model


def answer_notes(
    run: str, note: tuple[str, str] | None = None, add: Sequence[str] = (), remove: Sequence[str] = ()
) -> dict[str, Any]:
    folder = catalog().find(run).folder
    try:
        notes.edit_notes(folder.path, note, add, remove)
    except notes.Conflict as error:
        flask.abort(409, str(error))
    finally:
        if folder.update_notes():
            catalog().announce(folder)
    return folder.notes
