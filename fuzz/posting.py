"""The viewer's POST routes, called in this process. An input is a list of requests: route, query and body."""

from __future__ import annotations

import atexit
import functools
import json
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import seeds

import layerglass
from layerglass.viewer import preferences
from layerglass.viewer.app import create_api
from layerglass.viewer.catalog import Catalog
from layerglass.viewer.graphs.library import Library
from layerglass.viewer.workspace import Workspace

_RUNS = list("abcdef")


@functools.cache
def _served() -> Path:
    atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()))
    for number, name in enumerate(_RUNS):
        with layerglass.Run(folder / "runs" / name, {"lr": 0.1**number, "kind": "xy"[number % 2]}) as run:
            for step in range(1, 20):
                run.log({"loss": number / step if step != 9 else float("nan"), "epoch": step // 5}, step)
    (folder / "graphs").mkdir()
    for name in ("both.vis", "both.vis.db"):
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(seeds.compared_dumps(Path(scratch), name), folder / "graphs")
    return folder


def graph_requests(_: Path) -> list[bytes]:
    nodes = json.loads((_served() / "graphs/both.vis").read_bytes())["NPU"]["node"]
    name = [name for name, node in nodes.items() if node["matched_node_link"]][-1]
    edits = {
        "unmatch": {"suspect": name, "children": True},
        "match": {"suspect": name, "golden": name, "children": False},
        "export": {"overwrite": True},
        "import": {"name": "both.vis.config", "content": json.dumps({name: name})},
        "save": {},
    }
    return seeds.as_json(
        *(
            [[f"graphs/{route}", {"file": file, "step": "0", "rank": "0"}, body] for route, body in edits.items()]
            for file in ("both.vis", "both.vis.db")
        ),
        [["graphs/import", {"file": "both.vis"}, {"name": "both.vis.config", "content": ""}]],
        [["files/upload", {"batch": "a1", "name": "a.onnx"}, "bytes"], ["files/trust", {}, {"trusted": True}]],
        [["preferences", {}, {"key": "theme", "value": {"a": [0.5]}}], ["preferences", {}, "[" * 5000]],
    )


def run_requests(_: Path) -> list[bytes]:
    lines = [{"run": "b", "tag": "loss", "rank": 0}, {"run": "c", "tag": "epoch", "rank": None}]
    chart = {"lines": lines, "columns": 2, "low": 0.5, "high": 15.0, "trends": True}
    bodies = [
        *(("curves", chart | {"axis": axis}) for axis in ("step", "epoch", "time")),
        ("points", {"lines": lines}),
        ("comparison", {"runs": _RUNS[:3]}),
        ("importance", {"runs": _RUNS, "settings": ["config.lr", "config.kind", "recorded.seed"], "metric": "loss"}),
        ("notes", {"run": "a", "note": ["", "a note"], "add": ["best", "old"], "remove": ["old"]}),
        ("notes", '{"run": "a", "more": ' + "[" * 5000),
    ]
    return seeds.as_json(*([[f"runs/{route}", {}, body]] for route, body in bodies))


def write(served: str, data: bytes, folder: Path) -> Path:
    """A body that is text goes as it is, so that it need not be JSON."""
    requests = [
        [f"/api/{route}", dict(query), body if isinstance(body, str) else json.dumps(body)]
        for route, query, body in json.loads(data)
    ]
    json.dumps([request[:2] for request in requests], ensure_ascii=False).encode()  # No URL holds half a character.
    (folder / "requests.json").write_text(json.dumps(requests[:12]))
    return shutil.copytree(_served() / served, folder / served)


def _raise_again(*_: Any) -> None:
    raise sys.exc_info()[1]


def send(served: Path) -> None:
    """What the app would log and answer with status 500 is raised."""
    with closing(Workspace([served])) as workspace:
        app = create_api(Library(Catalog(workspace)))
        app.testing, client = True, app.test_client()
        routes = {rule.rule for rule in app.url_map.iter_rules() if "POST" in rule.methods}
        with (
            mock.patch.object(app.logger, "exception", _raise_again),
            mock.patch.object(preferences, "_path", lambda: served.with_name("viewer.json")),
        ):
            while served.name == "runs" and client.get("/api/runs/list").json["unread"]:
                pass
            for route, query, body in json.loads(served.with_name("requests.json").read_bytes()):
                if route in routes:
                    content = body.encode(errors="surrogatepass")
                    client.post(route, query_string=query, data=content, content_type="application/json").get_data()
            # What was sent must not spoil what the page asks for next.
            client.get("/api/runs/list" if served.name == "runs" else "/api/files/list")
            preferences.read()
