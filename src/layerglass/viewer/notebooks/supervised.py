"""The process behind the launcher tile. Every viewer lives in it, and it ends when Jupyter does, however that ends."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

import psutil

from layerglass.viewer.access import Access
from layerglass.viewer.notebooks.hub import serve
from layerglass.viewer.notebooks.jupyter import SERVER_PID, TOKEN, server_facts
from layerglass.viewer.signals import stop_signals


def main(port: int) -> None:
    with stop_signals() as received, contextlib.suppress(psutil.NoSuchProcess):
        jupyter = psutil.Process(int(os.environ[SERVER_PID]))
        serve(Path(server_facts().get("root_dir") or Path.cwd()), Access(os.environ.pop(TOKEN), proxied=True), port)
        while not received and jupyter.is_running() and jupyter.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.25)


if __name__ == "__main__":
    main(int(sys.argv[1]))
