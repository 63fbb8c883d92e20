"""Decides which requests are allowed, by their token, Host and origin."""

from __future__ import annotations

import hmac
import ipaddress
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, urlsplit

if TYPE_CHECKING:
    from _typeshed.wsgi import WSGIEnvironment

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Access:
    token: str | None
    """None inside TensorBoard, which has none."""
    host: str = LOOPBACK
    """The address that the server listens on."""
    proxied: bool = False
    """A server in front passes on the browser's Host, and has checked it."""
    checks_host: bool = False
    """Check the Host all the same. TensorBoard does not."""

    def refusal(self, environ: WSGIEnvironment) -> str | None:
        """Why the request gets no answer, if that is so."""
        if (self.checks_host or not self.proxied) and not self._is_our_name(environ.get("HTTP_HOST", "")):
            if self.token is None:
                return "this host name is not the server's; behind a proxy, set LAYERGLASS_BEHIND_PROXY=1"
            return "this host name is not the server's; use the link that layerglass printed"
        if not self.has_token(environ.get("HTTP_X_LAYERGLASS_TOKEN"), environ["QUERY_STRING"]):
            return "the token is missing or wrong; use the link that layerglass printed"
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD") and not self._is_own_page(environ):
            return "only the viewer's own page may change things"
        return None

    def has_token(self, header: str | None, query: str) -> bool:
        return self.token is None or hmac.compare_digest((header or token_in(query)).encode(), self.token.encode())

    def _is_our_name(self, host: str) -> bool:
        """Another site can point its own name at this machine, but it cannot pose as a bare address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        if is_loopback(name) or name == self.host.lower():
            return True
        if is_loopback(self.host):
            return False
        return _address(name) is not None or name in (socket.gethostname().lower(), socket.getfqdn().lower())

    def _is_own_page(self, environ: WSGIEnvironment) -> bool:
        site, origin = environ.get("HTTP_SEC_FETCH_SITE"), environ.get("HTTP_ORIGIN")
        headers = ["HTTP_HOST", "HTTP_X_FORWARDED_HOST"] if self.proxied else ["HTTP_HOST"]
        ours = [environ[header].removesuffix(":80") for header in headers if header in environ]
        if self.proxied and site == "same-origin":  # A proxy may have rewritten Host.
            return True
        return site in (None, "same-origin") and (origin is None or origin.partition("://")[2] in ours)


def token_in(query: str) -> str:
    return parse_qs(query).get("token", [""])[0]


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
