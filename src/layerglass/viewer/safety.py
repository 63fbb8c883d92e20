"""tb-graph-ascend's check of a graph and its folder: could someone else have put it there, or change it?"""

from __future__ import annotations

import os
import stat
from pathlib import Path

OUTSIDE = "outside"
"""The one problem that the user cannot waive."""
_LARGEST = 15 * 2**30
_LONGEST_PATH = 4096


def problems_of(file: Path) -> list[dict[str, str]]:
    """Each as the path at fault and a word for the page to explain."""
    return [{"path": str(path), "code": code} for path in (file, file.parent) for code in _codes(path, path == file)]


def _codes(path: Path, is_file: bool) -> list[str]:
    try:
        state = path.stat()
    except (FileNotFoundError, NotADirectoryError):  # Opening it says that it is gone.
        return []
    except OSError:
        return ["unreadable"]
    user = os.geteuid() if hasattr(os, "geteuid") else 0  # Neither root nor Windows has a use for owners and modes.
    failures = {
        "long": len(str(path)) > _LONGEST_PATH,
        "link": path.is_symlink(),
        "large": is_file and state.st_size > _LARGEST,
        "unreadable": not state.st_mode & stat.S_IRUSR,
        "owner": user != 0 and state.st_uid != user,
        "writable": user != 0 and state.st_mode & (stat.S_IWGRP | stat.S_IWOTH),
    }
    return [code for code, failed in failures.items() if failed]
