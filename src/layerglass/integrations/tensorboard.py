"""The viewer as a tab of TensorBoard. There is no token: whoever can reach TensorBoard can use it."""

from __future__ import annotations

import atexit
import functools
import os
import socket
from collections.abc import Callable, Iterable
from typing import Any

from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin

_PAGE = "/page"
_ENTRY = b'export function render() { location.replace(new URL("page/index", import.meta.url)); }'


def _is_local(host: str) -> bool:
    from layerglass.viewer.access import is_loopback

    return is_loopback(host) or all(is_loopback(str(found[4][0])) for found in socket.getaddrinfo(host, None))


class Plugin(TBPlugin):  # type: ignore[misc]
    plugin_name = "layerglass"

    def __init__(self, context: TBContext) -> None:
        named = (entry.split(":", 1)[-1] for entry in (getattr(context.flags, "logdir_spec", "") or "").split(","))
        self._folders = [os.path.expanduser(path) for path in (context.logdir, *named) if path]  # noqa: PTH111
        self._host = getattr(context.flags, "host", None) or "localhost"
        self._binds_all = getattr(context.flags, "bind_all", False)

    @functools.cached_property
    def _app(self) -> Any:
        """Made on first use, so that TensorBoard starts no slower for those who never open the tab."""
        from layerglass.viewer.access import Access
        from layerglass.viewer.app import create_app
        from layerglass.viewer.workspace import Workspace

        is_local = not self._binds_all and _is_local(self._host)
        checks_host = is_local and os.environ.get("LAYERGLASS_BEHIND_PROXY") != "1"
        access = Access(None, self._host, proxied=True, checks_host=checks_host)
        app = create_app(Workspace(filter(os.path.exists, self._folders)), access)
        atexit.register(app.extensions["library"].close)
        return app

    def is_active(self) -> bool:
        from layerglass.viewer.dashboard.routes import holds_runs

        extensions = self._app.extensions
        return bool(extensions["catalog"].described()["files"]) or holds_runs(extensions["workspace"])

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/index.js", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        return {"/index.js": self._entry, f"{_PAGE}/*": self._page}

    def _entry(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        start_response("200 OK", [("Content-Type", "text/javascript"), ("X-Content-Type-Options", "nosniff")])
        return [_ENTRY]

    def _page(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        prefix, _, rest = environ["PATH_INFO"].partition(_PAGE)
        moved = {"SCRIPT_NAME": environ.get("SCRIPT_NAME", "") + prefix + _PAGE, "PATH_INFO": rest}
        if rest == "/index":  # TensorBoard cuts off a slash at the end.
            moved["PATH_INFO"] = "/"
        return self._app({**environ, **moved}, start_response)
