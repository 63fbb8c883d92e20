"""What every request passes first: the check of access, the page's own files, and the headers of every answer.

It is plain WSGI, so that the browser can load the page while Flask is still being imported.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from layerglass.viewer.access import Access, token_in
from layerglass.viewer.page import STATIC, check_built, served_page

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-src 'self'; frame-ancestors 'self'"
)


@dataclass(frozen=True)
class AccessMiddleware:
    access: Access
    bundle: str
    """The name of the page's script and style sheet."""
    api: WSGIApplication

    def __post_init__(self) -> None:
        check_built()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def start(status: str, headers: list[tuple[str, str]], *failure: Any) -> Any:
            return start_response(status, list((self._headers() | dict(headers)).items()), *failure)

        def answer(status: str, kind: str, body: bytes) -> list[bytes]:
            start(status, [("Content-Type", f"{kind}; charset=utf-8"), ("Content-Length", str(len(body)))])
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

        if refusal := self.access.refusal(environ):
            return answer("403 Forbidden", "application/json", json.dumps({"error": refusal}).encode())
        if environ["PATH_INFO"] == "/":
            return answer("200 OK", "text/html", served_page(self.bundle, token_in(environ["QUERY_STRING"])).encode())
        for name, kind in ((f"{self.bundle}.js", "text/javascript"), (f"{self.bundle}.css", "text/css")):
            if environ["PATH_INFO"] == f"/static/{name}":
                return answer("200 OK", kind, (STATIC / name).read_bytes())
        return self.api(environ, start)

    def _headers(self) -> dict[str, str]:
        # A notebook on this machine may frame the page. With no cookie, a frame is no use without the token.
        framers = "" if self.access.proxied else " http://localhost:* http://127.0.0.1:*"
        return {
            "Content-Security-Policy": _POLICY + framers,
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
            "Cache-Control": "no-store",
        }
