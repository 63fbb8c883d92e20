"""The training dashboard's routes. Their handlers are imported at the first request, so a model opens no slower."""

from __future__ import annotations

import importlib
from pathlib import Path

import flask

from layerglass.base.errors import LayerglassError
from layerglass.formats.registry import known_suffixes
from layerglass.viewer.workspace import Workspace

_SEARCH_SECONDS = 2.0
_ROUTES = {
    "across_runs": {"list": "GET", "curves": "POST", "points": "POST", "comparison": "POST", "importance": "POST"},
    "single_run": {
        **dict.fromkeys(("run", "histograms", "steps", "image", "text", "tensor", "graph", "layers"), "GET"),
        "notes": "POST",
    },
    "artifacts": dict.fromkeys(("checkpoints", "profile", "profiles", "trace"), "GET"),
}

blueprint = flask.Blueprint("runs", __name__)


def _answer(module: str, name: str) -> flask.Response:
    from layerglass.viewer.dashboard.routes.context import call_with_request

    return call_with_request(getattr(importlib.import_module(f"{__name__}.{module}"), f"answer_{name}"))


for _module, _methods in _ROUTES.items():
    for _name, _method in _methods.items():
        blueprint.add_url_rule(f"/{_name}", _name, lambda m=_module, n=_name: _answer(m, n), methods=[_method])


def read_early(api: flask.Flask) -> None:
    """Start on the logs on disk while the browser is still starting. A bucket's requests wait for a page that asks."""
    workspace = api.extensions["workspace"]
    if not workspace.remote and holds_runs(workspace):
        from layerglass.viewer.dashboard.routes.context import catalog

        with api.app_context():
            catalog().follow(seconds=0)


def holds_runs(workspace: Workspace) -> bool:
    """An empty folder counts, since a run is about to start there."""
    return bool(workspace.remote) or any(map(_holds_runs, workspace.paths))


def _holds_runs(path: Path) -> bool:
    if path.name.lower().endswith(known_suffixes()) and path.is_file():
        return False
    from layerglass.training.discovery import find_runs

    try:
        return any(find_runs(path, seconds=_SEARCH_SECONDS)) or (path.is_dir() and not any(path.iterdir()))
    except (LayerglassError, OSError):
        return False
