"""The HTML that shows a result in a notebook's cell."""

from __future__ import annotations

import html
import sys
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.viewer.notebooks.jupyter import server_facts

_FRAME = 'title="layerglass" style="width: 100%; height: {}px; border: 1px solid #8884; box-sizing: border-box"'


def frame(url: str) -> str:
    link = f'<a href="{html.escape(url)}" target="_blank" rel="noopener">Open in a browser tab</a>'
    return f'<iframe src="{html.escape(url)}" {_FRAME.format(760)}></iframe>{link}'


def proxy_prefix() -> str | None:
    """In a kernel whose Jupyter server can pass on a port: the path that a port's number is added to."""
    base = server_facts().get("base_url") if "ipykernel" in sys.modules else None
    return base and f"{base}proxy/"


def inline(text: str, model: Any) -> str:
    """The text, and the graph as a page that needs no server, so that it stays in the saved notebook."""
    from layerglass.viewer.standalone import standalone_page

    words = f'<pre style="white-space: pre; overflow-x: auto; margin: 0 0 8px">{html.escape(text)}</pre>'
    try:
        page = standalone_page(model)
    except LayerglassError:  # It has no graph.
        return words
    # The sandbox keeps the page from Jupyter's cookies, whatever the names in a stranger's model.
    sandbox = 'sandbox="allow-scripts allow-downloads"'
    return f'{words}<iframe srcdoc="{html.escape(page)}" {sandbox} {_FRAME.format(560)}></iframe>'
