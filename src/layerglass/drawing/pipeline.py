"""`render`: splits a model into parts, labels them with a parser, and draws them with a plotter."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.files import write_atomically
from layerglass.drawing import findings, outline, selection
from layerglass.drawing.bodies import with_bodies
from layerglass.drawing.constants import Constants, without_group_edges
from layerglass.drawing.diagram import Box, Diagram, Edge, Parser, Part, Plotter
from layerglass.drawing.dot import DotPlotter
from layerglass.drawing.parsers import PictureParser, TextParser
from layerglass.drawing.parts import parts_of
from layerglass.drawing.png_pdf import PdfPlotter, PngPlotter
from layerglass.drawing.quantizers import with_quantizers_at_readers
from layerglass.drawing.svg import SvgPlotter
from layerglass.drawing.text import TextPlotter
from layerglass.drawing.weight_inputs import with_weights_at_readers
from layerglass.formats.name_tree import is_name_tree
from layerglass.formats.registry import no_garbage_collection, open_graph
from layerglass.graph import Graph
from layerglass.graph.groups import group_nodes
from layerglass.graph.repeats import Repeats, fold_repeats
from layerglass.report.status import CULPRIT, NOT_COMPARED

_PLOTTERS: dict[str, Plotter] = {
    "txt": TextPlotter(),
    "dot": DotPlotter(),
    "svg": SvgPlotter(),
    "png": PngPlotter(),
    "pdf": PdfPlotter(),
}


def render(
    model: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    parser: Parser | None = None,
    plotter: Plotter | None = None,
    scope: str | None = None,
    depth: int | None = None,
    around: str | None = None,
    hops: int = 3,
    fold_constants: bool | None = None,
    fold_repeats: bool | None = None,
) -> str | bytes:
    """Draw a model or a diff report, write the result to `path` if there is one, and return it.

    `format` is "txt", "dot", "svg", "png" or "pdf"; by default the suffix of `path`, or else text. It chooses the
    parser, the plotter and the folding, unless they are given: text shows everything, and pictures what fits.
    `scope` keeps one module, `around` the nodes within `hops` edges of one node, and `depth` closes deeper groups.
    """
    target = None if path is None else Path(path)
    format = _format(format, target, plotter)
    if (depth is not None and depth < 1) or hops < 0:
        raise LayerglassError("the depth must be at least 1, and the hops at least 0")
    name = os.fsdecode(model) if isinstance(model, str | os.PathLike) else ""
    with contextlib.suppress(OSError):
        if target and name and target.samefile(name):
            raise LayerglassError(f"{target}: this is the model itself; choose another path")
    graph = open_graph(model)
    title = Path(name).name or graph.name or "model"
    if "verdict" in graph.metadata:
        title = f"{title} ({graph.metadata['verdict']})"
    if scope is not None:
        title = f"{title}: {scope}"
    if scope in graph.functions:
        graph, scope = graph.functions[scope], None
    picture = format != "txt"
    try:
        with no_garbage_collection():
            parts, notes = _parts(graph, picture, scope, depth, around, hops, fold_constants, fold_repeats)
    except LayerglassError as error:
        raise LayerglassError(f"{name or title}: {error}") from error
    boxes, edges = _labelled(parts, parser or (PictureParser() if picture else TextParser()))
    document = (plotter or _PLOTTERS[format]).plot(Diagram(title, notes, boxes, edges))
    if target:
        write_atomically(target, document.encode() if isinstance(document, str) else document)
    return document


def _format(given: str | None, target: Path | None, plotter: Plotter | None) -> str:
    suffix = target.suffix.lower().removeprefix(".") if target else "txt"
    chosen = given or {"gv": "dot"}.get(suffix, suffix)
    if chosen in _PLOTTERS:
        return chosen
    if plotter and not given:
        return "txt"
    cause = f"there is no format {given!r}" if given else f"{target}: the suffix names no format"
    raise LayerglassError(f"{cause}; choose one of: {', '.join(_PLOTTERS)}")


def _parts(
    graph: Graph,
    picture: bool,
    scope: str | None,
    depth: int | None,
    around: str | None,
    hops: int,
    folds_constants: bool | None,
    folds_repeats: bool | None,
) -> tuple[list[Part], list[str]]:
    found = findings.findings_of(graph)
    notes = findings.notes_on(graph, found) if found else []
    if picture and is_name_tree(graph):
        graph = without_group_edges(graph)
    if not found and "time" not in graph.overlays:  # A comparison or a profile says nothing of the nodes inside a body.
        graph = with_bodies(graph, inline=picture)
    if picture:
        graph = with_weights_at_readers(with_quantizers_at_readers(graph))
    centres = [] if around is None else selection.named(graph, around)
    culprits = [index for index, finding in enumerate(found) if finding.status == CULPRIT]
    gaps = [index for index, finding in enumerate(found) if finding.status == NOT_COMPARED]
    constants = Constants(graph, picture if folds_constants is None else folds_constants, {*centres, *culprits, *gaps})
    chosen = set(range(len(graph.nodes))) - constants.hidden
    if around is not None:
        chosen = selection.near(graph, centres, hops, chosen)
        notes.append(f"Within {hops} {'edge' if hops == 1 else 'edges'} of {around}")
    if scope is not None:
        chosen &= selection.in_scope(graph, scope)
        if not chosen:
            raise LayerglassError(f"nothing in {scope!r} is left to draw; unfold the constants or choose more nodes")
    root = group_nodes(graph, sorted(chosen))
    repeats = Repeats([], set())
    if folds_repeats or (folds_repeats is None and picture and around is None and len(chosen) > outline.SMALL):
        traits = {index: finding.status for index, finding in enumerate(found)}
        repeats = fold_repeats(graph, root, constants.fixed, traits)
        if found:  # Here it is the findings that set a block apart, and they have their own marks.
            repeats.differing.clear()
    if picture:
        groups = outline.to_fit(root, graph, constants, depth, centres or culprits)
    else:
        groups = outline.to_depth(root, depth)
    return parts_of(graph, constants, repeats, groups, found, set(centres)), notes


def _labelled(parts: Sequence[Part], parser: Parser) -> tuple[dict[int, Box], list[Edge]]:
    """Where the parser gives no box, lead the edges past the part, and move its members to the frame around it."""
    parsed = [parser.parse(part) for part in parts]
    boxes: dict[int, Box] = {}
    edges: list[Edge] = []
    passing: dict[int, list[Edge]] = {}
    for part, (box, arriving) in zip(parts, parsed, strict=True):
        kept = []
        for edge in arriving:
            if not (0 <= edge.source < len(parts) and 0 <= edge.target < len(parts)):
                raise LayerglassError(f"the parser joined parts {edge.source} and {edge.target}; use the parts' ids")
            if parsed[edge.source][0]:
                kept.append(edge)
            else:
                kept += [edge._replace(source=via.source, port=via.port) for via in passing.get(edge.source, ())]
        if box is None:
            passing[part.id] = list({(edge.source, edge.port): edge for edge in kept}.values())
            continue
        parent = part.parent
        while parent is not None and parent not in boxes:
            parent = parts[parent].parent
        boxes[part.id] = box if parent == part.parent else replace(box, part=replace(box.part, parent=parent))
        edges += [edge for edge in kept if parsed[edge.target][0]]
    return boxes, edges
