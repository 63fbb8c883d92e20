"""Starts and stops a server."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from typing_extensions import Self

from layerglass.formats.builtin import is_instance
from layerglass.formats.registry import open_graph
from layerglass.viewer.access import LOOPBACK, Access, is_loopback
from layerglass.viewer.catalog import Catalog
from layerglass.viewer.graphs.library import Library
from layerglass.viewer.http_server import HttpServer
from layerglass.viewer.middleware import AccessMiddleware
from layerglass.viewer.notebooks.cells import frame, proxy_prefix
from layerglass.viewer.workspace import Workspace

if TYPE_CHECKING:
    import flask
    from _typeshed.wsgi import WSGIApplication

ALL_INTERFACES = "0.0.0.0"


class Viewer:
    """A running server. It ends with `stop`, with a `with` block, or with the process."""

    def __init__(
        self,
        workspace: Workspace,
        host: str = LOOPBACK,
        port: int = 0,
        token: str | None = None,
        proxied: bool = False,
    ) -> None:
        self.token = token or secrets.token_urlsafe(24)
        self._library = Library(Catalog(workspace))
        self._cleanup = contextlib.ExitStack()
        access = Access(self.token, host, proxied)
        self._http = HttpServer(AccessMiddleware(access, "app", _api_in_background(self._library)), access, port)
        self.port = self._http.port
        atexit.register(self._library.close)
        name = socket.gethostname() if host in (ALL_INTERFACES, "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self.port}/?{urlencode({'token': self.token})}"
        if not is_loopback(host):
            print(
                f"layerglass: warning: listening on {host}, so other machines can connect. The link is not encrypted, "
                "and whoever has it can read and edit these files. An SSH tunnel is safer.",
                file=sys.stderr,
            )
        self._reader = threading.Thread(target=self._library.open_early, name="layerglass reader", daemon=True)
        self._reader.start()

    def open_browser(self) -> None:
        # With no display, Python would pick a text browser, which takes over the terminal.
        if sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
            from layerglass.viewer.browser import open_privately

            self._cleanup.callback(open_privately(self.url))

    def _has_read(self, seconds: float) -> bool:
        """Whether the one file that was named is read by then. It raises if the file is unreadable."""
        self._reader.join(seconds)
        done = not self._reader.is_alive()
        if self._library.early_failure:
            raise self._library.early_failure
        return done

    def wait(self) -> None:
        """Block until the viewer is stopped."""
        while self._http.thread.is_alive():
            self._http.thread.join(1)  # Windows cannot interrupt a wait without a limit.

    def stop(self) -> None:
        self._cleanup.close()
        if self._http.thread.is_alive():
            self._http.stop()
            self._library.close()
            atexit.unregister(self._library.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _repr_html_(self) -> str:
        prefix = proxy_prefix()
        return frame(f"{prefix}{self.port}/?{urlencode({'token': self.token})}" if prefix else self.url)

    def __repr__(self) -> str:
        return f"<layerglass viewer at {self.url}>"


def _api_in_background(library: Library) -> WSGIApplication:
    """Importing Flask takes as long as a browser needs to load the page, so the two go on at once."""

    def create() -> flask.Flask:
        from layerglass.viewer.app import create_api

        return create_api(library)

    def read_runs() -> None:
        from layerglass.viewer.dashboard.routes import read_early

        read_early(api.result())

    pool = ThreadPoolExecutor(1)
    api = pool.submit(create)
    pool.submit(read_runs)  # If it fails, the page asks for the same and shows why.
    pool.shutdown(wait=False)
    return lambda environ, start_response: api.result()(environ, start_response)


def view(*models: Any, port: int = 0, host: str = "127.0.0.1", browser: bool = True) -> Viewer:
    """Show models, reports, recordings or folders in a browser, and return at once.

    The viewer lives as long as this process does, so a script that has nothing more to do ends with `.wait()`.
    """
    viewer = Viewer(workspace_of(models), host, port, proxied=proxy_prefix() is not None)
    print(viewer.url, flush=True)
    if browser and "ipykernel" not in sys.modules:  # In a notebook it shows in the cell.
        viewer.open_browser()
    return viewer


def workspace_of(models: tuple[Any, ...]) -> Workspace:
    """Live models are read now, on the caller's thread, so the page never runs a user's code."""

    def is_place(model: Any) -> bool:
        return isinstance(model, str | os.PathLike) and (os.path.lexists(model) or "://" in os.fspath(model))

    workspace = Workspace(filter(is_place, models))
    for model in models:
        if not is_place(model):
            workspace.register(*_shown_as(model), listed=True)
    return workspace


def _shown_as(model: Any) -> tuple[Any, str]:
    if is_instance(model, "layerglass.report.result", "Report"):
        names = [os.path.basename(label) or label for label in (model.suspect, model.golden) if label]  # noqa: PTH119
        return model, " against ".join(names)
    if is_instance(model, "layerglass.op_support.analysis", "Analysis"):
        return model.graph, model.title
    graph = open_graph(model)
    if is_instance(model, "layerglass.profiling.result", "Profile"):
        return graph, model.model
    return graph, model if isinstance(model, str) else graph.name or type(model).__name__
