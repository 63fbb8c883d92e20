"""Opens a link that holds a token. Other users can read a command line, so the browser gets a private file instead."""

from __future__ import annotations

import html
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable
from pathlib import Path

_LIFETIME_S = 120


def open_privately(url: str) -> Callable[[], None]:
    """Returns what removes the file. That also happens after a while, and when the process ends."""
    link = html.escape(url)
    page = f'<!doctype html><meta charset="utf-8"><meta http-equiv="refresh" content="0;url={link}">'
    try:
        folder = tempfile.TemporaryDirectory(prefix="layerglass-", ignore_cleanup_errors=True)
        (file := Path(folder.name, "open.html")).touch(0o600)
        file.write_text(f'{page}<title>layerglass</title><a href="{link}">Open layerglass</a>', encoding="utf-8")
    except OSError as error:
        print(f"layerglass: warning: no browser was opened ({error.strerror}); use the link", file=sys.stderr)
        return lambda: None
    threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
    timer = threading.Timer(_LIFETIME_S, folder.cleanup)
    timer.daemon = True
    timer.start()

    def remove() -> None:
        timer.cancel()
        folder.cleanup()

    return remove
