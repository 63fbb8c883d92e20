"""The launcher tile, and how a kernel or the tile's server finds the Jupyter server that started it."""

from __future__ import annotations

import json
import os
import secrets
from pathlib import Path
from typing import Any

from layerglass.base.processes import python_command

SERVER_PID, TOKEN = "LAYERGLASS_JUPYTER_PID", "LAYERGLASS_TOKEN"
_SERVE = "import runpy; runpy.run_module('layerglass.viewer.notebooks.supervised', run_name='__main__')"


def tile() -> dict[str, Any]:
    """jupyter-server-proxy calls this as Jupyter starts, and runs the command at the first request."""
    os.environ[SERVER_PID] = str(os.getpid())  # Kernels inherit it, and so know that the tile is there.
    token = secrets.token_urlsafe(24)  # Other users of the machine can reach the port, but only the proxy has this.
    return {
        "command": [*python_command(_SERVE), "{port}"],
        "environment": {TOKEN: token},
        "request_headers_override": {"X-Layerglass-Token": token},
        "timeout": 60,
        "new_browser_tab": False,
        "launcher_entry": {
            "title": "layerglass",
            "category": "Other",
            "icon_path": str(Path(__file__).with_name("icon.svg")),
        },
    }


def server_facts() -> dict[str, Any]:
    """What the server says of itself, such as `base_url` and `root_dir`. Empty if there is none with the tile."""
    if SERVER_PID not in os.environ:
        return {}
    try:
        from jupyter_core.paths import jupyter_runtime_dir

        return json.loads(Path(jupyter_runtime_dir(), f"jpserver-{os.environ[SERVER_PID]}.json").read_bytes())
    except (ImportError, OSError, ValueError):
        return {}
