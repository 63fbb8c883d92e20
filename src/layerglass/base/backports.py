"""What Python 3.10 lacks."""

from __future__ import annotations

import re
import sys

__all__ = ["StrEnum", "possessive"]

if sys.version_info >= (3, 11):
    from enum import StrEnum
    from re import compile as _compile
else:
    from backports.strenum import StrEnum
    from regex import compile as _compile


def possessive(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern with `*+` or `++`, which never backtrack, so that a long text takes linear time."""
    return _compile(pattern)
