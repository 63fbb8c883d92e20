"""The HTTP server: Waitress, set up for the viewer and the notebook hub."""

from __future__ import annotations

import copy
import logging
import os
import socket
import threading
from typing import TYPE_CHECKING, Any

from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.server import create_server

from layerglass.base.errors import LayerglassError
from layerglass.viewer.access import Access

if TYPE_CHECKING:
    from _typeshed.wsgi import WSGIApplication

_LARGEST_UPLOAD = 16 * 2**30
_LARGEST_WITHOUT_TOKEN = 64 * 2**10
_THREADS = 12


class HttpServer:
    """Serves `app` from a thread of its own, until `stop` or the end of the process."""

    def __init__(self, app: WSGIApplication, access: Access, port: int) -> None:
        bound = _bound(access.host, port)
        self.port: int = bound.getsockname()[1]
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A queue of requests is normal for a page.
        self._sockets: dict[int, Any] = {}
        server: Any = create_server(
            app,
            self._sockets,
            sockets=[bound],
            threads=_THREADS,
            max_request_body_size=_LARGEST_UPLOAD,
            clear_untrusted_proxy_headers=not access.proxied,
        )
        server.channel_class = _channel_for(access)
        self._server = server
        self.thread = threading.Thread(target=self._server.run, name="layerglass viewer", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self._server.task_dispatcher.shutdown()
        self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._sockets))
        self.thread.join()


def _bound(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise LayerglassError(f"cannot listen on {host}:{port} ({cause}); choose another port or host") from error


def _channel_for(access: Access) -> type[HTTPChannel]:
    """Waitress stores a whole body before the app sees the request, so the token has to count as the headers arrive."""

    class Parser(HTTPRequestParser):
        query: str

        def parse_header(self, header_plus: bytes) -> None:
            super().parse_header(header_plus)
            if not access.has_token(self.headers.get("X_LAYERGLASS_TOKEN"), self.query):
                self.adj = copy.copy(self.adj)
                self.adj.max_request_body_size = _LARGEST_WITHOUT_TOKEN

    class Channel(HTTPChannel):
        parser_class = Parser

        def send_continue(self) -> None:
            """Waitress would ask even for a body that it has just refused, and then store it."""
            if not (self.request and self.request.error):
                super().send_continue()

    return Channel
