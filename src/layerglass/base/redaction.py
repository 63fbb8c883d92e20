"""What may stand in a file that is shared: settings and errors, but no values of the user's inputs or weights."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

LEFT_OUT = "left out"
FEWEST_FOR_STATISTICS = 32
"""The statistics of a smaller tensor come close to its elements."""

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_SCALAR = re.compile(rf"{_NUMBER}|-?inf|nan|True|False|None|(?:torch\.)?(?:b?float|u?int|complex)\d+(?:\[[\w?, ]*\])?")
_CONSTANTS = re.compile(r"(?:value|default)_.*|data|\d+(?:\.\d+)+")
"""ONNX's constants, and the items of a list that msprobe recorded as an argument."""
_STRUCTURE = re.compile(
    r"(?:.*_)?(?:ax[ei]s|dims?\d?|perm|pads?|padding|strides?|dilations?|shape|sizes?|split|scales|starts|ends|steps"
    r"|repeats|shifts|mode|policy|activations?|approximate|reduction|equation|direction|norm|transform|type|dtype"
    r"|device|layout|format|domain)(?:\.\d+)?"
)
"""Only under these names is a list or a text known to be a setting."""
_OPERANDS = re.compile(
    r"other|self|s|scalar|(?:fill_)?value|exponent|min|max|index|start|end|weight|(?:tensor|arg)?\d+"
)
"""A number under one of these names may have been computed from the data."""
_LONGEST_SETTING = 100
_EXTREMES = re.compile(
    rf"(?:(?:they|that|input|and) reach(?:es)?|(?:golden's goes|values go|they go) from {_NUMBER} to) {_NUMBER}"
)
_CLIPPED = re.compile(rf"(?<=clipped to the range )from ({_NUMBER}) to ({_NUMBER})")
_ARGUMENT = re.compile(
    r"""its argument (\S+) is (.*?) where the golden has (\[.*\]|\(.*\)|\{.*\}|'.*'|".*"|\S+?)(?=\.(?: |$))"""
)
_QUOTED = re.compile(r"(?:tensor|array)\(\[.*?(?:\)|$)|\[[-\d\s,\[\]e+]*\d\.[-\d\s,.\[\]e+]*(?:\]|$)|(?<=idx=)-?\d+")
"""How runtimes and models put values into their error messages."""


def is_setting(name: str, value: Any) -> bool:
    """Whether an attribute or an argument, or its spelling, says how an operator works rather than holding data."""
    text = str(value)
    if _STRUCTURE.fullmatch(name):
        return len(text) <= _LONGEST_SETTING
    return not _CONSTANTS.fullmatch(name) and bool(_SCALAR.fullmatch(text))


def redacted_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if is_setting(name, value) else LEFT_OUT for name, value in settings.items()}


def without_operands(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: LEFT_OUT if _OPERANDS.fullmatch(name) else value for name, value in settings.items()}


def redacted_statistics(fields: Mapping[str, str]) -> dict[str, str]:
    """A tensor's fields as msprobe names them, but for its type, its relative errors and its NaN or Inf."""

    def stays(name: str, text: str) -> bool:
        described = name in ("type", "dtype", "shape", "data_name") or name.endswith("RelativeErr")
        return described or text in ("nan", "inf", "-inf", "null", "N/A")

    return {name: text if stays(name, text) else LEFT_OUT for name, text in fields.items()}


def rough(number: Any) -> Any:
    """To one digit. A tensor's largest value is one of its elements, and only its size matters."""
    return float(f"{number:.1g}") if isinstance(number, float) and math.isfinite(number) else number


def redacted_text(text: str) -> str:
    """Works on finished sentences, so that it holds for those in stored reports too."""

    def roughly(found: re.Match[str]) -> str:
        return re.sub(_NUMBER, lambda number: f"about {rough(float(number[0])):g}", found[0])

    def argument(found: re.Match[str]) -> str:
        name, *values = found.groups()
        lone = all(re.fullmatch(_NUMBER, value) for value in values)  # One number that differs is the fault itself.
        return found[0] if lone or all(is_setting(name, value) for value in values) else f"its argument {name} differs"

    text = _ARGUMENT.sub(argument, _EXTREMES.sub(roughly, text))
    return _CLIPPED.sub(lambda found: found[0] if found[1] == f"-{found[2]}" else roughly(found), text)


def redacted_message(text: str) -> str:
    """Another program's error message."""
    return _QUOTED.sub(f"({LEFT_OUT})", text)
