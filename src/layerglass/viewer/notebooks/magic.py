"""`%layerglass PATH`"""

from __future__ import annotations

import functools
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from layerglass.base.errors import LayerglassError
from layerglass.viewer.notebooks.cells import frame
from layerglass.viewer.notebooks.jupyter import server_facts


def layerglass(line: str) -> Any:
    """Show the runs or models in a folder, a file or a bucket: %layerglass PATH

    A relative PATH starts at the notebook's folder, which is also the default.
    """
    from IPython.core.error import UsageError
    from IPython.display import HTML

    from layerglass.viewer.notebooks.viewers import full_path

    try:
        asked = {"path": full_path(line, Path.cwd()), "cell": secrets.token_hex(8)}
        if base := server_facts().get("base_url"):
            return HTML(frame(f"{base}layerglass/?{urlencode(asked)}"))
        return HTML(frame(f"{_own_hub()}&{urlencode(asked)}"))
    except LayerglassError as error:
        raise UsageError(str(error)) from None


@functools.cache
def _own_hub() -> str:
    """Where Jupyter has no tile, the viewers live in the kernel."""
    from layerglass.viewer.access import Access
    from layerglass.viewer.notebooks.hub import serve

    token = secrets.token_urlsafe(24)
    return f"http://127.0.0.1:{serve(Path.cwd(), Access(token))}/?token={token}"
