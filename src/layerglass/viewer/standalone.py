"""The page and its answers in one HTML file, which needs no server and no network.

Layout needs Python, so the file holds one scene for each group, with the groups around it open.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import gzip
import hashlib
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.redaction import redacted_settings, redacted_statistics
from layerglass.formats.builtin import is_instance
from layerglass.graph.stored import bare
from layerglass.report.redaction import redacted_preview, without_values
from layerglass.report.result import Report
from layerglass.viewer.catalog import Catalog
from layerglass.viewer.graphs.document import Choice, Sheet
from layerglass.viewer.graphs.library import Library
from layerglass.viewer.graphs.overlays import CULPRIT
from layerglass.viewer.graphs.scene import scene_of
from layerglass.viewer.graphs.tree import ROOT, Tree
from layerglass.viewer.page import STATIC, check_built, html_page
from layerglass.viewer.replies import encoded
from layerglass.viewer.server import workspace_of

_MOST_BOXES = 25_000
_MOST_DETAILS = 5_000
_MOST_CULPRITS = 20


def standalone_page(model: Any, with_values: bool = False, with_texts: bool = False) -> str:
    """`model` is whatever `view` takes. Of a folder, the first file is shown; of a recording, one step and rank."""
    check_built()
    if isinstance(model, Report) or is_instance(model, "layerglass.profiling.result", "Profile"):
        model = model if with_values else dataclasses.replace(model, graph=bare(model.graph))
    if redacts := isinstance(model, Report) and not with_values:
        model = without_values(model, with_texts)
    catalog = Catalog(workspace_of((model,)))
    catalog.trusted = True
    listing = catalog.described()
    if not listing["files"]:
        raise LayerglassError(f"{model}: there is no model in it; name a file")
    listing["files"] = [{**listing["files"][0], "problems": []}]
    with Library(catalog).using(listing["files"][0]["key"]) as document:
        while work := document.pending_work(Choice()):
            work()
        answers = _answers(document.opening(Choice()), redacts)
    data = base64.b64encode(gzip.compress(encoded({"files/list": listing, **answers}), 6, mtime=0)).decode()
    script, style = (Path(STATIC, name).read_text(encoding="utf-8") for name in ("app.js", "app.css"))
    policy = f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data: blob:"
    head = f'<meta http-equiv="Content-Security-Policy" content="{policy}"><style>{style}</style>'
    head += f'<script type="application/gzip" id="answers">{data}</script><script type="module">{script}</script>'
    return html_page(head, "")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _answers(sheet: Sheet, redacts: bool) -> dict[str, Any]:
    described = {key: value for key, value in sheet.described().items() if key not in ("editing", "folded", "revision")}
    answers: dict[str, Any] = {"graphs/sheet": {**described, "places": []}}
    statuses = sheet.trees[0].overlays.get("status", {})
    culprits = [entry for entry, status in statuses.items() if status == CULPRIT][:_MOST_CULPRITS]
    for side, tree in enumerate(sheet.trees):
        urgent = culprits if side == 0 else [sheet.trees[0].partners.get(entry, ROOT) for entry in culprits]
        shown: dict[int, None] = dict.fromkeys(entry for entry in urgent if entry != ROOT)
        boxes = 0
        for opened in _openings(tree, urgent):
            scene = answers[f"graphs/scene {side} {'.'.join(map(str, opened))}"] = scene_of(tree, opened)
            shown |= dict.fromkeys(box["entry"] for box in scene["boxes"])
            if (boxes := boxes + len(scene["boxes"])) > _MOST_BOXES:
                break
        for entry in list(shown)[:_MOST_DETAILS]:
            details = answers[f"graphs/details {side} {entry}"] = sheet.details(side, entry)
            for row in (row for rows in details["tensors"].values() for row in rows):
                row["kept"] = False
            if entry in urgent and not details["look"]:
                with contextlib.suppress(LayerglassError):  # Most recordings keep no tensors.
                    details["look"] = sheet.preview(side, entry, "outputs", 0)
            if redacts:
                _redact(details)
    return answers


def _redact(details: dict[str, Any]) -> None:
    """What comes from a recording's files, and not from the report."""
    details["attributes"] = [redacted_settings(side) for side in details["attributes"]]
    details["look"] = details["look"] and redacted_preview(details["look"])
    for row in (row for rows in details["tensors"].values() for row in rows):
        row["fields"] = [redacted_statistics(side) for side in row["fields"]]


def _openings(tree: Tree, urgent: list[int]) -> list[tuple[int, ...]]:
    """The sets of open groups, those that matter most first, in case the file has no room for all."""
    paths: dict[int, tuple[int, ...]] = {ROOT: ()}
    for entry in filter(tree.has_members, range(ROOT + 1, len(tree.names))):
        paths[entry] = (*paths[tree.parents[entry]], entry)
    ways = [paths[tree.parents[entry]] for entry in urgent if entry != ROOT]
    first = [(), tuple(sorted(tree.first_opened())), *(way[:end] for way in ways for end in range(len(way), 0, -1))]
    return list(dict.fromkeys([*first, *sorted(paths.values(), key=len)]))
